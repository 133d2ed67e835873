// `subject` is HTML markup, which appears in every field of one event and in its destination's
// responses.

import assert from "node:assert/strict";
import { loginLink, openScreen, runInBrowser, searchById, subject, waitForScreen } from "./browser.js";

await runInBrowser({}, async (page) => {
  /** @param {string} text @param {number} minimumCount */
  const assertEscaped = async (text, minimumCount) => {
    assert.ok(text.split(subject).length > minimumCount, `it is not shown ${minimumCount} times in:\n${text}`);
    assert.equal(await page.locator("main img, main script").count(), 0);
    assert.notEqual(await page.title(), "ran");
    return text;
  };
  await page.goto(loginLink);
  await waitForScreen(page, "Overview");
  await assertEscaped(await searchById(page, subject), 6);
  await page.locator(".timeline .title a").click();
  assert.match(await assertEscaped(await waitForScreen(page, "accepted"), 5), /"amount": 9007199254740993/);
  await page.getByRole("link", { name: "to books" }).click();
  assert.match(await assertEscaped(await waitForScreen(page, "dead"), 4), /\+9,007,199,254,740,993/);
  await assertEscaped(await openScreen(page, "Events"), 3);
  await assertEscaped(await openScreen(page, "Dead letters"), 2);
  await assertEscaped(await openScreen(page, "Live tail"), 3);
  await assertEscaped(await openScreen(page, "Route tester"), 2);
  await openScreen(page, "Quarantine");
  await page.locator("tbody a").click();
  await assertEscaped(await waitForScreen(page, "quarantined"), 1);
});
