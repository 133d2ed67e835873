// Evaluates an expression on stored events.

import { postJson } from "./api.js";
import { h, renderError, renderHeading, renderLink, renderMessage, renderMonospace, renderTime, setChildren } from "./dom.js";
import { fetchSources } from "./events.js";
import { renderField, renderPaginatedTable, renderSelect } from "./lists.js";

/** @import {Column, ExpressionResult, View} from "./types.js" */

const RESULT_PAGE_SIZE = 25;

/** @type {Column<ExpressionResult>[]} */
const COLUMNS = [
  ["Event", ({ event }) => renderLink(`event/${event.seq}`, renderMonospace(event.id)), "lead id"],
  ["Received", ({ event }) => renderTime(event.received_at)],
  ["Type", ({ event }) => event.type, "id"],
  ["Result", renderResult, "prose"],
];

/** @type {View} */
export async function renderTesterView({ signal }) {
  const source = renderSelect("source", (await fetchSources()).map(({ name }) => name));
  const type = h("input", { name: "type" });
  /** @param {Event} event @returns {unknown} */
  const keydown = (event) => event instanceof KeyboardEvent && event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit();
  const expression = h("textarea", { class: "mono", rows: "3", spellcheck: "false", autocapitalize: "off", required: true, keydown }, "hook.type");
  const results = h("div", { "aria-live": "polite" });
  const evaluateExpression = async () => {
    const test = { expression: expression.value, source: source.value || null, type: type.value.trim() || null };
    const pendingResults = renderPaginatedTable(signal, COLUMNS, (cursor) => postJson("routes/test", { ...test, cursor }), "No stored event matches.", RESULT_PAGE_SIZE);
    setChildren(results, await pendingResults.catch(renderError));
  };
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    void evaluateExpression();
  };
  const controls = h("div", "filters", renderField("source", source), renderField("type", type), h("button", "primary", "Try it"));
  const form = h("form", { class: "card tester", submit }, renderField("expression", expression), controls);
  await evaluateExpression();
  const description = ["Try a ", renderMonospace("when"), ", ", renderMonospace("once"), ", ", renderMonospace("balance"), " or ", renderMonospace("body"), " on the latest events. Nothing is changed or sent."];
  return [renderHeading("Route tester", description), form, results];
}

/** @param {ExpressionResult} trial */
function renderResult({ value, error }) {
  if (error !== null) return [h("span", "badge bad", "fails"), " ", renderMessage(error)];
  return value === "true" || value === "false" ? h("span", `badge ${value === "true" ? "good" : "plain"}`, value) : renderMonospace(value);
}
