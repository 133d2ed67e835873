// The list of events, one event, and the live tail.

import { buildRerouteAction, renderBulkButton, renderConfirmButton } from "./actions.js";
import { getJson, pollWhileVisible } from "./api.js";
import {
  capitalizeFirst,
  formatNumber,
  getTone,
  h,
  renderBadge,
  renderCard,
  renderDescriptionList,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderMessage,
  renderMonospace,
  renderMuted,
  renderRows,
  renderSearchLink,
  renderTable,
  renderTime,
} from "./dom.js";
import { renderBody } from "./json.js";
import { PAGE_SIZE, buildApiFilter, renderFilters, renderPaginatedTable } from "./lists.js";
import { renderRouteResults } from "./story.js";

/** @import {Column, EventTrace, Page, Source, StoredEvent, View} from "./types.js" */

const STATES = ["accepted", "stale", "quarantined", "unconfirmed"];
const TAIL_ROWS_MAX = 200;

/** @type {Column<StoredEvent>[]} */
const EVENT_COLUMNS = [
  ["Event", (event) => renderLink(`event/${event.seq}`, renderMonospace(event.id)), "lead id"],
  ["Received", (event) => renderTime(event.received_at)],
  ["Source", (event) => event.source],
  ["Type", (event) => event.type, "id"],
  ["Object", (event) => renderSearchLink(event.object), "id"],
  ["Version", (event) => event.version, "id"],
  ["State", (event) => renderBadge(event.state)],
  ["Repeats", (event) => event.repeats > 0 && formatNumber(event.repeats), "figure"],
];

/** @type {Column<StoredEvent>[]} */
const QUARANTINE_COLUMNS = [...EVENT_COLUMNS.slice(0, 3), EVENT_COLUMNS[4], ["Why", (event) => renderMessage(event.reason), "prose"]];

/** @returns {Promise<Source[]>} */
export const fetchSources = async () => (await getJson("sources")).items;

/** @type {View} */
export async function renderEventsView(context) {
  const filter = buildApiFilter(context);
  const sources = await fetchSources();
  const isQuarantine = filter.state === "quarantined";
  const rerouteButton = renderBulkButton(buildRerouteAction(sources.flatMap((source) => source.routes)), ["event", "events"], "events/reroute", filter, "Route these again");
  const loadPage = (/** @type {number | null} */ cursor) => getJson("events", { ...filter, cursor, limit: PAGE_SIZE });
  return [
    isQuarantine
      ? renderHeading("Quarantine", "Signed, but unreadable, failing a check or possibly replayed. Read why, then route them again.", rerouteButton)
      : renderHeading("Events", "Each is stored once, however often it came.", rerouteButton),
    renderFilters(context, { source: sources.map((source) => source.name), type: "text", state: STATES, since: "datetime-local", until: "datetime-local" }),
    await renderPaginatedTable(context.signal, isQuarantine ? QUARANTINE_COLUMNS : EVENT_COLUMNS, loadPage, "No event matches."),
  ];
}

/** @type {View} */
export async function renderEventView({ name }) {
  /** @type {[EventTrace & {body: string | null}, Source[]]} */
  const [event, sources] = await Promise.all([getJson(`events/${name}`), fetchSources()]);
  const sourceRoutes = sources.find((source) => source.name === event.source)?.routes ?? [];
  const rerouteButton = event.body !== null && !event.erased && renderConfirmButton(buildRerouteAction(sourceRoutes), `event ${event.seq}`, `events/${event.seq}/reroute`);
  return [
    renderHeading([`Event ${event.seq} `, renderBadge(event.state)], renderMonospace(event.id), rerouteButton),
    event.reason && h("p", `note ${getTone(event.state)}`, h("span", {}, renderMessage(`${capitalizeFirst(event.reason)}.`))),
    renderCard(
      null,
      renderDescriptionList({
        Source: event.source,
        Type: event.type,
        Kind: event.kind,
        Object: renderSearchLink(event.object),
        Version: event.version,
        Happened: renderTime(event.time),
        Received: renderTime(event.received_at),
        "Repeats blocked": [formatNumber(event.repeats), event.last_repeat_at && renderMuted(", last at ", renderTime(event.last_repeat_at))],
      }),
    ),
    renderCard("Routes", h("div", "padded", renderRouteResults(event))),
    renderCard(event.erased ? "Body, with its content erased" : "Body", event.body === null ? renderEmptyState("It is no longer stored.") : renderBody(event.body)),
  ];
}

/** @type {View} */
export async function renderTailView(context) {
  const filter = buildApiFilter(context);
  /** @type {[Page<StoredEvent>, Page<StoredEvent>, Source[]]} */
  const [first, newest, sources] = await Promise.all([getJson("events", { ...filter, limit: 20 }), getJson("events", { limit: 1 }), fetchSources()]);
  const table = renderTable(EVENT_COLUMNS, first.items);
  const placeholder = renderEmptyState("Waiting for events…");
  const tableBody = table.tBodies[0];
  let lastSeq = (first.items[0] ?? newest.items[0])?.seq ?? 0;
  let isPaused = false;
  placeholder.hidden = first.items.length > 0;
  // Each poll fetches only the newest events, so that the tail keeps up at any event rate.
  void pollWhileVisible(700, context.signal, async () => {
    if (isPaused) return;
    /** @type {Page<StoredEvent>} */
    const page = await getJson("events", { ...filter, limit: TAIL_ROWS_MAX });
    const newEvents = page.items.filter((event) => event.seq > lastSeq);
    lastSeq = newEvents[0]?.seq ?? lastSeq;
    tableBody.prepend(...renderRows(EVENT_COLUMNS, newEvents).map((row) => Object.assign(row, { className: "fresh" })));
    [...tableBody.rows].slice(TAIL_ROWS_MAX).forEach((row) => row.remove());
    placeholder.hidden = tableBody.rows.length > 0;
  });
  const pauseButton = h("button", {}, "Hold");
  pauseButton.addEventListener("click", () => {
    isPaused = !isPaused;
    pauseButton.textContent = isPaused ? "Go on" : "Hold";
  });
  return [
    renderHeading("Live tail", "Events as they are stored, newest first.", pauseButton),
    renderFilters(context, { source: sources.map((source) => source.name), type: "text", state: STATES }),
    renderCard(null, table, placeholder),
  ];
}
