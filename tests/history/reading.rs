//! Ids and entries as a client sees them.

use std::fmt;

use crate::support::{Client, Server, Value, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub epoch: u64,
    pub number: u64,
}

impl Id {
    #[track_caller]
    pub fn of(value: &Value) -> Self {
        let (epoch, number) = value.text().split_once('-').expect("an id has a dash");
        Self { epoch: epoch.parse().unwrap(), number: number.parse().unwrap() }
    }

    pub fn plus(self, count: u64) -> Self {
        Self { number: self.number + count, ..self }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.epoch, self.number)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub id: Id,
    pub channel: String,
    pub payload: String,
}

/// The entries of an `XREAD` reply in RESP2, in the order of their ids. `None` if it is `LOST`.
#[track_caller]
pub fn entries(reply: &Value) -> Option<Vec<Entry>> {
    if let Value::Error(_) = reply {
        assert!(reply.error().starts_with("LOST "), "{reply:?}");
        return None;
    }
    let streams = if matches!(reply, Value::Null) { &[] } else { reply.items() };
    let mut entries = Vec::new();
    for stream in streams {
        entries.extend(stream.items()[1].items().iter().map(|entry| Entry {
            id: Id::of(&entry.items()[0]),
            channel: stream.items()[0].text().to_owned(),
            payload: entry.items()[1].items()[1].text().to_owned(),
        }));
    }
    entries.sort();
    Some(entries)
}

/// An `XREAD` of several channels with one cursor.
pub fn xread(options: &str, channels: &[&str], cursor: impl fmt::Display) -> String {
    format!("XREAD {options} STREAMS {}{}", channels.join(" "), format!(" {cursor}").repeat(channels.len()))
        .replace("  ", " ")
}

/// The payloads after `cursor`, joined by spaces, or `LOST`.
#[track_caller]
pub fn after(client: &mut Client, channel: &str, cursor: impl fmt::Display) -> String {
    payloads(&client.call(&xread("", &[channel], cursor)))
}

#[track_caller]
pub fn payloads(reply: &Value) -> String {
    let joined =
        |entries: Vec<Entry>| entries.into_iter().map(|entry| entry.payload).collect::<Vec<_>>().join(" ");
    entries(reply).map_or("LOST".to_owned(), joined)
}

#[track_caller]
pub fn field<'a>(info: &'a Value, name: &str) -> &'a Value {
    let pair = info.items().chunks(2).find(|pair| pair[0].text() == name);
    &pair.unwrap_or_else(|| panic!("no {name} in {info:?}"))[1]
}

#[track_caller]
pub fn position_in(info: &Value) -> Id {
    Id::of(field(info, "last-generated-id"))
}

/// A cursor for "from now on". `channel` must be kept.
#[track_caller]
pub fn position(client: &mut Client, channel: &str) -> Id {
    position_in(&client.call_args(["XINFO", "STREAM", channel]))
}

#[track_caller]
pub fn wait_for_blocked(server: &Server, count: u64) {
    let mut client = server.client();
    eventually(&format!("{count} clients are blocked"), || client.info("blocked_clients") == count);
}

#[track_caller]
pub fn assert_error(reply: &Value, start: &str) {
    assert!(reply.error().starts_with(start), "expected {start}, got {reply:?}");
}
