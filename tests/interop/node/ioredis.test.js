const assert = require("node:assert/strict");
const { describe, test } = require("node:test");
const { BINARY, events, ioredis } = require("./broker.js");

for (const protocol of [2, 3]) {
  describe(`ioredis, RESP${protocol}`, () => {
    const connect = (t, options) => ioredis(t, { protocol, ...options });
    const channelOf = (t) => `${protocol} ${t.name}`;

    test("the handshake sets the protocol, name and database", async (t) => {
      const client = await connect(t, { connectionName: "worker", db: 4 });
      const info = (await client.client("INFO")).trim().split(" ");
      for (const field of [`resp=${protocol}`, "name=worker", "db=4", "lib-name=ioredis"]) {
        assert.ok(info.includes(field), `${field} in ${info}`);
      }
    });

    test("channels, patterns and shard channels carry binary messages", async (t) => {
      const [publisher, subscriber, channel] = [await connect(t), await connect(t), channelOf(t)];
      const [message, pmessage, smessage] = ["message", "pmessage", "smessage"].map((kind) =>
        events(subscriber, `${kind}Buffer`),
      );
      assert.equal(await subscriber.subscribe(channel, "second"), 2);
      assert.equal(await subscriber.psubscribe(`${channel}*`), 3);
      assert.equal(await subscriber.ssubscribe(channel), 1);

      assert.equal(await publisher.publish(channel, BINARY), 2);
      assert.equal(await publisher.spublish(channel, BINARY), 1);

      assert.deepEqual(await message(), [Buffer.from(channel), BINARY]);
      assert.deepEqual((await pmessage()).slice(1), [Buffer.from(channel), BINARY]);
      assert.deepEqual(await smessage(), [Buffer.from(channel), BINARY]);
    });

    test("pipelines and transactions keep their order", async (t) => {
      const [publisher, subscriber, channel] = [await connect(t), await connect(t), channelOf(t)];
      const message = events(subscriber, "message");
      await subscriber.subscribe(channel);
      const payloads = Array.from({ length: 500 }, (_, number) => `${number}`);
      for (const batch of [publisher.pipeline(), publisher.multi()]) {
        payloads.forEach((payload) => batch.publish(channel, payload));
        assert.deepEqual(await batch.exec(), Array(500).fill([null, 1]));
        for (const payload of payloads) assert.deepEqual(await message(), [channel, payload]);
      }
    });

    test("a connection publishes again after unsubscribing", async (t) => {
      const [client, channel] = [await connect(t), channelOf(t)];
      await client.subscribe(channel);
      assert.equal(await client.unsubscribe(), 0);
      assert.equal(await client.publish(channel, "nobody"), 0);
    });

    test("a killed subscriber subscribes again, then quits", async (t) => {
      const [publisher, subscriber, channel] = [await connect(t), await connect(t), channelOf(t)];
      const [message, ready] = [events(subscriber, "message"), events(subscriber, "ready")];
      const id = await subscriber.client("ID");
      await subscriber.subscribe(channel);

      assert.equal(await publisher.client("KILL", "ID", id), 1);
      await ready();
      await subscriber.ping();

      assert.equal(await publisher.publish(channel, "back"), 1);
      assert.deepEqual(await message(), [channel, "back"]);
      assert.equal(await subscriber.quit(), "OK");
    });
  });
}
