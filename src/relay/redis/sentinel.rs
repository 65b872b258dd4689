//! Finds the master through Sentinel, and notices when it is replaced.
//!
//! The `redis` crate's Sentinel client does the first but not the second, and dials in its own way.

use redis::from_redis_value_ref;

use super::dial::{Commands, Dialer, error_text, send};
use crate::relay::heartbeat;
use crate::relay::link::printable;
use crate::relay::url::Address;

/// How long a watch waits for one Sentinel before it turns to the next.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

#[derive(Clone)]
pub struct Sentinels {
    pub dialer: Dialer,
    pub addresses: Vec<Address>,
    pub master_name: String,
}

/// A connection to one of the Sentinels, opened when it is needed.
pub struct Informant {
    sentinels: Sentinels,
    index: usize,
    commands: Option<Commands>,
}

impl Informant {
    pub fn new(sentinels: Sentinels, index: usize) -> Self {
        Self { sentinels, index, commands: None }
    }

    pub async fn master(&mut self) -> Result<Address, String> {
        let Sentinels { dialer, addresses, master_name } = &self.sentinels;
        let commands = match &mut self.commands {
            Some(commands) => commands,
            none => none.insert(dialer.commands(&addresses[self.index]).await?),
        };
        let mut question = redis::pipe();
        question.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(master_name);
        let reply = send(&mut commands.connection, &question).await?.pop().unwrap_or_default();
        if let Some(error) = error_text(&reply) {
            return Err(format!("not a usable Sentinel: {error}"));
        }
        let (host, port): (String, u16) = from_redis_value_ref(&reply)
            .map_err(|_| format!("the Sentinel knows no master named {master_name:?}"))?;
        Ok(Address { host: printable(&host), port })
    }

    /// Resolves once a Sentinel names another master. The old one may stay up, and cut off from the new one's
    /// messages, for many seconds before Sentinel reconfigures it and closes its clients.
    pub async fn failover(mut self, master: &Address) -> String {
        let mut ticks = heartbeat::ticks();
        loop {
            ticks.tick().await;
            match tokio::time::timeout(PATIENCE, self.master()).await {
                Ok(Ok(named)) if named == *master => {}
                Ok(Ok(named)) => return format!("Sentinel made {named} the master"),
                // The link does not depend on any Sentinel being up.
                _ => {
                    self.commands = None;
                    self.index = (self.index + 1) % self.sentinels.addresses.len();
                }
            }
        }
    }
}
