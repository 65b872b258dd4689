// Three Socket.IO servers, each on a relay node of its own. They learn how many they are from subscriber counts.

const assert = require("node:assert/strict");
const { test } = require("node:test");
const { createAdapter, createShardedAdapter } = require("@socket.io/redis-adapter");
const { ioredis, nodeRedis } = require("./broker.js");
const { startSite } = require("./socket-io-site.js");

const urls = process.env.NODE_URLS.split(" ");

for (const connect of [nodeRedis, ioredis]) {
  for (const makeAdapter of [createAdapter, createShardedAdapter]) {
    test(`Socket.IO on three nodes, with ${makeAdapter.name} over ${connect.name}`, async (t) => {
      const prefix = `${makeAdapter.name}-${connect.name}`;
      const sites = [];
      for (const url of urls) {
        sites.push(await startSite(t, (t) => connect(t, {}, url), makeAdapter, prefix));
      }
      assert.equal(sites.length, 3);
      const ids = sites.map((site) => site.socket.id).sort();
      for (const site of sites) site.server.on("who", (answer) => answer(site.socket.id));

      for (const { server, socket } of sites) {
        const sockets = await server.fetchSockets();
        assert.deepEqual(sockets.map((found) => found.id).sort(), ids);
        const answers = await server.serverSideEmitWithAck("who");
        assert.deepEqual(
          answers.sort(),
          ids.filter((id) => id !== socket.id),
        );
      }
    });
  }
}
