// Rejected requests, outbound calls and the audit log.

import { renderConfirmButton } from "./actions.js";
import { getJson } from "./api.js";
import {
  capitalizeFirst,
  formatNumber,
  h,
  renderBadge,
  renderHeading,
  renderMessage,
  renderMonospace,
  renderMuted,
  renderSearchLink,
  renderTime,
} from "./dom.js";
import { PAGE_SIZE, renderPaginatedTable } from "./lists.js";

/** @import {AuditEntry, Call, Column, Rejection, View} from "./types.js" */

/** @type {Column<Rejection>[]} */
const REJECTION_COLUMNS = [
  ["Reason", (rejection) => h("b", {}, capitalizeFirst(rejection.reason.replaceAll("_", " "))), "lead"],
  ["Last seen", (rejection) => renderTime(rejection.last_at)],
  ["Source", (rejection) => rejection.source || renderMuted("unknown")],
  ["Answer", (rejection) => h("span", `badge ${rejection.status < 500 ? "warn" : "bad"}`, rejection.status)],
  ["Count", (rejection) => formatNumber(rejection.count), "figure"],
  ["Cause and remedy", (rejection) => renderMessage(`${capitalizeFirst(rejection.cause)}.`), "prose"],
];

const CLOSE = { label: "Close", description: "Say that this call made no order. Look at the provider first.", isIrreversible: true };

/** @type {Column<Call>[]} */
const CALL_COLUMNS = [
  ["Call", (call) => [call.source, " ", renderMonospace(call.path)], "lead"],
  ["Made", (call) => renderTime(call.created_at)],
  ["Reference", (call) => renderSearchLink(call.reference), "id"],
  ["Order", (call) => renderSearchLink(call.order), "id"],
  ["State", (call) => renderBadge(call.state)],
  ["Attempts", (call) => call.attempts, "figure"],
  ["Last attempt", (call) => call.detail, "prose"],
  ["", (call) => call.state === "unresolved" && renderConfirmButton(CLOSE, `call ${call.seq}`, `calls/${call.seq}/close`), "figure"],
];

/** @type {Column<AuditEntry>[]} */
const AUDIT_COLUMNS = [
  ["Action", (entry) => h("b", {}, capitalizeFirst(entry.action)), "lead"],
  ["When", (entry) => renderTime(entry.at)],
  ["Through", (entry) => entry.actor],
  ["On", (entry) => h("span", { title: entry.detail }, entry.detail), "id wide"],
];

/** @type {View} */
export async function renderRejectionsView({ signal }) {
  return [
    renderHeading("Rejected requests", "Turned away before anything was stored. This node keeps their causes, and never their bodies."),
    await renderPaginatedTable(signal, REJECTION_COLUMNS, () => getJson("rejections"), "None since this node started."),
  ];
}

/** @type {View} */
export async function renderCallsView({ query, signal }) {
  const state = query.get("state") ?? "unresolved";
  const states = ["unresolved", "done", "refused", "closed"].map((name) => h("a", { href: `#/calls?state=${name}`, "aria-current": `${name === state}` }, capitalizeFirst(name)));
  return [
    renderHeading("Outbound calls", "Calls through /out. An unresolved one may or may not have made an order; repeating it is safe.", h("div", "switch", states)),
    await renderPaginatedTable(signal, CALL_COLUMNS, (cursor) => getJson("calls", { state, cursor, limit: PAGE_SIZE }), `No call is ${state}.`),
  ];
}

/** @type {View} */
export async function renderAuditView({ signal }) {
  return [
    renderHeading("Audit log", "Every action, from the console, the command line and the API."),
    await renderPaginatedTable(signal, AUDIT_COLUMNS, (cursor) => getJson("audit", { cursor, limit: PAGE_SIZE }), "Nobody has done anything yet."),
  ];
}
