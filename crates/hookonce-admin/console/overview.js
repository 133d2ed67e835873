// The overview screen: alerts, charts, destinations and the rollout gate.

import { RESUME, renderConfirmButton, renderImmediateButton } from "./actions.js";
import { getJson, pollWhileVisible } from "./api.js";
import { renderChart } from "./charts.js";
import {
  capitalizeFirst,
  formatNumber,
  h,
  renderBadge,
  renderCard,
  renderDescriptionList,
  renderEmptyState,
  renderHeading,
  renderIcon,
  renderLink,
  renderMessage,
  renderMuted,
  renderTable,
  setChildren,
} from "./dom.js";

/** @import {Alert, Column, Destination, HistoryBucket, Rollout, View} from "./types.js" */

const RANGES = { "10m": "10 minutes", "1h": "Hour", "24h": "Day" };

/** For each alert type, its tone and the link prefix to which the alert's `subject` is appended. @type {Record<string, string[]>} */
const ALERT_TYPES = {
  dead_letters: ["bad", "deliveries?state=dead&destination="],
  in_doubt: ["bad", "deliveries?state=in_doubt&destination="],
  destination_down: ["bad", "deliveries?state=pending&destination="],
  queue_held: ["bad", "deliveries?state=pending&destination="],
  paused: ["warn", "deliveries?state=pending&destination="],
  dry_run: ["warn", "deliveries?state=delivered&destination="],
  failing_deliveries: ["bad", "deliveries?state=pending&destination="],
  backlog: ["warn", "deliveries?state=pending&destination="],
  quarantine: ["warn", "events?state=quarantined&source="],
  unconfirmed_orders: ["bad", "events?state=unconfirmed&source="],
  bad_signatures: ["warn", "rejected/"],
  unresolved_calls: ["warn", "calls/"],
};

/** @param {"pending" | "dead" | "in_doubt" | "delivered"} state @returns {Column<Destination>} */
const buildCountColumn = (state) => [
  capitalizeFirst(state.replace("_", " ")),
  (destination) => (destination[state] > 0 ? renderLink(`deliveries?state=${state}&destination=${destination.name}`, formatNumber(destination[state])) : renderMuted(0)),
  "figure",
];

/** @type {Column<Destination>[]} */
const DESTINATION_COLUMNS = [
  ["Destination", (destination) => [h("b", {}, destination.name), " ", renderMuted(destination.type)], "lead"],
  ["State", (destination) => [renderBadge(destination.state), " ", renderMuted(renderMessage(destination.paused ?? destination.held))], "prose"],
  buildCountColumn("pending"),
  buildCountColumn("dead"),
  buildCountColumn("in_doubt"),
  buildCountColumn("delivered"),
  ["", renderPauseButton, "figure"],
];

/** With `database_behind`, resuming accepts the missing effects, so it requires confirmation. @param {Destination} destination */
function renderPauseButton({ name, paused, database_behind }) {
  if (database_behind) return renderConfirmButton(RESUME, name, `destinations/${name}/resume`);
  return renderImmediateButton(paused ? "Resume" : "Pause", `destinations/${name}/${paused ? "resume" : "pause"}`, "small");
}

/** @type {View} */
export async function renderOverviewView({ query, signal }) {
  const range = query.get("range") ?? "10m";
  const sections = [h("div"), h("div", "charts"), h("div"), h("div", "stack")];
  const updateSections = async () => {
    const requests = [getJson("attention"), getJson("history", { range }), getJson("destinations"), getJson("rollout")];
    const [alerts, buckets, destinations, gates] = (await Promise.all(requests)).map((page) => page.items);
    const destinationTable = destinations.length > 0 ? renderTable(DESTINATION_COLUMNS, destinations) : renderEmptyState("Events are stored, and go nowhere yet.");
    const contents = [renderAlerts(alerts), renderCharts(buckets, destinations), renderCard(null, destinationTable), gates.map(renderRolloutGate)];
    // Skip the focused section, since re-rendering it would lose keyboard focus.
    sections.forEach((section, index) => section.contains(document.activeElement) || setChildren(section, contents[index]));
  };
  await updateSections();
  void pollWhileVisible(3000, signal, updateSections);
  const ranges = Object.entries(RANGES).map(([value, name]) => h("a", { href: `#/?range=${value}`, "aria-current": `${value === range}` }, name));
  return [renderHeading("Overview", "The charts are this node's, since it started.", h("div", "switch", ranges)), sections];
}

/** @param {Alert[]} alerts */
function renderAlerts(alerts) {
  if (alerts.length === 0) return h("p", "note good", renderIcon("m5 12.5 4.5 4.5L19 7.5"), "Nothing needs attention.");
  const lines = alerts.map(({ type, subject, message }) => {
    const [tone, linkPrefix] = ALERT_TYPES[type] ?? ["bad"];
    const [summary, ...remedy] = message.split(/(?<=\.) /);
    return h("li", tone, h("p", {}, h("b", {}, renderMessage(summary)), " ", renderMuted(renderMessage(remedy.join(" ")))), linkPrefix && renderLink(linkPrefix + subject, "Look"));
  });
  return renderCard("Needs attention", h("ul", "concerns", lines));
}

/** @param {HistoryBucket[]} buckets @param {Destination[]} destinations */
function renderCharts(buckets, destinations) {
  const sumField = (/** @type {Exclude<keyof HistoryBucket, "at">} */ name) => buckets.reduce((total, bucket) => total + bucket[name], 0);
  const formatMillis = (/** @type {number} */ micros) => `${(micros / 1000).toFixed(1)} ms`;
  /** @param {"accepted" | "duplicate" | "stale" | "rejected"} name @param {string} title @param {string} tone @param {string} description */
  const renderCountChart = (name, title, tone, description) =>
    renderChart(buckets, { title, tone, description, summary: formatNumber(sumField(name)), getValue: (bucket) => bucket[name], formatValue: formatNumber });
  const mean = sumField("answers") > 0 ? formatMillis(sumField("answer_micros") / sumField("answers")) : "–";
  const pending = formatNumber(destinations.reduce((total, destination) => total + destination.pending, 0));
  return [
    renderCountChart("accepted", "Accepted", "good", "new events, stored"),
    renderCountChart("duplicate", "Repeats blocked", "calm", "copies that did nothing"),
    renderCountChart("stale", "Stale", "warn", "behind a newer version"),
    renderCountChart("rejected", "Rejected", "bad", "requests turned away"),
    renderChart(buckets, { title: "Latency", tone: "plain", summary: mean, description: "on average", getValue: (bucket) => bucket.slowest_micros, formatValue: formatMillis }),
    renderChart(buckets, { title: "Backlog", tone: "info", summary: pending, description: "pending now", getValue: (bucket) => bucket.pending, formatValue: formatNumber }),
  ];
}

/** @param {Rollout} rollout */
function renderRolloutGate(rollout) {
  const rate = rollout.under_review_percent === null ? "" : ` (${rollout.under_review_percent}%)`;
  return renderCard(
    [`Rollout gate of ${rollout.source} `, renderBadge(rollout.verdict)],
    renderDescriptionList({
      "Under review, last 3 days": `${formatNumber(rollout.under_review)} of ${formatNumber(rollout.deposits)} deposits${rate}`,
      "Matching days in a row": `${rollout.matching_days}`,
      Why: renderMessage(rollout.reason),
    }),
  );
}
