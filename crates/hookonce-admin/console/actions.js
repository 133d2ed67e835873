// Buttons for write operations, and their confirmation dialogs.

import { canWrite, postJson, refreshScreen } from "./api.js";
import { capitalizeFirst, formatCount, formatNumber, h, renderError, renderMessage, setChildren } from "./dom.js";
import { renderField, renderSelect } from "./lists.js";

/** @import {BulkProgress, Child} from "./types.js" */

/**
 * @typedef {object} Action
 * @property {string} label
 * @property {string} description The action's effect and its limits.
 * @property {boolean} [isIrreversible]
 * @property {() => Child} [renderInputs]
 * @property {(form: FormData) => object} [parseOptions]
 */

/** @param {string} type @param {string} name @param {string} value @param {string} text */
const renderChoice = (type, name, value, text) => h("label", "check", h("input", { type, name, value }), text);

/** @type {Action} */
export const RETRY = { label: "Retry", description: "It is tried again now, with the same id and bytes and a fresh schedule." };

/** @type {Action} */
export const RENDER = {
  label: "Render again",
  description: "Its body is made again by today's settings, with the same id, delta and total, and it is tried now. That is refused after an attempt whose outcome is unknown.",
  parseOptions: () => ({ render: true }),
};

/** @type {Action} */
export const REPLAY = {
  label: "Replay",
  description: "The same bytes are sent again under the same id, so a receiver that drops known ids does nothing. Meta can count a second copy, so what it may have is replayed only as a new effect.",
  renderInputs: () => [
    renderChoice("checkbox", "new_effect", "on", "Make a new effect: use a new id, so that the receiver acts again"),
    renderChoice("checkbox", "old_versions", "on", "Send it even if its object has a newer version"),
  ],
  parseOptions: (form) => ({ new_effect: form.has("new_effect"), old_versions: form.has("old_versions") }),
};

/** @type {Action} */
export const DISCARD = {
  label: "Discard",
  description: "This delivery is not sent, and those that wait behind it go on. A change to a balance needs an answer.",
  isIrreversible: true,
  renderInputs: () =>
    h(
      "fieldset",
      {},
      h("legend", {}, "Has it had its effect?"),
      renderChoice("radio", "applied", "yes", "Yes, or it was applied by hand: it counts as delivered"),
      renderChoice("radio", "applied", "no", "No: a delta is taken out of its balance. A later event of its object, or routing one again, still pays the difference"),
    ),
  parseOptions: (form) => ({ applied: form.has("applied") ? form.get("applied") === "yes" : null }),
};

/** @param {string[]} routes @returns {Action} */
export const buildRerouteAction = (routes) => ({
  label: "Route again",
  description: "The routes run under today's settings. Staleness is judged afresh, and no delivery is made twice.",
  renderInputs: () => [
    renderField("Through", renderSelect("route", routes, null, "Every route")),
    renderChoice("checkbox", "issue_discarded", "on", "For one event: also pay an amount that was discarded as not applied"),
  ],
  parseOptions: (form) => ({ route: form.get("route") || null, issue_discarded: form.has("issue_discarded") }),
});

/** @type {Action} */
export const RESUME = {
  label: "Resume",
  description: "Its database lacks effects that were delivered. Resuming counts them as present, so their reversals will be charged. To apply them instead, run hookonce repair.",
  isIrreversible: true,
};

/** @type {Action} */
export const ERASE = {
  label: "Erase",
  description: "The bodies are deleted for good. Ids, versions and balances stay, so a repeat still does nothing.",
  isIrreversible: true,
};

/** A button that posts to `path` without confirmation. @param {string} label @param {string} path @param {string} className */
export function renderImmediateButton(label, path, className = "") {
  const click = () => postJson(path).then(refreshScreen, (error) => showMessageDialog(`${label} failed`, renderError(error)));
  return canWrite() && h("button", { class: className, click }, label);
}

/** A button that posts to `path` after confirmation. @param {Action} action @param {string} subject @param {string} path */
export function renderConfirmButton(action, subject, path) {
  const click = () => {
    const dialog = showConfirmDialog(action, `${action.label} ${subject}?`, async (options) => {
      await postJson(path, options);
      dialog.close();
    });
  };
  return canWrite() && h("button", { click }, `${action.label}…`);
}

/**
 * A button that counts the matches of `filter`, asks for confirmation, and applies `action` to only those.
 * @param {Action} action
 * @param {[singular: string, plural: string]} noun
 * @param {string} path
 * @param {object} filter
 * @param {string} label
 */
export function renderBulkButton(action, noun, path, filter, label = `${action.label} all`) {
  const click = async () => {
    const countingDialog = showMessageDialog(action.label, h("p", "muted", "Counting…"));
    const preview = await postAllPages(countingDialog, path, { filter, preview: true }, () => {}).catch((error) => {
      countingDialog.querySelector("p")?.replaceWith(renderError(error));
    });
    if (!preview || !countingDialog.open) return;
    countingDialog.close();
    if (preview.matched === 0) return void showMessageDialog(action.label, h("p", {}, `No ${noun[1]} match.`));
    const dialog = showConfirmDialog(action, `${action.label} ${formatCount(preview.matched, ...noun)}?`, async (options, status) => {
      const progressBar = h("progress", { max: `${preview.matched}`, value: "0" });
      setChildren(status, progressBar);
      const total = await postAllPages(dialog, path, { filter, options, cursor: preview.start }, (count) => (progressBar.value = count));
      dialog.close();
      const outcome = h("p", {}, `${formatNumber(total.done)} done, ${formatNumber(total.refused)} refused.`);
      showMessageDialog(action.label, outcome, h("ul", "refusals", [...total.refusals, ...total.notes].map((text) => h("li", {}, renderMessage(capitalizeFirst(text))))));
    });
  };
  return canWrite() && h("button", { click }, `${label}…`);
}

/**
 * Posts `request` for each page, until the last page or until `dialog` is closed, and sums the results.
 * @param {HTMLDialogElement} dialog
 * @param {string} path
 * @param {object} request
 * @param {(matched: number) => unknown} onProgress
 */
async function postAllPages(dialog, path, request, onProgress) {
  /** @type {BulkProgress} */
  const total = await postJson(path, request);
  while (total.next !== null && dialog.open) {
    onProgress(total.matched);
    /** @type {BulkProgress} */
    const nextPage = await postJson(path, { ...request, cursor: total.next });
    for (const count of /** @type {const} */ (["matched", "done", "refused"])) total[count] += nextPage[count];
    total.refusals = [...total.refusals, ...nextPage.refusals].slice(0, 20);
    total.notes.push(...nextPage.notes);
    total.next = nextPage.next;
  }
  return total;
}

/**
 * @param {Action} action
 * @param {string} question
 * @param {(options: object, status: HTMLElement) => Promise<void>} onConfirm
 */
function showConfirmDialog(action, question, onConfirm) {
  const status = h("div");
  const confirmButton = h("button", action.isIrreversible ? "grave" : "primary", action.label);
  /** @param {Event} event */
  const submit = async (event) => {
    event.preventDefault();
    confirmButton.disabled = true;
    await onConfirm(action.parseOptions?.(new FormData(form)) ?? {}, status).then(refreshScreen, (error) => setChildren(status, renderError(error)));
    confirmButton.disabled = false;
  };
  const cancelButton = h("button", { type: "button", click: () => dialog.close() }, "Cancel");
  const form = h("form", { submit }, h("p", "muted", action.description), action.renderInputs?.(), status, h("div", "tools", cancelButton, confirmButton));
  const dialog = showModal(question, form);
  return dialog;
}

/** @param {string} title @param {Child[]} content */
function showMessageDialog(title, ...content) {
  const dialog = showModal(title, content, h("div", "tools", h("button", { click: () => dialog.close() }, "Close")));
  return dialog;
}

/** @param {string} title @param {Child[]} content */
function showModal(title, ...content) {
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title, close: () => dialog.remove() }, h("h2", {}, title), content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
