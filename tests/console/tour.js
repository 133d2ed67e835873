// Opens every screen in light, dark and phone variants. None may show an error or overflow horizontally.

import assert from "node:assert/strict";
import { homeUrl, loginLink, openScreen, runInBrowser, searchById, subject, waitForScreen } from "./browser.js";

const MENU = ["Events", "Deliveries", "Live tail", "Dead letters", "In doubt", "Quarantine", "Rejected", "Outbound calls", "Route tester", "Audit log"];
const VARIANTS = /** @type {const} */ ([
  ["light", "light", 1280, 800],
  ["dark", "dark", 1280, 800],
  ["phone", "light", 390, 844],
]);

await runInBrowser({}, async (page) => {
  for (const [variant, colorScheme, width, height] of VARIANTS) {
    await page.setViewportSize({ width, height });
    await page.emulateMedia({ colorScheme });
    /** @param {string} name */
    const checkScreen = async (name) => {
      if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${variant}-${name}.png` });
      const overflowCount = await page.locator("html, .card").evaluateAll((elements) => elements.filter((element) => element.scrollWidth > element.clientWidth).length);
      assert.deepEqual([overflowCount, await page.getByRole("alert").allInnerTexts()], [0, []], `${variant} ${name}`);
    };
    await page.goto(homeUrl);
    await page.getByLabel("token").waitFor();
    await checkScreen("login");
    await page.goto(loginLink);
    assert.match(await waitForScreen(page, "Overview"), /Rollout gate of gateway\s+hold/);
    await checkScreen("overview");
    await searchById(page, subject);
    await checkScreen("timeline");
    await page.getByRole("link", { name: "Open delivery" }).click();
    await waitForScreen(page, "dead");
    await checkScreen("delivery");
    await page.getByRole("button", { name: "Discard" }).click();
    await checkScreen("discard");
    await page.keyboard.press("Escape");
    await page.locator(".facts a").first().click();
    await waitForScreen(page, "accepted");
    await checkScreen("event");
    await searchById(page, "no-such-id");
    await checkScreen("nothing");
    for (const name of MENU) {
      await openScreen(page, name);
      await checkScreen(name.toLowerCase().replace(" ", "-"));
    }
    await page.getByRole("button", { name: "Log out" }).click();
    await page.getByLabel("token").waitFor();
  }
});
