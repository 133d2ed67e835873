// An event's trace: each route's delivery, or the reason that the route was skipped.

import {
  capitalizeFirst,
  formatCount,
  formatSigned,
  getTone,
  h,
  renderBadge,
  renderLink,
  renderMessage,
  renderMonospace,
  renderMuted,
  renderTime,
} from "./dom.js";

/** @import {Delivery, EventTrace} from "./types.js" */

/** One entry of a timeline. @param {EventTrace} event @param {boolean} isNewest */
export function renderTimelineEntry(event, isNewest = false) {
  const title = h(
    "div",
    "title",
    renderLink(`event/${event.seq}`, h("b", {}, event.type ?? "Event")),
    event.version !== null && h("span", `badge ${isNewest ? "calm" : "plain"}`, `version ${event.version}`, isNewest && ", newest"),
    renderBadge(event.state),
    event.repeats > 0 && h("span", "badge plain", `${formatCount(event.repeats, "repeat")} blocked`),
  );
  const details = h("p", "muted", renderTime(event.received_at), " · ", renderMonospace(event.id), event.reason && renderMessage(` · ${capitalizeFirst(event.reason)}`));
  return h("li", getTone(event.state), title, details, renderRouteResults(event));
}

/** @param {EventTrace} event */
export function renderRouteResults({ deliveries, silent_routes }) {
  const skippedRoutes = silent_routes.map(({ route, why }) => h("li", "muted", h("span", "route", route), h("span", {}, renderMessage(`Did not fire: ${why}.`))));
  const lines = [...deliveries.map(renderRouteDelivery), ...skippedRoutes];
  return h("ul", "routes", lines.length > 0 ? lines : h("li", "muted", "No route reads this source."));
}

/** @param {Delivery} delivery */
function renderRouteDelivery(delivery) {
  const outcome = h(
    "span",
    "outcome",
    renderBadge(delivery.state),
    delivery.delta !== null && h("b", "mono", formatSigned(delivery.delta)),
    renderLink(`delivery/${delivery.seq}`, `${delivery.replay_of === null ? "Delivery" : "Replay"} ${delivery.seq} to ${delivery.destination}`),
    delivery.reason && renderMuted(renderMessage(delivery.reason)),
  );
  return h("li", {}, h("b", "route", delivery.route), outcome);
}
