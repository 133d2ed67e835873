// Takes a payer through the shop in Chromium: node browser.js SHOP_URL SANDBOX_URL
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";

const [shop, sandbox] = process.argv.slice(2);
const executablePath = process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage({
  baseURL: shop,
  viewport: { width: 360, height: 740 },
  isMobile: true,
  permissions: ["clipboard-read", "clipboard-write"],
});
page.setDefaultTimeout(90_000);
/** @type {string[]} */
const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));

/** @param {object} command */
async function control(command) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(`${sandbox}/sandbox/control`, { method: "POST", headers, body: JSON.stringify(command) });
  const text = await response.text();
  assert.ok(response.ok, text);
  return text;
}

/**
 * Moves on only the page's own clock, so that no news of the order can stand in for its countdown.
 * @param {number} seconds
 */
async function letPass(seconds) {
  await page.evaluate((ms) => {
    const now = Date.now;
    Date.now = () => now() + ms;
  }, seconds * 1000);
}

/** The id at the bottom of an order's page. */
const orderId = () => page.locator("code").last().innerText();

/** @type {(action: string, more?: object) => Promise<string>} */
const act = async (action, more) => control({ do: "order", id: await orderId(), action, ...more });

/**
 * Waits for a text, checks that the screen fits the phone, and saves it if that was asked for.
 * @type {(name: string, text: string) => Promise<void>}
 */
async function see(name, text) {
  await page.getByText(text).first().waitFor();
  await page.waitForFunction(() => document.readyState === "complete" && document.documentElement.scrollWidth <= 360);
  if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });
}

async function typeAccount() {
  await page.selectOption("[name=bank]", "004");
  await page.fill("[name=account]", "555-0-00123-4");
  await page.fill("[name=name]", "ทดสอบ ระบบ");
}

/** @type {(path: string, baht: string, script: object | string | null) => Promise<void>} */
async function order(path, baht, script) {
  if (script) await control({ do: "next", script });
  await page.goto(path);
  await page.fill("[name=amount]", baht);
  if (await page.locator(".choice").count()) await page.check("[name=sender]");
  else await typeAccount();
  await page.click("main button");
  await page.waitForURL(`${path}/*`);
}

/** @param {string} picture */
async function upload(picture) {
  await page.setInputFiles("[name=slip]", { name: "slip.png", mimeType: "image/png", buffer: Buffer.from(picture) });
  await page.click("#upload");
}

/** @param {string} amount */
async function expectWallet(amount) {
  await page.goto("/");
  assert.equal(await page.innerText("#wallet"), amount);
}

async function inThai() {
  await page.goto("/");
  await page.fill("[name=user]", "<b>มะลิ</b>");
  await page.click("main button");
  await see("01-home", "ยอดเงินของ <b>มะลิ</b>");

  await page.goto("/topups");
  await page.fill("[name=amount]", "500.25");
  await typeAccount();
  await page.click("main button");
  await see("02-satang", "บาทถ้วน");

  await order("/topups", "๙๐๐", { legs: 3, expires_in_seconds: 240, verdicts: ["unreadable"], verdict_seconds: 600 });
  await see("03-legs", "รายการโอนที่ 3 จาก 3");
  assert.equal(await page.locator("figure img").count(), 3);
  assert.match(await page.innerText("[role=timer]"), /^(4:00|[0-3]:\d\d)$/);
  await act("expire-in", { seconds: 3000 });
  await page.locator("[role=timer]", { hasText: /^[45]\d:\d\d$/ }).waitFor();
  await page.click(".copy button");
  await page.getByText("คัดลอกแล้ว").waitFor();
  assert.equal(await page.evaluate(() => navigator.clipboard.readText()), await orderId());

  await letPass(3000);
  await page.locator("figure img").first().waitFor({ state: "detached" });
  assert.equal((await page.reload())?.headers()["cache-control"], "no-store");
  assert.match(await control({ do: "orders" }), /"device_fingerprint":"\w+","ip":"127.0.0.1","user_agent":"Mozilla/);

  await upload("blurred");
  await see("04-checking", "กำลังตรวจสอบสลิป");
  await control({ do: "jump", seconds: 600 });
  await see("05-unreadable", "อ่านสลิปไม่ได้");
  assert.equal(await page.locator("figure img").count(), 3);
  await upload("sharp");
  await page.getByText("กำลังตรวจสอบสลิป").waitFor();
  await control({ do: "jump", seconds: 600 });
  await see("06-credited", "เติมเงินเข้ากระเป๋าแล้ว ฿900.00");

  await page.goto("/topups");
  await see("07-own-account", "xxxxxx1234");
  assert.equal(await page.locator("[name=sender]:checked").count(), 0);
}

async function depositsInEnglish() {
  await page.click("text=English");
  await page.getByText("Amount in baht").waitFor();
  await order("/topups", "1,250", { waiting: true });
  await see("08-waiting", "Finding a way to pay");
  // News of the cancellation overtakes the form's answer, and must not reload the page under it.
  await page.route("**/cancel", async (route) => {
    const response = await route.fetch({ maxRedirects: 0 });
    for (let polls = 0; polls < 2; polls++) await page.waitForRequest("**/stamp");
    await route.fulfill({ response });
  });
  await page.click("text=฿1,300.00");
  await page.waitForURL("/topups?amount=1300");

  await order("/topups", "1300", { waiting: true });
  await act("cancel");
  await see("09-no-liquidity", "There is no way to take this amount");

  await order("/topups", "100", { waiting: true, transferred_percent: 120 });
  await act("match");
  await page.getByText("Scan to pay").waitFor();
  await act("expire");
  await see("10-late", "you can send the slip until");
  await upload("late");
  await see("11-overpaid", "฿100.00 was added");
  await page.locator("code", { hasText: /^clm_/ }).waitFor();

  await order("/topups", "200", "manual");
  await upload("sharp");
  await see("12-review", "Staff are reviewing it");
  await act("cancel");
  await page.getByText("you can send the slip until").waitFor();
  await page.waitForLoadState();
  await letPass(24 * 3600);
  await page.locator("#upload").waitFor({ state: "detached" });
  await page.reload();
  await page.locator("#upload").waitFor();
  await control({ do: "jump", seconds: 25 * 3600 });
  await page.locator("#upload").waitFor({ state: "detached" });
  await expectWallet("฿1,000.00");
}

async function withdrawalsInEnglish() {
  await order("/withdrawals", "600", null);
  await see("13-refused", "฿600.00 is back in your wallet");
  await expectWallet("฿1,000.00");

  await control({ do: "jump", seconds: 72 * 3600 });
  await order("/withdrawals", "600", "manual");
  await act("fill", { parts: 3 });
  await see("14-progress", "฿200.00 of ฿600.00 paid");
  await act("expire");
  await see("15-part-paid", "฿400.00 is back in your wallet");
  await expectWallet("฿800.00");
  await see("16-history", "Recent orders");
}

try {
  await inThai();
  await depositsInEnglish();
  await withdrawalsInEnglish();
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
