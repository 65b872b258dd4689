// Follows numbered messages with an EventSource and with /fanwire.js, while browser.rs restarts the
// servers. Each message on open.steps is printed once both have it, and "end" ends the test.

const assert = require("node:assert/strict");
const { test } = require("node:test");
const { openApplication } = require("./chromium.js");

test("both clients get the last value, and then every message once", async (t) => {
  const page = await openApplication(t);
  await page.exposeFunction("report", (line) => console.log(line));
  const clients = await page.evaluate(async (url) => {
    const clients = { source: { data: [], lost: 0, opened: 0 }, module: { data: [], lost: 0, opened: 0 } };
    const [seen, end] = [new Set(), Promise.withResolvers()];
    function reach(step) {
      if (!seen.has(step)) return seen.add(step);
      window.report(`both reached ${step}.`);
      if (step === "end") end.resolve(clients);
    }
    const receive = (client, { channel, data, last }) =>
      channel === "open.steps" ? reach(data) : client.data.push(last ? `last ${data}` : data);

    const source = new EventSource(`${url}/subscribe?pattern=open.*&last=1`);
    source.onmessage = (event) => receive(clients.source, JSON.parse(event.data));
    source.addEventListener("lost", () => clients.source.lost++);
    source.addEventListener("ready", () => clients.source.opened++ === 0 && reach("the start"));
    source.onerror = () => source.readyState === EventSource.CLOSED && end.reject(new Error("it gave up"));

    const { connect } = await import(`${url}/fanwire.js`);
    const link = connect({
      onLost: () => clients.module.lost++,
      onState: (state) => state === "open" && clients.module.opened++,
      onError: end.reject,
    });
    await link.subscribe({ patterns: ["open.*"], last: true }, (message) => receive(clients.module, message)).ready;
    reach("the start");
    return end.promise;
  }, process.env.WEB_URL);

  for (const { data, lost, opened } of Object.values(clients)) {
    assert.deepEqual(data, ["last 0", ...Array.from(data.slice(1), (_, at) => String(at + 1))]);
    assert.equal(lost, 0);
    assert.ok(opened >= 3, `it connected only ${opened} times`);
  }
  console.log(`the clients got ${clients.source.data.length} and ${clients.module.data.length} messages.`);
});
