//! Blocking requests, for setting a connection up before it is measured.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{Connection, Dialect, Tls, command};

/// Requests written before their replies are read: few enough for the socket buffers.
const PIPELINE_REQUESTS: usize = 1_000;
/// No reply in a set-up is long, so a longer one comes from something that is not a broker.
const REPLY_BYTES_MAX: usize = 1 << 20;

pub fn resolve(address: &str) -> Result<SocketAddr> {
    let context = || format!("cannot resolve {address:?} as HOST:PORT");
    address.to_socket_addrs().with_context(context)?.next().with_context(context)
}

/// A server, and how to get in.
#[derive(Clone)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// Where publishers connect instead, when `address` is a relay.
    pub publish_address: Option<SocketAddr>,
    pub nats: bool,
    pub user: Option<String>,
    pub password: Option<String>,
    pub tls: Option<Tls>,
    /// How long the server may make no progress.
    pub patience: Duration,
}

impl Endpoint {
    pub const PATIENCE: Duration = Duration::from_secs(10);

    pub fn new(address: SocketAddr, nats: bool) -> Self {
        Self {
            address,
            publish_address: None,
            nats,
            user: None,
            password: None,
            tls: None,
            patience: Self::PATIENCE,
        }
    }

    pub fn dialect(&self) -> Dialect {
        if self.nats { Dialect::Nats } else { Dialect::Resp2 }
    }

    pub fn connect(&self) -> Result<Session> {
        self.connect_as(self.dialect())
    }

    /// Connects and sends the greeting, whose replies wait for [`Session::settle`].
    pub fn connect_as(&self, dialect: Dialect) -> Result<Session> {
        let connection = Connection::open(self.address, self.tls.as_ref(), self.patience)
            .with_context(|| format!("cannot connect to {}", self.address))?;
        let mut session = Session { connection, dialect, inbox: Vec::new(), position: 0, unanswered: 0 };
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
}

pub struct Session {
    connection: Connection,
    dialect: Dialect,
    inbox: Vec<u8>,
    position: usize,
    unanswered: usize,
}

impl Session {
    /// Sends requests that have one reply each in RESP and none in NATS, where a ping follows them.
    /// The last replies wait for [`Self::settle`], so that many connections can be set up at once.
    pub fn request_all(&mut self, requests: impl IntoIterator<Item = Vec<u8>>) -> Result<()> {
        let mut requests = requests.into_iter().peekable();
        while requests.peek().is_some() {
            let batch: Vec<Vec<u8>> = requests.by_ref().take(PIPELINE_REQUESTS).collect();
            let mut bytes = batch.concat();
            if self.dialect == Dialect::Nats {
                bytes.extend_from_slice(Dialect::NATS_PING);
            }
            self.send(&bytes)?;
            if requests.peek().is_some() {
                // These are the replies to the batch before, so the server always has one to work on.
                self.settle()?;
            }
            self.unanswered += if self.dialect == Dialect::Nats { 1 } else { batch.len() };
        }
        Ok(())
    }

    /// Reads the outstanding replies, and fails on any that is an error.
    pub fn settle(&mut self) -> Result<()> {
        while self.unanswered > 0 {
            match self.dialect {
                Dialect::Nats => while self.nats_line()? != "PONG" {},
                _ => drop(self.resp_reply()?),
            }
            self.unanswered -= 1;
        }
        Ok(())
    }

    /// Runs a RESP command, and returns the last string or number in its reply.
    pub fn call(&mut self, arguments: &[&str]) -> Result<String> {
        self.settle()?;
        self.send(&command(&arguments.iter().map(|argument| argument.as_bytes()).collect::<Vec<_>>()))?;
        self.resp_reply()
    }

    /// The version that the server gives for itself. Must be the first use of a session.
    pub fn version(&mut self) -> Result<String> {
        if self.dialect == Dialect::Nats {
            let line = self.nats_line()?;
            let info: serde_json::Value = serde_json::from_str(line.trim_start_matches("INFO "))?;
            return Ok(info["version"].as_str().context("no version in INFO")?.to_owned());
        }
        let info = self.call(&["INFO", "server"])?;
        ["fanwire_version:", "valkey_version:", "redis_version:"]
            .iter()
            .find_map(|field| info.lines().find_map(|line| line.strip_prefix(field)))
            .map(str::to_owned)
            .context("no version in INFO")
    }

    /// Settles, and gives the connection up at a frame boundary.
    pub fn into_connection(mut self) -> Result<Connection> {
        self.settle()?;
        let surplus = &self.inbox[self.position..];
        ensure!(
            surplus.is_empty() || surplus == Dialect::NATS_PING,
            "the server sent data before anything was published; is another client using these channels?"
        );
        Ok(self.connection)
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.connection.send(bytes)?;
        ensure!(!self.connection.has_unsent(), "the server stopped reading");
        Ok(())
    }

    fn nats_line(&mut self) -> Result<String> {
        let line = self.line()?;
        ensure!(!line.starts_with("-ERR"), "the server answered {line:?}");
        if line == "PING" {
            self.send(Dialect::NATS_PONG)?;
        }
        Ok(line)
    }

    fn resp_reply(&mut self) -> Result<String> {
        let (mut values_left, mut last) = (1usize, String::new());
        while values_left > 0 {
            values_left -= 1;
            let line = self.line()?;
            let (kind, rest) = line.split_at_checked(1).unwrap_or_default();
            match (kind, rest.parse::<u32>().map(|length| length as usize)) {
                ("*" | ">" | "~", Ok(length)) => values_left += length,
                ("%", Ok(length)) => values_left += 2 * length,
                ("$" | "=", Ok(length)) => last = self.take(length)?,
                ("+" | ":" | "_" | "$" | "*" | "," | "#", _) => last = rest.to_owned(),
                _ if line.starts_with("INFO {") => bail!("this is a NATS server; pass --nats"),
                _ => bail!("the server answered {line:?}"),
            }
        }
        Ok(last)
    }

    fn line(&mut self) -> Result<String> {
        loop {
            match memchr::memchr(b'\n', &self.inbox[self.position..]) {
                Some(0) => bail!("the server sent a line with no carriage return"),
                Some(end) => return self.take(end - 1),
                None => self.fill()?,
            }
        }
    }

    /// Takes `length` bytes and the line ending after them.
    fn take(&mut self, length: usize) -> Result<String> {
        while self.inbox.len() - self.position < length + 2 {
            self.fill()?;
        }
        let text = String::from_utf8_lossy(&self.inbox[self.position..][..length]).into_owned();
        self.position += length + 2;
        Ok(text)
    }

    fn fill(&mut self) -> Result<()> {
        self.inbox.drain(..self.position);
        self.position = 0;
        ensure!(
            self.inbox.len() < REPLY_BYTES_MAX,
            "the server sent a reply of over {REPLY_BYTES_MAX} bytes"
        );
        let count = self.connection.receive_once(&mut [0; 16 << 10], |bytes| self.inbox.extend(bytes))?;
        ensure!(count > 0, "the server did not answer in time");
        Ok(())
    }
}
