//! Redis, Valkey or another fanwire as the upstream: alone, behind Sentinel, or a node of a cluster.

mod dial;
mod echoes;
mod frame;
mod identity;
mod profile;
mod publisher;
mod sentinel;
mod subscriber;

use self::dial::{Commands, Dialer, Stream};
use self::echoes::Echoes;
pub use self::identity::Identity;
use self::profile::Profile;
use self::sentinel::{Informant, Sentinels};
use super::link::{ConnectError, Connector, Inlet, Link, Requests};
use super::tls::TlsFiles;
use super::url::{Address, System, UpstreamUrl};

const RELAY_IS_DOWN: &str = "the server is a relay whose own link is down";

pub struct RedisConnector {
    dialer: Dialer,
    servers: Vec<Address>,
    sentinels: Option<Sentinels>,
    identity: Identity,
}

/// Two connections, because in RESP2 one that has subscribed cannot publish, and because answers to
/// publishers should not wait behind a backlog of messages.
pub struct RedisLink {
    address: Address,
    profile: Profile,
    commands: Commands,
    subscriptions: Stream,
    informant: Option<Informant>,
}

impl RedisConnector {
    pub fn new(url: UpstreamUrl, files: TlsFiles, identity: Identity) -> Self {
        let tls = url.tls.then_some(files);
        let sentinels = match url.system {
            System::Sentinel { master, login } => Some(Sentinels {
                dialer: Dialer { tls: tls.clone(), login },
                addresses: url.servers.clone(),
                master_name: master,
            }),
            _ => None,
        };
        Self { dialer: Dialer { tls, login: url.login }, servers: url.servers, sentinels, identity }
    }

    async fn open(&self, address: Address, informant: Option<Informant>) -> Result<RedisLink, ConnectError> {
        if self.identity.listens_at(&address).await {
            return Err(ConnectError::OwnUpstream);
        }
        let mut commands = self.dialer.commands(&address).await?;
        let profile = Profile::ask(&mut commands.connection).await?;
        if profile.run_id.as_ref() == Some(&self.identity.run_id) {
            return Err(ConnectError::OwnUpstream);
        }
        let unfit = if profile.mode == "sentinel" {
            "the server is a Sentinel: use redis+sentinel://host:port/master-name"
        } else if informant.is_some() && profile.is_replica {
            "the server is not a master"
        } else if profile.own_link_is_up == Some(false) {
            // This also keeps a ring of relays from ever coming up.
            RELAY_IS_DOWN
        } else {
            let subscriptions = self.dialer.stream(&address).await?;
            return Ok(RedisLink { address, profile, commands, subscriptions, informant });
        };
        Err(ConnectError::Failed(unfit.into()))
    }
}

impl Connector for RedisConnector {
    type Link = RedisLink;

    fn servers(&self) -> usize {
        self.servers.len()
    }

    fn address(&self, server: usize) -> String {
        self.servers[server].to_string()
    }

    async fn connect(&mut self, server: usize) -> Result<RedisLink, ConnectError> {
        let Some(sentinels) = &self.sentinels else {
            return self.open(self.servers[server].clone(), None).await;
        };
        let mut informant = Informant::new(sentinels.clone(), server);
        let master = informant.master().await?;
        self.open(master.clone(), Some(informant)).await.map_err(|error| match error {
            ConnectError::Failed(reason) => ConnectError::Failed(format!("master {master}: {reason}")),
            own => own,
        })
    }
}

impl Link for RedisLink {
    fn address(&self) -> String {
        self.address.to_string()
    }

    async fn serve(self, requests: Requests, inlet: &Inlet) -> String {
        let Self { address, profile, commands, subscriptions, informant } = self;
        let (echoes, pulse) = (Echoes::default(), &inlet.heartbeat.outbound);
        let failover = async { Some(informant?.failover(&address).await) };
        tokio::select! {
            biased;
            Some(reason) = failover => reason,
            reason = publisher::serve(commands, &profile, requests.publishes, &echoes, pulse) => reason,
            reason = subscriber::serve(subscriptions, &profile, requests.changes, &echoes, inlet) => reason,
        }
    }
}
