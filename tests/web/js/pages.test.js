// /fanwire.js, and the page at /, in Chromium.

const assert = require("node:assert/strict");
const { createHmac } = require("node:crypto");
const { test } = require("node:test");
const { openApplication, openPage } = require("./chromium.js");

const url = process.env.WEB_URL;

function token(seconds) {
  const claims = { exp: Date.now() / 1000 + seconds, subscribe: ["private.*"], publish: ["*"] };
  const text = [{ alg: "HS256" }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${text}.${createHmac("sha256", process.env.SECRET).update(text).digest("base64url")}`;
}

test("the module renews its token, reports refusals, and keeps subscriptions apart", async (t) => {
  const page = await openApplication(t);
  await page.exposeFunction("token", token);
  // To the page, the first token has a second left. The server gives it ten minutes, so the renewal is never late.
  const given = { url, now: Date.now() + 599_000, firstToken: token(600) };
  const result = await page.evaluate(async ({ url, now, firstToken }) => {
    Date.now = () => now;
    const { connect } = await import(`${url}/fanwire.js`);
    const [received, renewal] = [[], Promise.withResolvers()];
    let tokens = 0;
    const link = connect({
      token: () => (tokens++ === 0 ? firstToken : window.token(3600).finally(renewal.resolve)),
      onError() {},
    });
    const subscribe = (name, selection) =>
      link.subscribe(selection, (message) => received.push(`${name} ${message.data ?? message.data_base64}`));
    const first = subscribe("first", { channels: ["private.a"] });
    const refusal = await subscribe("refused", { patterns: ["*"] }).ready.catch((error) => error.code);
    await renewal.promise;
    await first.ready;
    await link.publish("private.a", new Uint8Array([255]));

    // This message is on its way to the first when the second takes over its name.
    link.publish("private.a", "for nobody");
    first.close();
    subscribe("second", { channels: ["private.a"] });
    await link.publish("private.a", "text");

    // A header makes the browser send a preflight.
    const headers = { Authorization: `Bearer ${await window.token(3600)}`, "X-Trace": "1" };
    const posted = await (await fetch(`${url}/publish?channel=nobody`, { method: "POST", headers })).json();
    link.close();
    return { received, refusal, posted, afterClose: await link.publish("a", "").catch((error) => error.code) };
  }, given);
  assert.deepEqual(result, {
    received: ["first /w==", "second text"],
    refusal: "forbidden",
    posted: { deliveries: 0 },
    afterClose: "disconnected",
  });
});

test("the page subscribes, publishes with a token, and shows markup as text", async (t) => {
  const page = await openPage(t);
  const markup = '<img src="data:," onerror="document.title = 1"><b>bold</b>';
  const submit = async (form, fields) => {
    for (const [id, value] of Object.entries(fields)) await page.fill(`#${id}`, value);
    await page.press(`#${form} input`, "Enter");
  };
  await page.goto(url);
  await page.waitForSelector("#state:text-is('Connected')");
  await submit("subscribe", { name: "private.<i>" });
  await page.waitForSelector("#subscribe-error:has-text(\"a token is needed to subscribe to 'private.<i>'\")");
  await submit("subscribe", { name: "open.*" });
  await page.waitForSelector("#subscriptions li");

  await submit("authorize", { token: "not.a.token" });
  await page.waitForSelector("#authorize-error:has-text('not a JWT')");
  await submit("authorize", { token: token(3600) });
  await page.waitForSelector("#state:text-is('Connected')");
  await submit("publish", { channel: "open.<i>", data: markup });
  await page.waitForSelector("#messages li");
  assert.deepEqual((await page.locator("#messages span").allTextContents()).slice(1), ["open.<i>", markup]);
  assert.equal(await page.locator("img, b, i").count(), 0);

  await page.click("text=Unsubscribe");
  assert.equal(await page.locator("#subscriptions li").count(), 0);
});
