//! Where a server is, and how to get in.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Connection, Dialect, Session, Tls, command};
use crate::kind::Kind;

pub fn resolve(address: &str) -> Result<SocketAddr> {
    let context = || format!("cannot resolve {address:?} as HOST:PORT");
    address.to_socket_addrs().with_context(context)?.next().with_context(context)
}

#[derive(Clone)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// Where publishers connect instead, when `address` is a relay or a web port.
    pub publish_address: Option<SocketAddr>,
    pub kind: Kind,
    pub user: Option<String>,
    pub password: Option<String>,
    pub tls: Option<Tls>,
    /// How long the server may make no progress.
    pub patience: Duration,
    /// Makes the kernel hold little for a connection, so that a backlog stays in the server.
    pub narrow: bool,
}

impl Endpoint {
    pub const PATIENCE: Duration = Duration::from_secs(10);

    pub fn new(address: SocketAddr, kind: Kind) -> Self {
        Self {
            address,
            publish_address: None,
            kind,
            user: None,
            password: None,
            tls: None,
            patience: Self::PATIENCE,
            narrow: false,
        }
    }

    pub fn for_publishers(&self) -> Self {
        Self { address: self.publish_address.unwrap_or(self.address), ..self.clone() }
    }

    pub fn dialect(&self) -> Dialect {
        if self.kind == Kind::Nats { Dialect::Nats } else { Dialect::Resp2 }
    }

    /// Connects, and sends nothing.
    pub fn open(&self) -> Result<Connection> {
        Connection::open(self).with_context(|| format!("cannot connect to {}", self.address))
    }

    pub fn connect(&self) -> Result<Session> {
        self.connect_as(self.dialect())
    }

    /// Connects and sends the greeting, whose replies wait for [`Session::settle`].
    pub fn connect_as(&self, dialect: Dialect) -> Result<Session> {
        let mut session = Session::new(self.open()?, dialect);
        if dialect == Dialect::Nats {
            // Protocol 0 asks the server to send no INFO but the first.
            let mut options = serde_json::json!({ "verbose": false, "protocol": 0 });
            match (&self.user, &self.password) {
                (Some(user), Some(password)) => {
                    options["user"] = user.as_str().into();
                    options["pass"] = password.as_str().into();
                }
                (None, Some(token)) => options["auth_token"] = token.as_str().into(),
                (_, None) => {}
            }
            session.request_all([format!("CONNECT {options}\r\n").into_bytes()])?;
            return Ok(session);
        }
        let auth = self.password.as_ref().map(|password| match &self.user {
            Some(user) => command(&[b"AUTH", user.as_bytes(), password.as_bytes()]),
            None => command(&[b"AUTH", password.as_bytes()]),
        });
        let hello = (dialect == Dialect::Resp3).then(|| command(&[b"HELLO", b"3"]));
        session.request_all(auth.into_iter().chain(hello))?;
        Ok(session)
    }

    /// The version that the server gives for itself.
    pub fn version(&self) -> Result<String> {
        if self.kind.is_web_peer() { super::web::version(self) } else { self.connect()?.version() }
    }
}
