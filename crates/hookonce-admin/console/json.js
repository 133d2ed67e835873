// Renders a body. JSON is formatted token by token, since parsing it would round its numbers.

import { h, setChildren } from "./dom.js";

/** @import {Child} from "./types.js" */

const FORMATTED_LENGTH_MAX = 100_000;
const DISPLAYED_LENGTH_MAX = 1_000_000;
const DEPTH_MAX = 20;
const TOKEN_PATTERN = /("(?:[^"\\]|\\.)*")(\s*:)?|\{\s*\}|\[\s*\]|[{}[\],]|[^\s"{}[\],]+/g;

/** @param {string} text */
export function renderBody(text) {
  const raw = text.length > DISPLAYED_LENGTH_MAX ? `${text.slice(0, DISPLAYED_LENGTH_MAX)}\n… The API has the rest.` : text;
  const formatted = text.length <= FORMATTED_LENGTH_MAX && isJson(text) && formatJson(text);
  const codeBlock = h("pre", { class: "code", tabindex: "0" }, formatted || raw);
  const rawCheckbox = h("input", { type: "checkbox" });
  rawCheckbox.addEventListener("change", () => setChildren(codeBlock, rawCheckbox.checked ? raw : formatted));
  return [formatted && h("label", "check corner", rawCheckbox, "As stored"), codeBlock];
}

/** @param {string} text */
function isJson(text) {
  try {
    return typeof JSON.parse(text) === "object";
  } catch {
    return false;
  }
}

/** @param {string} json */
function formatJson(json) {
  let depth = 0;
  const getLineBreak = () => `\n${"  ".repeat(Math.min(depth, DEPTH_MAX))}`;
  const parts = Array.from(json.matchAll(TOKEN_PATTERN), /** @returns {Child} */ ([token, quoted, colon]) => {
    if (quoted) {
      // Many senders write Thai as \u escapes.
      const text = JSON.stringify(JSON.parse(quoted));
      return colon ? [h("span", "name", text), ": "] : h("span", "text", text);
    }
    depth += Number("{[".includes(token)) - Number("}]".includes(token));
    if (["{", "[", ","].includes(token)) return token + getLineBreak();
    return ["}", "]"].includes(token) ? getLineBreak() + token : h("span", "literal", token);
  });
  return h("code", {}, parts);
}
