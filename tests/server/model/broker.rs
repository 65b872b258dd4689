//! A broker on one thread, written to be obviously right. All its clients speak RESP3.

use std::collections::BTreeSet;

#[derive(Clone, Default)]
struct Session {
    channels: BTreeSet<String>,
    patterns: BTreeSet<String>,
    shards: BTreeSet<String>,
    transaction: Option<Vec<String>>,
}

/// A frame, as words, and the client that it goes to.
pub type Output = (usize, String);

#[derive(Clone)]
pub struct Broker {
    sessions: Vec<Session>,
}

impl Broker {
    pub fn new(clients: usize) -> Self {
        Self { sessions: vec![Session::default(); clients] }
    }

    /// Runs one command, and returns its reply followed by the messages it sends.
    pub fn run(&mut self, client: usize, command: &str) -> Vec<Output> {
        let mut messages = Vec::new();
        let transaction = &mut self.sessions[client].transaction;
        let reply = match (command, transaction.as_mut()) {
            ("multi", None) => {
                *transaction = Some(Vec::new());
                "OK".to_owned()
            }
            ("exec", Some(_)) => {
                let queued = transaction.take().unwrap();
                let replies = queued.iter().map(|command| match command.starts_with("ssubscribe") {
                    true => "-ERR SSUBSCRIBE isn't allowed for a DENY BLOCKING client".to_owned(),
                    false => self.execute(client, command, &mut messages),
                });
                replies.collect::<Vec<_>>().join(" ")
            }
            (_, Some(queued)) => {
                queued.push(command.to_owned());
                "QUEUED".to_owned()
            }
            (_, None) => self.execute(client, command, &mut messages),
        };
        messages.insert(0, (client, reply));
        messages
    }

    fn execute(&mut self, client: usize, command: &str, messages: &mut Vec<Output>) -> String {
        let before = messages.len();
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["ping"] => return "PONG".to_owned(),
            ["pubsub", "numsub", channel] => {
                let count = self.sessions.iter().filter(|session| session.channels.contains(channel)).count();
                return format!("{channel} {count}");
            }
            ["pubsub", "numpat"] => {
                let patterns: BTreeSet<_> =
                    self.sessions.iter().flat_map(|session| &session.patterns).collect();
                return patterns.len().to_string();
            }
            ["publish" | "mpublish", channel, ref payloads @ ..] => {
                payloads.iter().for_each(|payload| self.publish(channel, payload, messages));
            }
            ["spublish", channel, payload] => {
                let receivers =
                    (0..self.sessions.len()).filter(|&to| self.sessions[to].shards.contains(channel));
                messages.extend(receivers.map(|to| (to, format!("smessage {channel} {payload}"))));
            }
            [verb, name] => return format!("{verb} {name} {}", self.sessions[client].change(verb, name)),
            _ => panic!("the model has no {command}"),
        }
        (messages.len() - before).to_string()
    }

    fn publish(&self, channel: &str, payload: &str, messages: &mut Vec<Output>) {
        for (to, session) in self.sessions.iter().enumerate() {
            if session.channels.contains(channel) {
                messages.push((to, format!("message {channel} {payload}")));
            }
            for pattern in &session.patterns {
                let (prefix, suffix) = pattern.split_once('*').expect("a pattern with one star");
                if channel.strip_prefix(prefix).is_some_and(|rest| rest.ends_with(suffix)) {
                    messages.push((to, format!("pmessage {pattern} {channel} {payload}")));
                }
            }
        }
    }
}

impl Session {
    /// Joins or leaves, and returns the count that the reply carries.
    fn change(&mut self, verb: &str, name: &str) -> usize {
        let (names, sharded) = match verb {
            "subscribe" | "unsubscribe" => (&mut self.channels, false),
            "psubscribe" | "punsubscribe" => (&mut self.patterns, false),
            "ssubscribe" | "sunsubscribe" => (&mut self.shards, true),
            _ => panic!("the model has no {verb}"),
        };
        if verb.ends_with("unsubscribe") {
            names.remove(name);
        } else {
            names.insert(name.to_owned());
        }
        if sharded { self.shards.len() } else { self.channels.len() + self.patterns.len() }
    }
}
