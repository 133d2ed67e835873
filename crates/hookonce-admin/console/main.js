// The page layout, and the router that maps a URL to a screen.

import { canWrite, isLoggedIn, logIn, logOut } from "./api.js";
import { renderDeliveriesView, renderDeliveryView } from "./deliveries.js";
import { h, renderError, renderIcon, setChildren } from "./dom.js";
import { renderEventView, renderEventsView, renderTailView } from "./events.js";
import { renderBrand, renderLoginView } from "./login.js";
import { renderOverviewView } from "./overview.js";
import { renderAuditView, renderCallsView, renderRejectionsView } from "./records.js";
import { renderSearchView } from "./search.js";
import { renderTesterView } from "./tester.js";

/** @type {Map<string, import("./types.js").View>} */
const VIEWS = new Map(
  Object.entries({
    events: renderEventsView,
    event: renderEventView,
    deliveries: renderDeliveriesView,
    delivery: renderDeliveryView,
    search: renderSearchView,
    tail: renderTailView,
    tester: renderTesterView,
    rejected: renderRejectionsView,
    calls: renderCallsView,
    audit: renderAuditView,
  }),
);
const THEME_KEY = "hookonce-theme";

/** Each group's entries: the URL fragment, the label and the icon. */
const MENU = {
  Look: [
    ["", "Overview", "M4 20V11M10 20V4M16 20v-6M21 20H3"],
    ["events", "Events", "M4 13h5l1 3h4l1-3h5M4 13l2-8h12l2 8v6H4z"],
    ["deliveries", "Deliveries", "M21 3 10 14M21 3l-7 18-4-7-7-4z"],
    ["tail", "Live tail", "M3 12h4l3-8 4 16 3-8h4"],
  ],
  Mend: [
    ["deliveries?state=dead", "Dead letters", "M3 6h18v12H3zM9.5 9.5l5 5M14.5 9.5l-5 5"],
    ["deliveries?state=in_doubt", "In doubt", "M12 3a9 9 0 1 0 .01 0M9.5 9.5a2.5 2.5 0 1 1 3.5 2.3q-1 .5-1 1.7M12 17h.01"],
    ["events?state=quarantined", "Quarantine", "M12 4 2.5 20h19zM12 10v4M12 17h.01"],
    ["rejected", "Rejected", "M12 3a9 9 0 1 0 .01 0M5.6 5.6l12.8 12.8"],
    ["calls", "Outbound calls", "M7 17 17 7M8 7h9v9"],
  ],
  Tools: [
    ["tester", "Route tester", "m8 7-5 5 5 5M16 7l5 5-5 5"],
    ["audit", "Audit log", "M6 3h12v18H6zM9.5 8h5M9.5 12h5M9.5 16h3"],
  ],
};

const menu = h("nav", { "aria-label": "Screens" }, Object.entries(MENU).map(([group, entries]) => [
  h("h2", {}, group),
  entries.map(([target, name, path]) => h("a", { href: `#/${target}` }, renderIcon(path), name)),
]));
const searchInput = h("input", { type: "search", "aria-label": "Search", placeholder: "Find a deposit, order or event by its id", spellcheck: "false", autocapitalize: "off" });
const readOnlyBadge = h("span", "badge plain", "read only");
const main = h("main", { tabindex: "-1" });
const layout = h(
  "div",
  "frame",
  h("button", { class: "skip", click: () => main.focus() }, "Skip to the content"),
  renderBrand(),
  h("form", { role: "search", submit: submitSearch }, renderIcon("M11 4a7 7 0 1 0 .01 0M20 20l-4-4"), searchInput, h("kbd", {}, "/")),
  h(
    "div",
    "account",
    readOnlyBadge,
    renderIconButton("Switch between light and dark", "M20 14.5A8 8 0 1 1 9.5 4 7 7 0 0 0 20 14.5", switchTheme),
    renderIconButton("Log out", "M10 4H5v16h5M15 8l4 4-4 4M19 12H9", logOut),
  ),
  h("aside", {}, menu),
  main,
);
let viewController = new AbortController();

document.documentElement.dataset.theme = localStorage.getItem(THEME_KEY) ?? "";
window.addEventListener("hashchange", () => renderScreen(true));
window.addEventListener("refresh", () => renderScreen(false));
window.addEventListener("keydown", (event) => {
  if (event.key === "/" && !document.activeElement?.matches("input, textarea, select")) {
    event.preventDefault();
    searchInput.select();
  }
});
void renderScreen(false);

/** @param {boolean} hasNavigated Whether the URL has changed. */
async function renderScreen(hasNavigated) {
  viewController.abort();
  const { signal } = (viewController = new AbortController());
  const url = new URL(`${location.origin}/${location.hash.slice(2)}`);
  const [, screen, name = ""] = url.pathname.split("/");
  let loginError;
  if (screen === "login") {
    // The ticket must not stay in the browser's history.
    history.replaceState(null, "", "#/");
    loginError = await logIn(name).catch((error) => error);
  }
  if (!isLoggedIn()) return void setChildren(document.body, renderLoginView(loginError)).querySelector("input")?.focus();
  if (!layout.isConnected) setChildren(document.body, layout);
  readOnlyBadge.hidden = canWrite();
  markCurrentLink(screen, url.searchParams.get("state"));
  if (screen === "search") searchInput.value = url.searchParams.get("q") ?? "";

  main.ariaBusy = "true";
  const content = await (VIEWS.get(screen) ?? renderOverviewView)({ name, query: url.searchParams, signal }).catch(renderError);
  if (signal.aborted) return;
  setChildren(main, content).ariaBusy = "false";
  document.body.classList.remove("offline");
  document.title = `${main.querySelector("h1")?.textContent ?? "Error"} · Hookonce`;
  if (hasNavigated) {
    main.focus({ preventScroll: true });
    window.scrollTo(0, 0);
  }
}

/** @param {string} screen @param {string | null} state */
function markCurrentLink(screen, state) {
  const list = { event: "events", delivery: "deliveries", login: "" }[screen] ?? screen;
  const links = [...menu.querySelectorAll("a")];
  const current = links.find((a) => a.hash === `#/${list}?state=${state}`) ?? links.find((a) => a.hash === `#/${list}`);
  links.forEach((a) => (a.ariaCurrent = a === current ? "page" : null));
  if (current) menu.scrollLeft = current.offsetLeft - menu.clientWidth / 3;
}

/** @param {Event} event */
function submitSearch(event) {
  event.preventDefault();
  const target = `#/search?${new URLSearchParams({ q: searchInput.value })}`;
  if (location.hash === target) void renderScreen(true);
  else if (searchInput.value.trim()) location.hash = target;
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME_KEY, (dataset.theme = isDark ? "light" : "dark"));
}

/** @param {string} label @param {string} path @param {() => unknown} click */
function renderIconButton(label, path, click) {
  return h("button", { class: "quiet", "aria-label": label, title: label, click }, renderIcon(path));
}
