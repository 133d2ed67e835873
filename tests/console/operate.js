// An operator traces a missing credit, from the login to the successful retry.

import assert from "node:assert/strict";
import { homeUrl, ingestUrl, loginLink, openScreen, runInBrowser, searchById, subject, waitForScreen } from "./browser.js";

await runInBrowser({}, async (page) => {
  const getButton = (/** @type {string} */ name) => page.getByRole("button", { name, exact: true });
  const logIn = async (/** @type {string} */ token) => {
    await page.getByLabel("token").fill(token);
    await page.keyboard.press("Enter");
  };
  await page.goto(homeUrl);
  await logIn("a guess");
  await page.getByRole("alert").getByText("token is wrong").waitFor();
  await logIn("read-only-test-token");
  assert.match(await waitForScreen(page, "Overview"), /books has 1 dead letter/);
  assert.match(await openScreen(page, "Dead letters"), /ไม่พบกระเป๋าเงิน/);
  assert.deepEqual(await page.locator("main button").allInnerTexts(), ["Filter"]);
  await getButton("Log out").click();
  await getButton("Log in").waitFor();

  await page.goto(loginLink);
  assert.match(await waitForScreen(page, "Overview"), /Repeats blocked\s+17\b/);
  assert.equal(page.url(), `${homeUrl}#/`);
  assert.equal(await page.evaluate(() => document.cookie), "");

  await searchById(page, subject);
  const [first, second, third] = await page.locator(".timeline > li").allInnerTexts();
  assert.match(first, /version 1.*balance stays at 0.*when does not hold/s);
  assert.match(second, /version 3, newest.*2 repeats blocked.*wallet\s+dead\s+\+150,000.*receipt\s+delivered/s);
  assert.match(third, /version 2\s+stale.*a newer version had arrived/s);

  await page.getByRole("link", { name: "Open delivery" }).click();
  assert.match(await waitForScreen(page, "dead"), /2 attempts.*500 outcome unknown\s+ไม่พบกระเป๋าเงิน.*"payer": "สมชาย ใจดี"/s);
  await getButton("Retry").press("Enter");
  assert.match(await waitForScreen(page, "delivered"), /3 attempts/);

  await openScreen(page, "Deliveries");
  await page.getByLabel("route").selectOption("receipt");
  await page.getByLabel("state").selectOption("delivered");
  await getButton("Filter").click();
  await getButton("Replay all…").click();
  await page.getByRole("dialog", { name: "Replay 31 deliveries?" }).getByRole("button", { name: "Replay" }).click();
  await page.getByText("31 done, 0 refused.").waitFor();
  await getButton("Close").click();
  assert.match(await openScreen(page, "Audit log"), /Replay.*console.*Retry.*console/s);

  await openScreen(page, "Overview");
  await page.getByRole("row", { name: "books" }).getByRole("button", { name: "Pause" }).click();
  await page.getByRole("row", { name: "books" }).getByText("paused by an operator").waitFor();
  await searchById(page, subject);
  await page.getByRole("link", { name: /^Delivery \d+ to books/ }).click();
  await waitForScreen(page, "delivered");
  await getButton("Replay…").click();
  await getButton("Replay").click();
  await page.getByRole("dialog").waitFor({ state: "detached" });
  await page.goto(`${homeUrl}#/deliveries?state=pending&destination=books`);
  await waitForScreen(page, "Deliveries");
  await page.locator("tbody .lead a").click();
  await waitForScreen(page, "pending");
  await getButton("Discard…").click();
  await page.getByLabel("applied by hand").check();
  await getButton("Discard").click();
  assert.match(await waitForScreen(page, "discarded"), /Applied by hand/);

  await openScreen(page, "Route tester");
  await page.getByLabel("expression").fill("decimal(event.data.amount) / 100");
  await page.keyboard.press("Control+Enter");
  await page.getByRole("cell", { name: "1500", exact: true }).first().waitFor();
  assert.match(await openScreen(page, "Rejected"), /Missing signature.*no proxy removes it/s);

  await openScreen(page, "Live tail");
  const report = { method: "POST", headers: { authorization: "Bearer a-long-token-of-the-staff" }, body: '{"id":"told-by-staff"}' };
  assert.equal((await fetch(`${ingestUrl}/staff`, report)).status, 200);
  await page.getByRole("link", { name: "told-by-staff" }).waitFor();

  await openScreen(page, "Events");
  await getButton("Show older").click();
  await page.getByText("65 rows").waitFor();
});
