const board = /** @type {HTMLElement} */ (document.querySelector("main"));
const state = /** @type {HTMLElement} */ (document.querySelector("#state"));

// The current prices come first, and then each change, also across reconnects.
const prices = new EventSource("http://127.0.0.1:HTTP_PORT/subscribe?pattern=prices.*&last=1");
prices.addEventListener("message", (event) => show(JSON.parse(event.data)));
prices.addEventListener("error", () => (state.textContent = "reconnecting"));
prices.addEventListener("ready", () => (state.textContent = "live"));

/** @param {{channel: string, data: string}} message */
function show({ channel, data }) {
  const price = document.getElementById(channel) ?? addPrice(channel);
  if (price.textContent) price.className = Number(data) < Number(price.textContent) ? "down" : "up";
  price.textContent = data;
}

/**
 * @param {string} channel
 * @returns {HTMLElement}
 */
function addPrice(channel) {
  const textContent = channel.replace("prices.", "");
  const price = Object.assign(document.createElement("p"), { id: channel });
  const tile = document.createElement("section");
  tile.append(Object.assign(document.createElement("h2"), { textContent }), price);
  const next = [...board.querySelectorAll("p")].find((other) => other.id > channel);
  board.insertBefore(tile, next?.parentElement ?? null);
  return price;
}
