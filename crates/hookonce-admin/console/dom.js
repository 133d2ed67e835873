// DOM builders and formatters. Text is only ever inserted as text nodes, never parsed as HTML.

/** @import {Child, Column} from "./types.js" */

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {string | Record<string, string | boolean | ((event: Event) => unknown)>} attributes A string is the class.
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Child[]} children
 */
export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  return setChildren(element, children);
}

/**
 * Replaces an element's children.
 * @template {Element} E
 * @param {E} element
 * @param {Child[]} children
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...toNodes(children));
  return element;
}

/**
 * @param {Child} child
 * @returns {(Node | string)[]}
 */
function toNodes(child) {
  if (Array.isArray(child)) return child.flatMap(toNodes);
  if (child === false || child === null || child === undefined || child === "") return [];
  return [child instanceof Node ? child : `${child}`];
}

/** @param {string} path SVG path data for a 24 × 24 view box. */
export const renderIcon = (path) => createSvgElement("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, createSvgElement("path", { d: path }));

/** @param {string} target @param {Child[]} text */
export const renderLink = (target, ...text) => h("a", { href: `#/${target}` }, text);

/** @param {string | null} id */
export const renderSearchLink = (id) => id !== null && renderLink(`search?${new URLSearchParams({ q: id })}`, renderMonospace(id));

/** @param {Child} text */
export const renderMonospace = (text) => h("span", "mono", text);

/** @param {Child[]} text */
export const renderMuted = (...text) => h("span", "muted", text);

/** @param {number | string} count */
export const formatNumber = (count) => BigInt(count).toLocaleString("en");

/** @param {number | string} delta */
export const formatSigned = (delta) => (BigInt(delta) > 0 ? "+" : "") + formatNumber(delta);

/** @param {number} count @param {string} singular @param {string} plural */
export const formatCount = (count, singular, plural = `${singular}s`) => `${formatNumber(count)} ${count === 1 ? singular : plural}`;

/** @param {string} text */
export const capitalizeFirst = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Renders the backtick-quoted parts of `text` as code. @param {string | null} text */
export const renderMessage = (text) => (text ?? "").split(/`([^`]+)`/).map((part, index) => (index % 2 === 1 ? h("code", {}, part) : part));

/** @param {unknown} error */
export const renderError = (error) =>
  h("p", { class: "note bad", role: "alert" }, h("span", {}, renderMessage(capitalizeFirst(error instanceof Error ? error.message : `${error}`))));

/** @type {Record<string, string[]>} */
const TONES = {
  good: ["accepted", "delivered", "done", "advance", "running"],
  warn: ["stale", "in_doubt", "paused", "dry_run", "hold", "unresolved"],
  bad: ["dead", "quarantined", "down", "held", "refused"],
  info: ["pending", "unconfirmed"],
};

/** @param {string} state */
export const getTone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "plain";

/** @param {string} state */
export const renderBadge = (state) => h("span", `badge ${getTone(state)}`, state.replaceAll("_", " "));

const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DATE_FORMAT = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

/** Uses the browser's time zone, and omits the date if it is today. @param {string | number | null} timestamp */
export function renderTime(timestamp) {
  if (timestamp === null) return null;
  const date = new Date(timestamp);
  const day = date.toDateString() === new Date().toDateString() ? "" : `${DATE_FORMAT.format(date)} `;
  return h("time", { datetime: date.toISOString(), title: date.toISOString() }, day + TIME_FORMAT.format(date));
}

/** @param {Child} title @param {Child} description @param {Child[]} buttons */
export const renderHeading = (title, description, ...buttons) =>
  h("header", "heading", h("div", {}, h("h1", {}, title), description && h("p", "muted", description)), h("div", "tools", buttons));

/** @param {Child} title @param {Child[]} content */
export const renderCard = (title, ...content) => h("section", "card", title && h("h2", {}, title), content);

/** @param {Child[]} text */
export const renderEmptyState = (...text) => h("p", "empty", text);

/** Entries with an empty value are omitted. @param {Record<string, Child>} values */
export function renderDescriptionList(values) {
  const present = Object.entries(values).filter(([, value]) => toNodes(value).length > 0);
  return h("dl", "facts", present.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

/** @template T @param {Column<T>[]} columns @param {T[]} items */
export function renderTable(columns, items) {
  const headings = columns.map(([name, , className = ""]) => h("th", { scope: "col", class: className }, name));
  return h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, renderRows(columns, items)));
}

/** Each cell has its heading in `data-name`, for the phone layout. @template T @param {Column<T>[]} columns @param {T[]} items */
export function renderRows(columns, items) {
  /** @param {T} item */
  const renderCells = (item) => columns.map(([name, renderCell, className = ""]) => h("td", { class: className, "data-name": name }, renderCell(item)));
  return items.map((item) => h("tr", {}, renderCells(item)));
}
