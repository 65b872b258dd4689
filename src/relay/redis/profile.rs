//! What a server is and what it will take, asked once for each link. An ACL may forbid any of the questions.

use std::collections::HashMap;

use redis::aio::MultiplexedConnection;
use redis::{Value, from_redis_value_ref};

use super::dial::{error_text, send};
use crate::broker::upstream::{Forwarded, Refusal};
use crate::relay::link::{check_size, printable, refused};
use crate::relay::session::{weight, weight_of_copies};
use crate::routing::Kind;

const MIB: usize = 1024 * 1024;

pub struct Profile {
    pub run_id: Option<String>,
    pub mode: String,
    pub is_replica: bool,
    /// Set if the server is itself a relay.
    pub own_link_is_up: Option<bool>,
    /// A longer string makes the server close the connection that sent it.
    string_bytes_max: usize,
    /// More than this at one instant makes it close the publishing connection, or its subscribers, which
    /// include every node.
    burst_bytes_max: usize,
    transaction_refusal: Option<Refusal>,
}

impl Profile {
    pub async fn ask(connection: &mut MultiplexedConnection) -> Result<Self, String> {
        let mut questions = redis::pipe();
        // No ACL can forbid HELLO, but Redis before 6 lacks it.
        questions.cmd("HELLO").arg(2).cmd("INFO").cmd("MULTI").cmd("EXEC");
        for setting in ["proto-max-bulk-len", "client-query-buffer-limit", "client-output-buffer-limit"] {
            questions.cmd("CONFIG").arg("GET").arg(setting);
        }
        let replies = send(connection, &questions).await?;
        // These answers would stand for the life of the link.
        if let Some(busy) = replies.iter().filter_map(error_text).find(|error| error.contains("BUSY")) {
            return Err(printable(&busy));
        }
        let [hello, info, multi, exec, bulk, query, output] = &replies[..] else {
            return Err("the server did not answer each command once".into());
        };

        let hello: HashMap<String, Value> = from_redis_value_ref(hello).unwrap_or_default();
        let fact = |in_hello: &str, in_info: &str| {
            let known = hello.get(in_hello).and_then(|value| from_redis_value_ref(value).ok());
            known.or_else(|| info_field(info, in_info)).unwrap_or_default()
        };
        let size = |reply| setting(reply).and_then(|text| text.parse().ok());
        let backlog_max = match setting(output).and_then(|limits| subscriber_hard_limit(&limits)) {
            Some(0) => usize::MAX,
            limit => limit.unwrap_or(32 * MIB),
        };
        Ok(Self {
            run_id: info_field(info, "run_id"),
            mode: fact("mode", "redis_mode"),
            is_replica: fact("role", "role") != "master",
            own_link_is_up: own_link_is_up(info),
            string_bytes_max: size(bulk).unwrap_or(512 * MIB),
            // Redis counts the size of an allocation, which can be a quarter more than the bytes in it.
            burst_bytes_max: backlog_max.min(size(query).unwrap_or(1024 * MIB)) / 4 * 3,
            transaction_refusal: error_text(multi).or_else(|| error_text(exec)).map(|error| refused(&error)),
        })
    }

    pub fn check_name(&self, kind: Kind, name: &[u8]) -> Result<(), Refusal> {
        if kind == Kind::Shard && self.mode == "cluster" {
            let reason = "ERR shard channels are not available through a Redis Cluster upstream";
            return Err(Refusal(format!("{reason}: use SUBSCRIBE and PUBLISH")));
        }
        check_size("name", name.len(), self.string_bytes_max.min(self.burst_bytes_max))
    }

    pub fn check_message(&self, message: &Forwarded) -> Result<(), Refusal> {
        self.check_name(message.kind, &message.channel)?;
        check_size("message", message.payload.len(), self.string_bytes_max)?;
        check_size("message", weight(message), self.burst_bytes_max)?;
        check_size("message, with a copy for each pattern,", weight_of_copies(message), self.burst_bytes_max)
    }

    pub fn check_transaction(&self, messages: &[Forwarded]) -> Result<(), Refusal> {
        messages.iter().try_for_each(|message| self.check_message(message))?;
        check_size("batch", messages.iter().map(weight_of_copies).sum(), self.burst_bytes_max)?;
        self.transaction_refusal.clone().map_or(Ok(()), Err)
    }
}

/// From the INFO of a server that is a relay.
pub fn own_link_is_up(info: &Value) -> Option<bool> {
    info_field(info, "upstream_link_status").map(|status| status == "up")
}

fn info_field(info: &Value, name: &str) -> Option<String> {
    let info: String = from_redis_value_ref(info).ok()?;
    info.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.to_owned()))
}

fn setting(reply: &Value) -> Option<String> {
    from_redis_value_ref::<Vec<String>>(reply).ok()?.into_iter().nth(1)
}

fn subscriber_hard_limit(limits: &str) -> Option<usize> {
    limits.split(' ').skip_while(|word| *word != "pubsub").nth(1)?.parse().ok()
}
