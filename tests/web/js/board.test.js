// The price board among the examples.

const { test } = require("node:test");
const { openPage } = require("./chromium.js");

test("the board shows every price, and then their changes", async (t) => {
  const page = await openPage(t);
  await page.goto(process.env.BOARD_URL);
  await page.waitForSelector("#state:text-is('live')");
  await page.waitForSelector("section:nth-child(8)");
  await page.waitForSelector(".up, .down");
});
