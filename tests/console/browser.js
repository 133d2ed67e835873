// Opens the console in the system's Chromium, and fails on any page error or request to another origin.

import assert from "node:assert/strict";
import { chromium } from "playwright-core";

/** @import {BrowserContextOptions, Page} from "playwright-core" */

/** The login link, the id under test, and the base URL to which senders post. */
export const [loginLink, subject, ingestUrl] = process.argv.slice(2);
export const homeUrl = new URL("/", loginLink).href;

/** @param {BrowserContextOptions} options @param {(page: Page) => Promise<void>} steps */
export async function runInBrowser(options, steps) {
  const args = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium", args });
  try {
    const page = await browser.newPage({ timezoneId: "Asia/Bangkok", ...options });
    page.setDefaultTimeout(60_000);
    /** @type {string[]} */
    const errors = [];
    page.on("pageerror", (error) => errors.push(error.message));
    page.on("request", (request) => request.url().startsWith(homeUrl) || errors.push(request.url()));
    // Chromium also logs 4xx responses, which `steps` checks itself.
    page.on("console", (message) => message.type() === "error" && !message.text().includes("status of 4") && errors.push(message.text()));
    await steps(page).catch(async (error) => {
      console.error(errors, await page.locator("body").innerText());
      throw error;
    });
    assert.deepEqual(errors, []);
  } finally {
    await browser.close();
  }
}

/** Waits until the screen with this heading has loaded, and returns its text. @param {Page} page @param {string} heading */
export async function waitForScreen(page, heading) {
  await page.locator("main[aria-busy=false] h1", { hasText: heading }).waitFor();
  return page.locator("main").innerText();
}

/** @param {Page} page @param {string} name An entry of the menu. */
export async function openScreen(page, name) {
  await page.getByRole("navigation").getByRole("link", { name, exact: true }).click();
  return waitForScreen(page, name);
}

/** Uses only the keyboard. @param {Page} page @param {string} id */
export async function searchById(page, id) {
  await page.keyboard.press("/");
  await page.keyboard.insertText(id);
  await page.keyboard.press("Enter");
  return waitForScreen(page, id);
}
