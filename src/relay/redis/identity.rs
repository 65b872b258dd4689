//! How a node recognises itself as its own upstream.

use std::net::SocketAddr;

use crate::relay::url::Address;
use crate::settings::Settings;

pub struct Identity {
    /// Works through any proxy or address, but only if the node lets itself in and allows INFO.
    pub run_id: String,
    listeners: Vec<SocketAddr>,
}

impl Identity {
    pub fn new(run_id: &str, settings: &Settings) -> Self {
        // An optional address may belong to another machine that shares the file.
        let certain = settings.bind.iter().filter(|bind| !bind.optional || bind.ip.is_loopback());
        let listeners =
            certain.flat_map(|bind| [settings.port, settings.tls.port].map(|port| (bind.ip, port).into()));
        Self { run_id: run_id.into(), listeners: listeners.collect() }
    }

    pub async fn listens_at(&self, address: &Address) -> bool {
        if self.listeners.iter().all(|listener| listener.port() != address.port) {
            return false;
        }
        let Ok(mut targets) = tokio::net::lookup_host((address.host.as_str(), address.port)).await else {
            return false;
        };
        targets.any(|target| {
            self.listeners.iter().filter(|listener| listener.port() == target.port()).any(|listener| {
                let takes_all = listener.ip().is_unspecified() && listener.is_ipv4() == target.is_ipv4();
                listener.ip() == target.ip() || (takes_all && target.ip().is_loopback())
            })
        })
    }
}
