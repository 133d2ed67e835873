// Admin API client, authenticated by the login session.

const PROOF_KEY = "hookonce-proof";
const CAN_WRITE_KEY = "hookonce-can-act";

export const isLoggedIn = () => localStorage.getItem(PROOF_KEY) !== null;
export const canWrite = () => localStorage.getItem(CAN_WRITE_KEY) === "true";

/** Re-renders the current screen. */
export const refreshScreen = () => void window.dispatchEvent(new Event("refresh"));

/** @param {string} token A token, or the ticket of a login link. */
export async function logIn(token) {
  const session = await postJson("session", { token });
  localStorage.setItem(PROOF_KEY, session.proof);
  localStorage.setItem(CAN_WRITE_KEY, session.can_act);
}

export async function logOut() {
  localStorage.removeItem(PROOF_KEY);
  await sendRequest("DELETE", "session").finally(refreshScreen);
}

/**
 * @param {string} path
 * @param {Record<string, string | number | null | undefined>} query Empty values are omitted.
 */
export function getJson(path, query = {}) {
  const parameters = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return sendRequest("GET", `${path}?${new URLSearchParams(parameters.map(([name, value]) => [name, `${value}`]))}`);
}

/**
 * @param {string} path
 * @param {object} body
 */
export function postJson(path, body = {}) {
  return sendRequest("POST", path, JSON.stringify(body));
}

/**
 * @param {string} method
 * @param {string} path
 * @param {string} [body]
 * @returns {Promise<any>}
 */
async function sendRequest(method, path, body) {
  const headers = { "content-type": "application/json", [PROOF_KEY]: localStorage.getItem(PROOF_KEY) ?? "" };
  const response = await fetch(`api/${path}`, { method, headers, body }).catch(() => {
    throw new Error("The gateway does not answer. Is it running?");
  });
  if (response.status === 401 && isLoggedIn() && path !== "session") {
    localStorage.removeItem(PROOF_KEY);
    refreshScreen();
  }
  if (!response.ok) {
    const errorBody = await response.json().catch(() => ({}));
    throw new Error(errorBody.error ?? `The answer was HTTP ${response.status}.`);
  }
  return JSON.parse(await response.text(), preserveDigits);
}

/**
 * A `JSON.parse` reviver that keeps the source text of any number but a safe integer, so that amounts are not rounded.
 * @param {string} _name
 * @param {unknown} value
 * @param {{source?: string}} [context]
 */
function preserveDigits(_name, value, context) {
  return typeof value === "number" && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;
}

/**
 * Runs `callback` every `intervalMs` while the tab is visible, until `signal` is aborted.
 * @param {number} intervalMs
 * @param {AbortSignal} signal
 * @param {() => Promise<unknown>} callback
 */
export async function pollWhileVisible(intervalMs, signal, callback) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (signal.aborted) return;
    if (document.hidden) continue;
    // After a failure the screen shows stale data, so it is marked as offline.
    const failed = await callback().then(() => false, () => true);
    document.body.classList.toggle("offline", failed);
  }
}
