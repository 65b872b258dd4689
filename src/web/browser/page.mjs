// The script of the page at /. Names and payloads only ever become text nodes.

import { connect } from "./fanwire.js";

const ROWS_MAX = 200;
const SHOWN_CHARS_MAX = 2000;
const STATES = { connecting: "Connecting", open: "Connected", waiting: "Reconnecting", closed: "Closed" };

/** @type {(id: string) => HTMLElement} */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {(id: string) => HTMLInputElement} */
const input = (id) => /** @type {HTMLInputElement} */ (element(id));

/** @type {Map<string, import("./fanwire.js").Subscription>} */
const subscriptions = new Map();
let link = open("");

/**
 * @param {string} token
 * @returns {ReturnType<typeof connect>}
 */
function open(token) {
  return connect({
    token: () => token,
    onState(state) {
      Object.assign(element("state"), { textContent: STATES[state], className: state });
    },
    onLost(count) {
      addRow("lost", count === null ? "Messages may be missing here." : `${count} messages`, "lost");
    },
    onError(error) {
      // A refused token ends the connection. A refused subscription is shown where it was asked for.
      if (link.state !== "open") element("authorize-error").textContent = error.message;
    },
  });
}

/**
 * @param {string} tag
 * @param {string} textContent
 * @returns {HTMLElement}
 */
function create(tag, textContent) {
  return Object.assign(document.createElement(tag), { textContent });
}

/**
 * @param {string} channel
 * @param {string} text
 * @param {string} [className]
 */
function addRow(channel, text, className = "") {
  const time = new Date().toTimeString().slice(0, 8);
  const shown = text.length > SHOWN_CHARS_MAX ? `${text.slice(0, SHOWN_CHARS_MAX)}…` : text;
  const row = Object.assign(document.createElement("li"), { className });
  row.append(...[time, channel, shown].map((cell) => create("span", cell)));
  element("messages").prepend(row);
  element("messages").children[ROWS_MAX]?.remove();
  element("hint").hidden = true;
}

/**
 * @param {string} name
 * @param {{since?: string, last?: boolean}} start
 */
async function subscribe(name, start) {
  const names = /[*?[]/.test(name) ? { patterns: [name] } : { channels: [name] };
  const subscription = link.subscribe({ ...names, ...start }, (message) => {
    const channel = message.channel ?? `base64:${message.channel_base64}`;
    addRow(channel, message.data ?? `base64:${message.data_base64}`);
  });
  subscriptions.set(name, subscription);
  listSubscriptions();
  await subscription.ready.catch((error) => {
    // One that was closed or replaced meanwhile has not failed.
    if (subscriptions.get(name) !== subscription) return;
    subscriptions.delete(name);
    listSubscriptions();
    throw error;
  });
}

function listSubscriptions() {
  const rows = [...subscriptions].map(([name, subscription]) => {
    const leave = Object.assign(create("button", "Unsubscribe"), { type: "button", className: "plain" });
    leave.onclick = () => {
      subscription.close();
      subscriptions.delete(name);
      listSubscriptions();
    };
    const row = Object.assign(document.createElement("li"), { className: "row" });
    row.append(create("span", name), leave);
    return row;
  });
  element("subscriptions").replaceChildren(...rows);
}

/**
 * @param {string} form
 * @param {() => Promise<unknown>} act
 */
function onSubmit(form, act) {
  element(form).onsubmit = (event) => {
    event.preventDefault();
    element(`${form}-error`).textContent = "";
    act().catch((error) => (element(`${form}-error`).textContent = error.message));
  };
}

onSubmit("subscribe", async () => {
  await subscribe(input("name").value, { last: input("last").checked });
  input("name").value = "";
});

onSubmit("publish", () => link.publish(input("channel").value, input("data").value));

onSubmit("authorize", () => {
  link.close();
  link = open(input("token").value.trim());
  return Promise.all([...subscriptions].map(([name, { id }]) => subscribe(name, { since: id })));
});

element("clear").onclick = () => {
  element("messages").replaceChildren();
  element("hint").hidden = false;
};
