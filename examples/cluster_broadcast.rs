//! Any node tells all the others to drop an entry from their caches.
//!
//! `cargo run --example cluster_broadcast [UPSTREAM_URL]`

mod cluster;

use std::collections::BTreeSet;

use fanwire::{Broker, Error, Subscription};

const PREFIX: &str = "cache.drop.";

struct Node {
    name: &'static str,
    broker: Broker,
    orders: Subscription,
    cache: BTreeSet<String>,
}

impl Node {
    async fn start(name: &'static str, backbone: &cluster::Backbone) -> Result<Self, Error> {
        let broker = backbone.join().await?;
        // Subscribing before the cache is filled means that no order for an entry can be missed.
        let orders = broker.psubscribe(format!("{PREFIX}*")).await?;
        let cache = ["user-1", "user-2", "user-3"].map(String::from).into();
        Ok(Self { name, broker, orders, cache })
    }

    /// The sender gets its own order too, at the same place in the stream as everyone else.
    async fn drop_everywhere(&self, key: &str) -> Result<(), Error> {
        self.broker.publish(format!("{PREFIX}{key}"), self.name).await.map(drop)
    }

    async fn obey_next_order(&mut self) -> Result<(), Error> {
        match self.orders.recv().await.ok_or(Error::Stopped)? {
            Ok(order) => {
                let key = String::from_utf8_lossy(&order.channel()[PREFIX.len()..]);
                self.cache.remove(&*key);
                println!("{} dropped {key} for {}", self.name, order.payload().escape_ascii());
            }
            // Any entry could be stale now.
            Err(Error::Lost { .. }) => self.cache.clear(),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let backbone = cluster::Backbone::from_command_line()?;
    let mut nodes = Vec::new();
    for name in ["alpha", "beta", "gamma"] {
        nodes.push(Node::start(name, &backbone).await?);
    }

    for (sender, key) in [(0, "user-1"), (2, "user-3")] {
        nodes[sender].drop_everywhere(key).await?;
        for node in &mut nodes {
            node.obey_next_order().await?;
        }
    }
    for node in &nodes {
        println!("{} holds {:?}", node.name, node.cache);
    }
    Ok(())
}
