// A page in a real Chromium, and an origin of its own for it.

const { once } = require("node:events");
const { createServer } = require("node:http");
const { chromium } = require("playwright-core");

/** A blank page that fails the process on any uncaught error. */
async function openPage(t) {
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--no-proxy-server"] });
  t.after(() => browser.close());
  const page = await browser.newPage();
  page.setDefaultTimeout(50_000);
  page.on("pageerror", (error) => {
    throw error;
  });
  return page;
}

/** A page of the application, whose origin is not the server's. */
async function openApplication(t) {
  const server = createServer((_, response) => response.setHeader("Content-Type", "text/html").end());
  await once(server.listen(Number(process.env.APPLICATION_PORT), "127.0.0.1"), "listening");
  t.after(() => server.close());
  const page = await openPage(t);
  await page.goto(`http://localhost:${process.env.APPLICATION_PORT}/`);
  return page;
}

module.exports = { openApplication, openPage };
