//! Makes random requests from a small vocabulary, so that connections keep meeting each other.

use fastrand::Rng;

use super::CONNECTIONS;
use super::tokens::PAYLOAD_MARK;
use crate::support::encode;

const CHANNELS: &[&[u8]] =
    &[b"a", b"b", b"news", b"news.uk", b"news.us", b"News", b"", b"n*", b"two words", b"\r\n\0\xff"];
const PATTERNS: &[&[u8]] = &[
    b"*", b"a", b"?", b"news*", b"news.*", b"n?ws", b"*.uk", b"*s*", b"[ab]", b"[^a]", b"[a-n]*", b"n\\*",
    b"", b"[", b"news.u[", b"\\", b"**\xff",
];
#[rustfmt::skip]
const ODD_WORDS: &[&[u8]] = &[
    b"", b" ", b"0", b"1", b"2", b"3", b"4", b"-1", b"-0", b"+2", b"03", b"2.0", b"15", b"16", b"2147483648",
    b"9223372036854775807", b"9223372036854775808", b"on", b"OFF", b"setname", b"lib-ver", b"default",
    b"'", b"\"", b"%s", b"a\r\nb", b"\xc3\xa9", b"\xff",
];
#[rustfmt::skip]
const ODD_FRAMES: &[&[u8]] = &[
    b"\r\n", b"\n", b" \t \r\n", b"*0\r\n", b"*-1\r\n", b"*\r\n", b"*x\r\n", b"*+1\r\n", b"*01\r\n",
    b"*2147483648\r\n", b"*1\r\n$-1\r\n", b"*1\r\n$\r\n", b"*1\r\n$04\r\nPING\r\n", b"*1\r\n$536870913\r\n",
    b"*1\r\n+PING\r\n", b"*1\r\n*1\r\n", b"*1\r\n\r\n", b"*1\r\n$0\r\n\r\n", b"*1\r\n$4\r\nPINGxx",
    b"$4\r\nPING\r\n", b"+PING\r\n", b"ECHO \"open\r\n", b"ECHO 'a'b\r\n", b"ECHO a\"b c\"\r\n",
    b"ECHO \"\\xZZ\\q\\n\"\r\n", b"ECHO 'it\\'s'\r\n", b"PING\rPING\r\n",
];

/// Commands by weight. `<c>` is a channel, `<p>` a pattern, `<m>` a message and `<w>` an odd word.
#[rustfmt::skip]
const PUBSUB: &[(u32, &str)] = &[
    (24, "PUBLISH <c> <m>"), (8, "SPUBLISH <c> <m>"),
    (5, "SUBSCRIBE <c>"), (3, "SUBSCRIBE <c> <c> <c>"), (3, "UNSUBSCRIBE <c> <c>"), (2, "UNSUBSCRIBE"),
    (4, "PSUBSCRIBE <p>"), (2, "PSUBSCRIBE <p> <p> <p>"), (3, "PUNSUBSCRIBE <p> <p>"), (2, "PUNSUBSCRIBE"),
    (3, "SSUBSCRIBE <c> <c>"), (2, "SUNSUBSCRIBE <c> <c>"), (2, "SUNSUBSCRIBE"),
    (1, "PUBSUB CHANNELS"), (1, "PUBSUB CHANNELS <p>"), (2, "PUBSUB NUMSUB <c> <c>"), (1, "PUBSUB NUMPAT"),
    (1, "PUBSUB SHARDCHANNELS"), (1, "PUBSUB SHARDCHANNELS <p>"), (1, "PUBSUB SHARDNUMSUB <c> <c>"),
    (2, "PING"), (1, "PING <m>"), (1, "ECHO <m>"), (10, "HELLO 3"), (1, "HELLO 2"), (1, "HELLO"), (3, "RESET"),
];
#[rustfmt::skip]
const STATEFUL: &[(u32, &str)] = &[
    (8, "MULTI"), (10, "EXEC"), (2, "DISCARD"), (1, "QUIT"), (1, "SELECT 1"), (1, "NOSUCH <m>"), (1, "PUBLISH <c>"),
    (2, "CLIENT REPLY OFF"), (3, "CLIENT REPLY SKIP"), (3, "CLIENT REPLY ON"),
    (1, "CLIENT SETNAME <w>"), (2, "CLIENT GETNAME"), (1, "HELLO 3 SETNAME <w>"),
];
#[rustfmt::skip]
const USERS: &[(u32, &str)] = &[
    (10, "AUTH limited secret"), (8, "HELLO 3 AUTH limited secret"), (1, "AUTH secret"),
    (1, "AUTH default anything"), (3, "ACL WHOAMI"), (4, "MULTI"), (5, "EXEC"),
];
#[rustfmt::skip]
const SLOPPY: &[(u32, &str)] = &[
    (3, "HELLO <w>"), (3, "HELLO 3 <w> <w>"), (2, "HELLO 2 AUTH default <w> SETNAME <w>"), (3, "SELECT <w>"),
    (2, "CLIENT <w>"), (2, "CLIENT REPLY <w>"), (2, "CLIENT SETINFO <w> <w>"),
    (2, "CLIENT SETINFO LIB-NAME <w>"), (2, "CLIENT KILL <w> <w>"), (2, "PUBSUB <w> <w>"), (3, "<w> <w> <m>"),
    (1, "COMMAND <w> <w>"), (1, "TIME <w> <w>"),
];
/// Redis loses replies when these share a write or a transaction with other requests: a failed
/// login goes unanswered if any reply is waiting, and an HTTP request discards those that are.
const LONE: &[&str] = &[
    "AUTH <w> <w>",
    "AUTH limited wrong",
    "HELLO 3 AUTH <w> <w>",
    "HELLO 2 AUTH <w> <w> SETNAME <w>",
    "POST / HTTP/1.1",
];

/// The mix of commands. Each one includes `PubSub`.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    PubSub,
    Stateful,
    Users,
    Sloppy,
}

/// What a connection may have queued.
#[derive(Clone, Copy, PartialEq)]
enum Transaction {
    None,
    Open,
    Publishing,
}

pub struct Requests {
    rng: Rng,
    dialect: Dialect,
    templates: Vec<&'static str>,
    messages: u32,
    transactions: [Transaction; CONNECTIONS],
}

impl Requests {
    pub fn new(rng: Rng, dialect: Dialect) -> Self {
        let tables = match dialect {
            Dialect::PubSub => [PUBSUB].concat(),
            Dialect::Stateful => [PUBSUB, STATEFUL].concat(),
            Dialect::Users => [PUBSUB, USERS].concat(),
            Dialect::Sloppy => [PUBSUB, STATEFUL, SLOPPY].concat(),
        };
        let templates =
            tables.into_iter().flat_map(|(weight, template)| (0..weight).map(move |_| template)).collect();
        Self { rng, dialect, templates, messages: 0, transactions: [Transaction::None; CONNECTIONS] }
    }

    /// A request that must be written alone, and outside a transaction.
    pub fn lone_request(&mut self) -> Vec<u8> {
        let template = LONE[self.rng.usize(..LONE.len())];
        encode(template.split(' ').map(|word| self.word(word)))
    }

    /// The bytes of one write.
    pub fn pipeline(&mut self, connection: usize) -> Vec<u8> {
        let length = if self.rng.bool() { 1 } else { self.rng.usize(2..8) };
        let mut templates: Vec<_> =
            (0..length).map(|_| self.templates[self.rng.usize(..self.templates.len())]).collect();
        if self.dialect != Dialect::PubSub && self.chance(8) {
            templates = [&["MULTI"], &templates[..], &["EXEC"]].concat();
        }
        templates.retain(|template| self.admits(connection, template));
        let bytes = templates.into_iter().flat_map(|template| self.request(template));
        let mut bytes: Vec<_> = bytes.collect();
        if self.dialect == Dialect::Sloppy {
            // Out of step, Redis never finds the end of a length that has a NUL in it. fanwire refuses it.
            bytes.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = 1);
        }
        bytes
    }

    /// Keeps `HELLO` from following a publish in one transaction. A connection's own messages come
    /// after the reply to `EXEC`: from fanwire in the new protocol, from Redis in the old.
    fn admits(&mut self, connection: usize, template: &str) -> bool {
        let transaction = &mut self.transactions[connection];
        match (*transaction, template.split(' ').next().unwrap()) {
            (Transaction::Publishing, "HELLO") => return false,
            (Transaction::None, "MULTI") => *transaction = Transaction::Open,
            (Transaction::Open, "PUBLISH" | "SPUBLISH") => *transaction = Transaction::Publishing,
            (_, "EXEC" | "DISCARD" | "RESET") => *transaction = Transaction::None,
            _ => {}
        }
        true
    }

    fn request(&mut self, template: &str) -> Vec<u8> {
        let sloppy = self.dialect == Dialect::Sloppy;
        if sloppy && self.chance(3) {
            return self.pick(ODD_FRAMES);
        }
        let mut words: Vec<_> = template.split(' ').map(|word| self.word(word)).collect();
        if self.chance(20) {
            words[0].make_ascii_lowercase();
        }
        if sloppy && self.chance(8) {
            words.push(self.pick(ODD_WORDS));
        } else if sloppy && self.chance(8) {
            words.pop();
        }
        if self.chance(15) { self.inline(&words) } else { encode(&words) }
    }

    fn word(&mut self, word: &str) -> Vec<u8> {
        match word {
            "<c>" => self.pick(CHANNELS),
            "<p>" => self.pick(PATTERNS),
            "<w>" => self.pick(ODD_WORDS),
            "<m>" => self.message(),
            _ => word.into(),
        }
    }

    /// No two messages are alike, so a lost or reordered one cannot pass for another.
    fn message(&mut self) -> Vec<u8> {
        self.messages += 1;
        let mut message = format!("{PAYLOAD_MARK}{}", self.messages).into_bytes();
        match self.rng.u8(..100) {
            // Redis takes a sloppy write in one read, so no broken request is split.
            0 if self.dialect != Dialect::Sloppy => message.resize(self.rng.usize(100..20_000), b'.'),
            1..10 => message.extend(self.pick(ODD_WORDS)),
            _ => {}
        }
        message
    }

    fn inline(&mut self, words: &[Vec<u8>]) -> Vec<u8> {
        let quoted = words.iter().map(|word| {
            let plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"'\\".contains(byte);
            if !word.is_empty() && word.iter().all(plain) {
                let quote = ["", "", "'", "\""][self.rng.usize(..4)];
                format!("{quote}{}{quote}", word.escape_ascii())
            } else {
                format!("\"{}\"", word.escape_ascii())
            }
        });
        let line = quoted.collect::<Vec<_>>().join(" ");
        [line.as_bytes(), if self.rng.bool() { b"\r\n" } else { b"\n" }].concat()
    }

    /// A write with one byte changed, added or missing, or one that is cut short.
    pub fn damaged_pipeline(&mut self, connection: usize) -> Vec<u8> {
        let mut bytes = [self.pipeline(connection), encode(["PING"])].concat();
        self.transactions[connection] = Transaction::None;
        let at = self.rng.usize(..bytes.len());
        let byte = *self.rng.choice(b"\r\n \"'$-019").unwrap();
        match self.rng.u8(..4) {
            0 => bytes[at] = byte,
            1 => bytes.insert(at, byte),
            2 => drop(bytes.remove(at)),
            _ => bytes.truncate(at),
        }
        bytes
    }

    fn pick(&mut self, words: &[&[u8]]) -> Vec<u8> {
        words[self.rng.usize(..words.len())].to_vec()
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }
}
