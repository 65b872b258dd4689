//! Relay mode: this node does the fan-out, and an upstream broker carries messages between nodes.
//!
//! The core talks to a [`Node`]. A [`Supervisor`] opens one link after another, and runs each in a single
//! task, together with its heartbeat and the keeper of its subscriptions. Redis and NATS differ only below
//! the traits in [`link`].

mod heartbeat;
mod interest;
mod keeper;
mod link;
mod nats;
mod node;
mod redis;
mod session;
mod supervisor;
mod tls;
mod url;

use std::sync::Arc;

use self::link::Connector;
use self::nats::{Access, NatsConnector, Subjects};
use self::node::Node;
use self::redis::{Identity, RedisConnector};
use self::supervisor::Supervisor;
use self::tls::TlsFiles;
use self::url::{System, UpstreamUrl};
use crate::broker::Hub;
use crate::settings::Settings;

enum Plan {
    Alone,
    Redis(RedisConnector),
    Nats(NatsConnector),
}

/// Checks the URL and the files that go with it, and connects to nothing.
pub fn check(settings: &Settings) -> Result<(), String> {
    plan(settings, "").map(drop)
}

/// Makes `hub` a relay if its settings name an upstream. The link is made in the background, on the current
/// runtime, so an upstream that is down does not stop the start.
pub fn start(hub: &Arc<Hub>) -> Result<(), String> {
    match plan(&hub.settings(), hub.run_id())? {
        Plan::Alone => {}
        Plan::Redis(connector) => spawn(hub, "redis", connector),
        Plan::Nats(connector) => spawn(hub, "nats", connector),
    }
    Ok(())
}

fn plan(settings: &Settings, run_id: &str) -> Result<Plan, String> {
    let Some(url) = &settings.upstream else { return Ok(Plan::Alone) };
    let url = UpstreamUrl::parse(url).map_err(|reason| format!("upstream: {reason}"))?;
    let link = settings.link.clone();
    let files = TlsFiles { authority: link.ca_cert_file, certificate: link.cert_file, key: link.key_file };
    if url.system == System::Nats {
        let require_tls = url.tls || files.any();
        let access = Access { login: url.login, credentials_file: link.credentials_file, files, require_tls };
        access.options()?;
        return Ok(Plan::Nats(NatsConnector::new(url.servers, access, Subjects::new(&link.subject_prefix)?)));
    }
    if link.credentials_file.is_some() {
        return Err("upstream-credentials-file is for NATS: put Redis's credentials in the URL".into());
    }
    if files.any() {
        if !url.tls {
            return Err("upstream: certificates are set, so the URL must start with rediss".into());
        }
        files.load()?;
    }
    Ok(Plan::Redis(RedisConnector::new(url, files, Identity::new(run_id, settings))))
}

fn spawn(hub: &Arc<Hub>, kind: &'static str, connector: impl Connector) {
    let node = Arc::new(Node::new(hub, kind, connector.address(0)));
    hub.set_upstream(Arc::new(node.clone()));
    let timeout = hub.settings().link.timeout;
    hub.spawn(move |hub| async move {
        hub.fail(Supervisor::new(hub.clone(), node, connector, timeout).run().await)
    });
}
