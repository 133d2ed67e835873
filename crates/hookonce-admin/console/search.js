// Search by id, for an object's timeline, an event or a delivery.

import { ERASE, renderBulkButton } from "./actions.js";
import { getJson } from "./api.js";
import { DELIVERY_COLUMNS } from "./deliveries.js";
import {
  capitalizeFirst,
  formatCount,
  formatNumber,
  h,
  renderCard,
  renderDescriptionList,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderMonospace,
  renderTable,
} from "./dom.js";
import { renderTimelineEntry } from "./story.js";

/** @import {SearchResults, Timeline, View} from "./types.js" */

/** @type {View} */
export async function renderSearchView({ query }) {
  const q = query.get("q") ?? "";
  /** @type {SearchResults} */
  const searchResults = q ? await getJson("search", { q }) : { objects: [], events: [], deliveries: [], remembered_in: [] };
  const timelineSeqs = new Set(searchResults.objects.flatMap((object) => object.events.map((event) => event.seq)));
  const events = searchResults.events.filter((event) => !timelineSeqs.has(event.seq));
  const results = [
    ...searchResults.objects.map(renderTimeline),
    ...searchResults.remembered_in.map((scope) => h("p", "note good", `${scope} remembers this key as done, from an import or a pruned event.`)),
    events.length > 0 && renderCard("Events with this id or key", h("ol", "timeline", events.map((event) => renderTimelineEntry(event)))),
    searchResults.deliveries.length > 0 && renderCard("Deliveries with this id or key", renderTable(DELIVERY_COLUMNS, searchResults.deliveries)),
  ].filter(Boolean);
  return [renderHeading(renderMonospace(q.trim()), results.length > 0 && "What became of this id."), results.length > 0 ? results : renderNoResults()];
}

function renderNoResults() {
  const hint = ["If it was sent, it may be among the ", renderLink("rejected", "rejected requests"), " or in ", renderLink("events?state=quarantined", "quarantine"), "."];
  return renderCard(null, renderEmptyState(h("b", {}, "Nothing stored has this id."), "Search takes a whole event id, object id, once key or delivery id.", h("span", {}, hint)));
}

/** @param {Timeline} object */
function renderTimeline(object) {
  const { source, id, events } = object;
  const deliveries = events.flatMap((event) => event.deliveries);
  const duplicateCount = events.reduce((total, event) => total + event.repeats, 0);
  const summary = renderDescriptionList({
    "Newest version": object.version,
    ...Object.fromEntries(object.balances.map(({ scope, total }) => [`Balance issued by ${scope}`, formatNumber(total)])),
    Events: `${object.cut ? "The latest " : ""}${formatNumber(events.length)}`,
    "Repeats blocked": formatNumber(duplicateCount),
    Delivered: `${deliveries.filter((delivery) => delivery.state === "delivered").length} of ${deliveries.length}`,
  });
  const failedDeliveries = deliveries.filter((delivery) => delivery.state === "dead" || delivery.state === "in_doubt");
  const warning = failedDeliveries.length > 0 && [`${formatCount(failedDeliveries.length, "delivery needs", "deliveries need")} you. `, renderLink(`delivery/${failedDeliveries[0].seq}`, `Open delivery ${failedDeliveries[0].seq}`)];
  return renderCard(
    `${capitalizeFirst(object.kind ?? "object")} from ${source}`,
    h("div", "corner", renderBulkButton(ERASE, ["event", "events"], "erase", { source, object: id }, "Erase its data")),
    summary,
    warning && h("p", "note bad", warning),
    events.length > 0
      ? h("ol", { class: "timeline", "aria-label": "Events in order of arrival" }, events.map((event) => renderTimelineEntry(event, event.seq === object.newest_event)))
      : renderEmptyState("It was imported, or its events have been pruned."),
  );
}
