// The login screen.

import { logIn, refreshScreen } from "./api.js";
import { h, renderError, renderMonospace, setChildren } from "./dom.js";
import { renderField } from "./lists.js";

export const renderBrand = () => h("a", { class: "brand", href: "#/" }, h("img", { src: "console/icon.svg", alt: "" }), "Hookonce");

/** @param {unknown} error The error from a login link, if any. */
export function renderLoginView(error) {
  const token = h("input", { type: "password", name: "token", required: true, autofocus: true, autocomplete: "current-password" });
  const status = h("div", {}, error ? renderError(error) : null);
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    logIn(token.value).then(refreshScreen, (error) => setChildren(status, renderError(error)));
  };
  const hint = h("p", "muted", "Use ", renderMonospace("admin_token"), " or ", renderMonospace("read_token"), ", or run ", renderMonospace("hookonce console"), " for a link that logs in.");
  const form = h("form", { class: "card", submit }, h("h1", {}, "Log in"), renderField("token", token), status, h("button", "primary", "Log in"), hint);
  return h("main", "login", renderBrand(), form);
}
