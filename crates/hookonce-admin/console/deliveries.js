// The list of deliveries, and one delivery with its attempts.

import { DISCARD, RENDER, REPLAY, RETRY, renderBulkButton, renderConfirmButton, renderImmediateButton } from "./actions.js";
import { getJson, pollWhileVisible, refreshScreen } from "./api.js";
import {
  capitalizeFirst,
  formatCount,
  formatNumber,
  formatSigned,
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
  renderSearchLink,
  renderTable,
  renderTime,
} from "./dom.js";
import { fetchSources } from "./events.js";
import { renderBody } from "./json.js";
import { PAGE_SIZE, buildApiFilter, renderFilters, renderPaginatedTable } from "./lists.js";

/** @import {Attempt, Column, Delivery, Destination, Page, Source, View} from "./types.js" */

const STATES = ["pending", "dead", "in_doubt", "delivered", "discarded"];

/** @type {Record<string, [string, string]>} */
const TITLES = {
  dead: ["Dead letters", "Out of attempts, and kept. On an ordered route, each holds back its object's later deliveries."],
  in_doubt: ["In doubt", "These may or may not have had their effect. Look at the destination, then retry or discard."],
};

/** @type {Column<Delivery>[]} */
export const DELIVERY_COLUMNS = [
  ["Delivery", (delivery) => renderLink(`delivery/${delivery.seq}`, renderMonospace(`#${delivery.seq}`)), "lead"],
  ["Made", (delivery) => renderTime(delivery.created_at)],
  ["Route", (delivery) => [delivery.route, renderMuted(` → ${delivery.destination}`)]],
  ["Key", (delivery) => renderSearchLink(delivery.key), "id"],
  ["Delta", (delivery) => delivery.delta !== null && renderMonospace(formatSigned(delivery.delta)), "figure"],
  ["State", (delivery) => renderBadge(delivery.state)],
  ["Attempts", (delivery) => delivery.attempts, "figure"],
  ["Reason", (delivery) => delivery.reason && renderMuted(delivery.reason), "id"],
];

/** For lists filtered to `dead` or `in_doubt`: no state column, and the full reason. @type {Column<Delivery>[]} */
const FAILED_DELIVERY_COLUMNS = [...DELIVERY_COLUMNS.filter(([name]) => name !== "State" && name !== "Reason"), ["Reason", (delivery) => renderMessage(delivery.reason), "prose"]];

/** @type {Column<Attempt>[]} */
const ATTEMPT_COLUMNS = [
  ["Ended", (attempt) => renderTime(attempt.at_ms), "lead"],
  ["Took", (attempt) => `${formatNumber(attempt.took_ms)} ms`],
  ["Status", (attempt) => [attempt.status && h("span", `badge ${attempt.status < 300 ? "good" : "bad"}`, attempt.status), attempt.unknown && [" ", h("span", "badge warn", "outcome unknown")]]],
  ["Response", (attempt) => attempt.detail && renderMonospace(attempt.detail), "prose"],
];

/** @type {View} */
export async function renderDeliveriesView(context) {
  const filter = buildApiFilter(context);
  /** @type {[Page<Destination>, Source[]]} */
  const [destinations, sources] = await Promise.all([getJson("destinations"), fetchSources()]);
  /** @param {import("./actions.js").Action} action @param {string} verb */
  const renderBulkAction = (action, verb) => renderBulkButton(action, ["delivery", "deliveries"], `deliveries/${verb}`, filter);
  const buttons = isOutstanding(filter.state) ? [renderBulkAction(RETRY, "retry"), renderBulkAction(DISCARD, "discard")] : filter.state && renderBulkAction(REPLAY, "replay");
  const [title, description] = TITLES[filter.state] ?? ["Deliveries", "One effect owed to one destination. Filter by state to act on many."];
  return [
    renderHeading(title, description, buttons),
    renderFilters(context, {
      destination: destinations.items.map((destination) => destination.name),
      route: sources.flatMap((eventLink) => eventLink.routes),
      state: STATES,
      since: "datetime-local",
      until: "datetime-local",
    }),
    await renderPaginatedTable(context.signal, filter.state in TITLES ? FAILED_DELIVERY_COLUMNS : DELIVERY_COLUMNS, (cursor) => getJson("deliveries", { ...filter, cursor, limit: PAGE_SIZE }), "No delivery matches."),
  ];
}

/** @type {View} */
export async function renderDeliveryView({ name, signal }) {
  const path = `deliveries/${name}`;
  /** @type {Delivery & {body: string | null, history: Attempt[]}} */
  const delivery = await getJson(path);
  if (delivery.state === "pending") {
    void pollWhileVisible(1000, signal, async () => {
      const latest = await getJson(path);
      if (latest.state !== delivery.state || latest.attempts !== delivery.attempts) refreshScreen();
    });
  }
  const subject = `delivery ${delivery.seq}`;
  // Retrying an `in_doubt` delivery could duplicate its effect, so it requires confirmation.
  const risk = delivery.reason_code === "stale_held" ? "although its event is stale" : "which may have had its effect";
  const retryButton = delivery.state === "in_doubt" ? renderConfirmButton(RETRY, `${subject}, ${risk}`, `${path}/retry`) : renderImmediateButton("Retry", `${path}/retry`, "primary");
  const buttons = isOutstanding(delivery.state)
    ? [retryButton, delivery.unknown_outcomes === 0 && delivery.reason_code === null && renderConfirmButton(RENDER, subject, `${path}/retry`), renderConfirmButton(DISCARD, subject, `${path}/discard`)]
    : renderConfirmButton(REPLAY, subject, `${path}/replay`);
  const eventLink = renderLink(`event/${delivery.event}`, `event ${delivery.event}`);
  return [
    renderHeading([`${capitalizeFirst(subject)} `, renderBadge(delivery.state)], renderMonospace(delivery.id), buttons),
    delivery.reason && h("p", `note ${getTone(delivery.state)}`, h("span", {}, renderMessage(capitalizeFirst(delivery.reason)))),
    renderCard(
      null,
      renderDescriptionList({
        Route: delivery.route,
        Destination: delivery.destination,
        "Made from": eventLink,
        "Replay of": delivery.replay_of !== null && renderLink(`delivery/${delivery.replay_of}`, `delivery ${delivery.replay_of}`),
        Key: renderSearchLink(delivery.key),
        Delta: delivery.delta !== null && formatSigned(delivery.delta),
        "Total after it": delivery.total !== null && formatNumber(delivery.total),
        "Unknown outcomes": delivery.unknown_outcomes > 0 && formatNumber(delivery.unknown_outcomes),
        Made: renderTime(delivery.created_at),
        "Next attempt": renderTime(delivery.next_attempt_at),
      }),
    ),
    renderCard(formatCount(delivery.attempts, "attempt"), delivery.history.length > 0 ? renderTable(ATTEMPT_COLUMNS, delivery.history) : renderEmptyState("None is on record.")),
    renderCard("Body", delivery.body === null ? renderEmptyState(h("span", {}, "It keeps none of its own. See ", renderLink(`event/${delivery.event}`, "its event"), ".")) : renderBody(delivery.body)),
  ];
}

/** @param {string} state */
const isOutstanding = (state) => ["pending", "dead", "in_doubt"].includes(state);
