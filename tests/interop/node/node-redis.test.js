const assert = require("node:assert/strict");
const { describe, test } = require("node:test");
const { BINARY, inbox, nodeRedis } = require("./broker.js");

for (const RESP of [2, 3]) {
  describe(`node-redis, RESP${RESP}`, () => {
    const connect = (t, options) => nodeRedis(t, { RESP, ...options });
    const channelOf = (t) => `${RESP} ${t.name}`;

    test("the handshake sets the protocol, name and database", async (t) => {
      const client = await connect(t, { name: "worker", database: 4 });
      const { resp, name, db } = await client.clientInfo();
      assert.deepEqual({ resp, name, db }, { resp: RESP, name: "worker", db: 4 });
    });

    test("channels, patterns and shard channels carry binary messages", async (t) => {
      const [publisher, subscriber, channel] = [await connect(t), await connect(t), channelOf(t)];
      const inboxes = [inbox(), inbox(), inbox()];
      await subscriber.subscribe(channel, inboxes[0].listener, true);
      await subscriber.pSubscribe(`${channel}*`, inboxes[1].listener, true);
      await subscriber.sSubscribe(channel, inboxes[2].listener, true);

      assert.equal(await publisher.publish(channel, BINARY), 2);
      assert.equal(await publisher.sPublish(channel, BINARY), 1);
      for (const { next } of inboxes) assert.deepEqual(await next(), [BINARY, Buffer.from(channel)]);

      await Promise.all([subscriber.unsubscribe(), subscriber.pUnsubscribe(), subscriber.sUnsubscribe()]);
      assert.equal(await subscriber.publish(channel, "nobody"), 0);
      assert.equal(await subscriber.sPublish(channel, "nobody"), 0);
    });

    test("pipelines and transactions keep their order", async (t) => {
      const [publisher, subscriber, channel] = [await connect(t), await connect(t), channelOf(t)];
      const { listener, next } = inbox();
      await subscriber.subscribe(channel, listener);
      const payloads = Array.from({ length: 500 }, (_, number) => `${number}`);
      for (const run of ["execAsPipeline", "exec"]) {
        const batch = publisher.multi();
        payloads.forEach((payload) => batch.publish(channel, payload));
        assert.deepEqual(await batch[run](), Array(500).fill(1));
        for (const payload of payloads) assert.deepEqual(await next(), [payload, channel]);
      }
    });

    test("a killed subscriber subscribes again", async (t) => {
      const [publisher, subscriber, channel] = [await connect(t), await connect(t), channelOf(t)];
      const [messages, errors, ready] = [inbox(), inbox(), inbox()];
      subscriber.on("error", errors.listener).on("ready", ready.listener);
      const id = await subscriber.clientId();
      await subscriber.subscribe(channel, messages.listener);

      assert.equal(await publisher.clientKill({ filter: "ID", id }), 1);
      await errors.next();
      await ready.next();
      await subscriber.ping();

      assert.equal(await publisher.publish(channel, "back"), 1);
      assert.deepEqual(await messages.next(), ["back", channel]);
    });
  });
}

test("node-redis, RESP3: a subscriber hears its own message", async (t) => {
  const client = await nodeRedis(t, { RESP: 3 });
  const { listener, next } = inbox();
  await client.subscribe("self", listener);
  assert.equal(await client.publish("self", "echo"), 1);
  assert.deepEqual(await next(), ["echo", "self"]);
});
