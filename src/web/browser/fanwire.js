// fanwire's client for browsers: one WebSocket that reconnects, resumes and renews its token.

/**
 * @typedef {object} Message
 * @property {string} [channel]
 * @property {string} [channel_base64] In place of `channel`, if that is not UTF-8.
 * @property {string} [data]
 * @property {string} [data_base64] In place of `data`, if that is not UTF-8.
 * @property {string} [pattern] The pattern that matched, if one did.
 * @property {string} [id] On a kept channel.
 * @property {true} [last] It is a last value.
 *
 * @typedef {"connecting" | "open" | "waiting" | "closed"} State
 *
 * @typedef {object} Options
 * @property {string | URL} [url] The server's address. By default, where this module came from.
 * @property {() => string | undefined | Promise<string | undefined>} [token] Called for each
 *   connection, and again before its token expires.
 * @property {(state: State) => void} [onState]
 * @property {(count: number | null) => void} [onLost] Messages are missing here.
 * @property {(error: Error) => void} [onError] A token or a subscription was refused.
 *
 * @typedef {object} Selection
 * @property {string[]} [channels]
 * @property {string[]} [patterns]
 * @property {string} [since] An id to resume from.
 * @property {boolean} [last] Start with the newest message of each kept channel.
 *
 * @typedef {object} Subscription
 * @property {Promise<void>} ready Resolves once it is live, and rejects if it is refused.
 * @property {string | undefined} id Its position, to give as `since` on a later visit.
 * @property {() => void} close
 */

/**
 * A subscription's state. Each has its own position, since one may replay while another is live.
 * @typedef {object} Entry
 * @property {Selection} selection
 * @property {string[]} keys
 * @property {(message: Message) => void} onMessage
 * @property {string | undefined} id
 * @property {boolean} isLive The server has confirmed it on the present connection.
 * @property {boolean} wasLive
 * @property {(error?: Error) => void} settle
 *
 * @typedef {{type: string, ref?: number, id?: string, message?: string, code?: string}} Answer
 * @typedef {Answer & Message & {count?: number | null}} ServerEvent
 */

const RETRY_MS_MIN = 1000;
const RETRY_MS_MAX = 15_000;
const CONNECT_MS_MAX = 15_000;
/** The server is never silent for longer than two of its 25 s ping intervals. */
const SILENCE_MS_MAX = 60_000;

/**
 * @param {Options} [options]
 * @returns {Link}
 */
export function connect(options = {}) {
  return new Link(options);
}

class Link {
  /** @type {State} */ state = "connecting";
  /** @type {Options} */ #options;
  /** @type {WebSocket | undefined} */ #socket;
  /** @type {Set<Entry>} */ #entries = new Set();
  /**
   * Whose messages each name brings on the present connection.
   * @type {Map<string, Entry>}
   */
  #routes = new Map();
  /**
   * What to do with each answer, or with none if the connection breaks first.
   * @type {Map<number, (answer?: Answer) => void>}
   */
  #waiting = new Map();
  /** @type {(() => void)[]} */ #unsent = [];
  #lastRef = 0;
  #failures = 0;
  #lastHeard = 0;
  /** @type {number | undefined} */ #timer;
  /** @type {number | undefined} */ #renewal;

  /** @param {Options} options */
  constructor(options) {
    this.#options = options;
    this.#timer = setTimeout(() => this.#dial());
  }

  /**
   * Subscribes to all of the names or none, now and after each reconnect.
   * @param {Selection} selection
   * @param {(message: Message) => void} onMessage
   * @returns {Subscription}
   */
  subscribe(selection, onMessage) {
    const { channels = [], patterns = [], since } = selection;
    const keys = [...channels.map((name) => `c${name}`), ...patterns.map((name) => `p${name}`)];
    if (this.state === "closed") throw new Error("the link is closed");
    for (const other of this.#entries) {
      const shared = keys.find((key) => other.keys.includes(key));
      if (shared) throw new Error(`already subscribed to '${shared.slice(1)}'`);
    }
    /** @type {Entry} */
    const entry = { selection, keys, onMessage, id: since, isLive: false, wasLive: false, settle() {} };
    /** @type {Promise<void>} */
    const ready = new Promise((resolve, reject) => {
      entry.settle = (error) => (error ? reject(error) : resolve());
    });
    // A caller need not wait for it, since onError is told too.
    ready.catch(() => {});
    this.#entries.add(entry);
    if (this.state === "open") this.#join(entry);
    return {
      ready,
      get id() {
        return entry.id;
      },
      close: () => this.#leave(entry),
    };
  }

  /**
   * Waits for a connection if there is none. Rejects if the server refuses, or if the connection
   * breaks before it answers: the message is not sent again, since it may have been published.
   * @param {string} channel
   * @param {string | Uint8Array} data
   * @returns {Promise<void>}
   */
  publish(channel, data) {
    const payload =
      data instanceof Uint8Array
        ? { data_base64: btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join("")) }
        : { data };
    return new Promise((resolve, reject) => {
      const send = () =>
        this.#send({ type: "publish", channel, ...payload }, (answer) =>
          answer?.type === "ok" ? resolve() : reject(toError(answer)),
        );
      if (this.state === "open" || this.state === "closed") send();
      else this.#unsent.push(send);
    });
  }

  close() {
    this.#hangUp();
    this.#setState("closed");
    for (const send of this.#unsent.splice(0)) send();
    for (const entry of this.#entries) this.#leave(entry);
  }

  #dial() {
    const url = new URL("subscribe", this.#options.url ?? import.meta.url);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = (this.#socket = new WebSocket(url));
    this.#lastHeard = performance.now();
    this.#watch(CONNECT_MS_MAX);
    socket.onclose = () => this.#retry();
    socket.onerror = () => {};
    socket.onopen = () => this.#sendToken(() => this.#start());
    socket.onmessage = (event) => {
      this.#lastHeard = performance.now();
      this.#receive(JSON.parse(event.data));
    };
    this.#setState("connecting");
  }

  #start() {
    this.#watch(SILENCE_MS_MAX);
    for (const entry of this.#entries) this.#join(entry);
    for (const send of this.#unsent.splice(0)) send();
    this.#setState("open");
  }

  /**
   * Gives up a connection that stays silent. A dead one may never close by itself.
   * @param {number} silenceMs
   */
  #watch(silenceMs) {
    clearTimeout(this.#timer);
    const leftMs = this.#lastHeard + silenceMs - performance.now();
    if (leftMs <= 0) this.#retry();
    else this.#timer = setTimeout(() => this.#watch(silenceMs), leftMs);
  }

  #retry() {
    this.#hangUp();
    // The random part keeps those who were cut off together from returning together.
    const longestMs = Math.min(RETRY_MS_MAX, RETRY_MS_MIN * 2 ** this.#failures++);
    this.#timer = setTimeout(() => this.#dial(), longestMs * (0.25 + 0.75 * Math.random()));
    this.#setState("waiting");
  }

  #hangUp() {
    clearTimeout(this.#timer);
    clearTimeout(this.#renewal);
    const socket = this.#socket;
    if (socket) socket.onopen = socket.onmessage = socket.onclose = null;
    socket?.close(1000);
    this.#socket = undefined;
    this.#routes.clear();
    for (const entry of this.#entries) entry.isLive = false;
    for (const onAnswer of this.#waiting.values()) onAnswer();
    this.#waiting.clear();
  }

  /**
   * The token goes in a command, since URLs end up in the logs of proxies.
   * @param {() => void} [onAccepted]
   */
  async #sendToken(onAccepted) {
    const socket = this.#socket;
    /** @param {unknown} error */
    const fail = (error) => {
      this.#retry();
      this.#report(error instanceof Error ? error : new Error(String(error)));
    };
    /** @type {string | undefined} */ let token;
    try {
      token = await this.#options.token?.();
    } catch (error) {
      if (socket === this.#socket) fail(error);
      return;
    }
    if (socket !== this.#socket) return;
    if (!token) return onAccepted?.();
    const renewalMs = untilRenewal(token);
    this.#send({ type: "token", token }, (answer) => {
      if (answer?.type === "error") fail(toError(answer));
      if (answer?.type !== "ok") return;
      this.#renewal = setTimeout(() => this.#sendToken(), renewalMs);
      onAccepted?.();
    });
  }

  /** @param {Entry} entry */
  #join(entry) {
    const { channels, patterns, last } = entry.selection;
    this.#addRoutes(entry);
    const isUnsure = entry.wasLive && entry.id === undefined;
    this.#send({ type: "subscribe", channels, patterns, last, since: entry.id }, (answer) => {
      if (answer?.type === "ok") {
        entry.id = answer.id ?? entry.id;
        entry.isLive = entry.wasLive = true;
        entry.settle();
        this.#failures = 0;
        // With no history there was nothing to resume from, and so the server has told of no loss.
        if (isUnsure) this.#options.onLost?.(null);
      } else if (answer?.code === "unavailable") {
        this.#retry();
      } else if (answer) {
        const error = toError(answer);
        this.#entries.delete(entry);
        this.#passOnRoutes(entry);
        entry.settle(error);
        this.#report(error);
      }
    });
  }

  /** @param {Entry} entry */
  #leave(entry) {
    if (!this.#entries.delete(entry)) return;
    entry.settle(new Error("the subscription was closed"));
    const { channels, patterns } = entry.selection;
    if (this.state !== "open") return;
    this.#send({ type: "unsubscribe", channels, patterns }, (answer) => answer && this.#passOnRoutes(entry));
  }

  /**
   * A closed subscription keeps its names until its unsubscribe is answered, since the messages
   * before that answer are still its own.
   * @param {Entry} entry
   */
  #addRoutes(entry) {
    for (const key of entry.keys) if (!this.#routes.has(key)) this.#routes.set(key, entry);
  }

  /** @param {Entry} ended */
  #passOnRoutes(ended) {
    for (const key of ended.keys) if (this.#routes.get(key) === ended) this.#routes.delete(key);
    for (const entry of this.#entries) this.#addRoutes(entry);
  }

  /**
   * @param {object} command
   * @param {(answer?: Answer) => void} onAnswer
   */
  #send(command, onAnswer) {
    if (!this.#socket) return onAnswer();
    const ref = ++this.#lastRef;
    this.#waiting.set(ref, onAnswer);
    this.#socket.send(JSON.stringify({ ...command, ref }));
  }

  /** @param {ServerEvent} event */
  #receive(event) {
    if (event.type === "message") {
      const entry = this.#routes.get(event.pattern === undefined ? `c${event.channel}` : `p${event.pattern}`);
      if (!entry || !this.#entries.has(entry)) return;
      entry.id = event.id ?? entry.id;
      entry.onMessage(event);
    } else if (event.type === "lost") {
      this.#options.onLost?.(event.count ?? null);
    } else if (event.type === "ping") {
      this.#failures = 0;
      for (const entry of this.#entries) if (entry.isLive) entry.id = event.id ?? entry.id;
    } else if (event.ref !== undefined) {
      const onAnswer = this.#waiting.get(event.ref);
      this.#waiting.delete(event.ref);
      onAnswer?.(event);
    }
  }

  /** @param {State} state */
  #setState(state) {
    this.state = state;
    this.#options.onState?.(state);
  }

  /** @param {Error} error */
  #report(error) {
    (this.#options.onError ?? console.error)(error);
  }
}

/**
 * @param {Answer} [answer]
 * @returns {Error & {code: string}}
 */
function toError(answer) {
  const error = new Error(answer?.message ?? "the connection ended before the server answered");
  return Object.assign(error, { code: answer?.code ?? "disconnected" });
}

/**
 * Milliseconds until a half to three quarters of the token's remaining time have passed.
 * @param {string} token
 * @returns {number}
 */
function untilRenewal(token) {
  const DAY_MS = 86_400_000;
  try {
    const { exp } = JSON.parse(atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/")));
    const leftMs = exp * 1000 - Date.now();
    // The server has the last word on expiry. If it accepts this token, the clock here is wrong.
    if (!(leftMs > 0)) return 60_000;
    return Math.min(DAY_MS, Math.max(RETRY_MS_MIN / 2, leftMs * (0.5 + Math.random() / 4)));
  } catch {
    return DAY_MS;
  }
}
