// Filters that are stored in the URL, and tables that paginate with the API's cursor.

import { formatCount, h, renderEmptyState, renderError, renderMuted, renderRows, renderTable, setChildren } from "./dom.js";

/** @import {Child, Column, Page, ViewContext} from "./types.js" */

export const PAGE_SIZE = 50;

/** @param {string} label @param {HTMLElement} control */
export const renderField = (label, control) => h("label", "field", h("span", {}, label), control);

/**
 * @param {string} name
 * @param {string[]} choices
 * @param {string | null} selectedValue
 * @param {string} emptyLabel The label of the empty option.
 */
export function renderSelect(name, choices, selectedValue = null, emptyLabel = "Any") {
  const values = [...new Set(["", ...choices, selectedValue ?? ""])];
  const options = values.map((value) => h("option", { value, selected: value === selectedValue }, value.replace("in_doubt", "in doubt") || emptyLabel));
  return h("select", { name }, options);
}

/**
 * A form whose values become the screen's query.
 * @param {ViewContext} context
 * @param {Record<string, string[] | "text" | "datetime-local">} controls Keyed by filter name.
 */
export function renderFilters({ query }, controls) {
  const fields = Object.entries(controls).map(([name, kind]) => {
    const value = query.get(name);
    return renderField(name, Array.isArray(kind) ? renderSelect(name, kind, value) : h("input", { name, type: kind, value: value ?? "" }));
  });
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    const parameters = [...new FormData(form)].map(([name, value]) => [name, `${value}`.trim()]).filter(([, value]) => value);
    location.hash = `${location.hash.split("?")[0]}?${new URLSearchParams(parameters)}`;
  };
  const form = h("form", { class: "filters", submit }, fields, h("button", {}, "Filter"));
  // Collapsed on a phone, where the filters would fill the viewport.
  const isCollapsed = matchMedia("(max-width: 860px)").matches;
  return isCollapsed ? h("details", {}, h("summary", {}, "Filters", renderMuted(` ${[...query.values()].join(", ")}`)), form) : form;
}

/** Converts `query` to an API filter. The form's times are in the browser's time zone. @param {ViewContext} context */
export function buildApiFilter({ query }) {
  const isTime = (/** @type {string} */ name) => name === "since" || name === "until";
  return Object.fromEntries([...query].map(([name, value]) => [name, isTime(name) ? new Date(value).toISOString() : value]));
}

/**
 * Resolves once the first page has loaded. If it has fewer than `pageSize` rows, more load in the background.
 * @template T
 * @param {AbortSignal} signal
 * @param {Column<T>[]} columns
 * @param {(cursor: number | null) => Promise<Page<T>>} loadPage
 * @param {Child} emptyMessage Shown if there are no rows.
 * @param {number} pageSize
 */
export async function renderPaginatedTable(signal, columns, loadPage, emptyMessage, pageSize = PAGE_SIZE) {
  const table = renderTable(columns, []);
  const footer = h("div", "foot");
  const tableBody = table.tBodies[0];
  /** @param {Page<T>} page @param {number} targetRowCount */
  const appendPage = ({ items, next }, targetRowCount) => {
    tableBody.append(...renderRows(columns, items));
    const rowCount = tableBody.rows.length;
    table.hidden = rowCount === 0;
    /** @param {number} targetRowCount */
    const loadNextPage = (targetRowCount) => {
      setChildren(footer, renderMuted("Looking further back…"));
      loadPage(next).then((page) => appendPage(page, targetRowCount), (error) => setChildren(footer, renderError(error)));
    };
    if (next === null) setChildren(footer, rowCount === 0 ? renderEmptyState(emptyMessage) : renderMuted(formatCount(rowCount, "row")));
    else if (rowCount < targetRowCount && !signal.aborted) loadNextPage(targetRowCount);
    else setChildren(footer, h("button", { click: () => loadNextPage(rowCount + pageSize) }, "Show older"));
  };
  appendPage(await loadPage(null), pageSize);
  return h("section", "card", table, footer);
}
