//! Starts fanwire or a peer on a free loopback port.

mod nchan;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub use self::nchan::module as nchan_module;
use crate::client::{Endpoint, Tls};
use crate::host::{Child, Cores, Process};
use crate::kind::Kind;
use crate::workload::Via;

/// The hidden subcommand under which this binary is a fanwire server.
pub const SERVE: &str = "serve-fanwire";
const HOST: &str = "127.0.0.1";
const CERTIFICATE_FILE: &str = "cert.pem";
const KEY_FILE: &str = "key.pem";
const BUN_FILE: &str = "bun.mjs";
/// Redis's default of 10,000 is too few for `crowd`. It lowers this to what the file limit allows.
const REDIS_CLIENTS_MAX: &str = "100000";

/// How to start a server.
#[derive(Clone)]
pub struct Launch {
    pub kind: Kind,
    /// None for the fanwire that is built into this binary.
    pub program: Option<PathBuf>,
    pub threads: usize,
    pub cores: Cores,
    /// Only for RESP servers.
    pub tls: bool,
    /// A Redis for fanwire to relay.
    pub upstream: Option<SocketAddr>,
    /// Whether Bun delivers with its own topics, in place of a loop over the sockets.
    pub topics: bool,
    /// Whether fanwire's subscribers use its web port.
    web: bool,
    /// Further flags for fanwire.
    settings: Vec<String>,
}

pub struct Server {
    child: Child,
    pub endpoint: Endpoint,
}

/// The ports of a command line, as text so that a report can show a word in their place.
pub struct Ports {
    main: String,
    metrics: String,
    web: String,
}

impl Ports {
    pub fn all(port: &str) -> Self {
        Self { main: port.to_owned(), metrics: port.to_owned(), web: port.to_owned() }
    }
}

/// The flags with which fanwire serves `via`, and then `settings`.
pub fn fanwire_settings(via: Via, settings: &[&str]) -> Vec<String> {
    let length = crate::engine::STREAM_LENGTH;
    let needed: &[&str] = match via {
        Via::Subscribe => &[],
        Via::Xread => &["--history", "room.*", length, "0"],
        Via::Websocket | Via::Events => &["--http-public-channels", "room.*"],
    };
    needed.iter().chain(settings).map(|&word| word.to_owned()).collect()
}

impl Launch {
    pub fn new(kind: Kind, program: Option<PathBuf>, threads: usize, cores: Cores) -> Self {
        Self {
            kind,
            program,
            threads,
            cores,
            tls: false,
            upstream: None,
            topics: false,
            web: false,
            settings: Vec::new(),
        }
    }

    /// Sets a fanwire up for subscribers of this kind, with further `settings`. Peers need nothing.
    pub fn serving(&self, via: Via, settings: &[&str]) -> Self {
        match self.kind {
            Kind::Fanwire => {
                Self { web: via.is_web(), settings: fanwire_settings(via, settings), ..self.clone() }
            }
            _ => self.clone(),
        }
    }

    /// The server's command line.
    pub fn arguments(&self, ports: &Ports) -> Vec<String> {
        let (threads, port) = (self.threads.to_string(), ports.main.as_str());
        let upstream = self.upstream.map(|address| format!("redis://{address}"));
        let mut arguments = match self.kind {
            Kind::Fanwire => vec!["--bind", HOST, "--workers", &threads, "--metrics-port", &ports.metrics],
            Kind::Redis | Kind::Valkey => {
                vec![
                    "--bind",
                    HOST,
                    "--save",
                    "",
                    "--maxclients",
                    REDIS_CLIENTS_MAX,
                    "--io-threads",
                    &threads,
                ]
            }
            Kind::Nats => vec!["--addr", HOST],
            Kind::Bun => vec![BUN_FILE, HOST],
            Kind::Nchan => return nchan::ARGUMENTS.map(str::to_owned).into(),
        };
        if self.tls {
            arguments.extend(["--port", "0", "--tls-port", port, "--tls-auth-clients", "no"]);
            arguments.extend(["--tls-cert-file", CERTIFICATE_FILE, "--tls-key-file", KEY_FILE]);
        } else {
            arguments.extend(["--port", port]);
        }
        if let Some(upstream) = &upstream {
            arguments.extend(["--upstream", upstream]);
        }
        arguments.extend(self.topics.then_some("--topics"));
        if self.web {
            arguments.extend(["--http-port", &ports.web]);
        }
        arguments.into_iter().map(str::to_owned).chain(self.settings.iter().cloned()).collect()
    }

    fn command(&self, ports: &Ports) -> Result<Command> {
        let mut command = match &self.program {
            Some(program) => {
                Command::new(which::which(program).map_or(Ok(program.clone()), std::path::absolute)?)
            }
            None => own_command(SERVE)?,
        };
        command.args(self.arguments(ports)).stdin(Stdio::null());
        if self.kind == Kind::Nats {
            command.env("GOMAXPROCS", self.threads.to_string());
        }
        Ok(command)
    }

    /// Whether this fanwire has the further settings, which an older release may not.
    pub fn knows_its_settings(&self) -> bool {
        let check = |mut command: Command| Ok(command.arg("--check-config").output()?.status.success());
        let ports = Ports { main: "1".to_owned(), metrics: "2".to_owned(), web: "3".to_owned() };
        self.settings.is_empty() || self.command(&ports).and_then(check).unwrap_or(false)
    }

    /// Writes the files that the server reads, and returns the way to it.
    fn prepare(&self, directory: &Path, address: SocketAddr) -> Result<Endpoint> {
        let mut endpoint = Endpoint::new(address, self.kind);
        if self.tls {
            let identity = rcgen::generate_simple_self_signed([HOST.to_owned()])?;
            fs::write(directory.join(CERTIFICATE_FILE), identity.cert.pem())?;
            fs::write(directory.join(KEY_FILE), identity.signing_key.serialize_pem())?;
            endpoint.tls = Some(Tls::new(&directory.join(CERTIFICATE_FILE), HOST)?);
        }
        match (self.kind, &self.program) {
            (Kind::Bun, _) => fs::write(directory.join(BUN_FILE), include_str!("bun.mjs"))?,
            (Kind::Nchan, Some(nginx)) => nchan::configure(nginx, directory, address)?,
            _ => {}
        }
        Ok(endpoint)
    }

    /// Returns once the server takes subscriptions.
    pub fn start(&self) -> Result<Server> {
        let [main, metrics, web] = free_ports()?;
        let ports = Ports { main: main.to_string(), metrics: metrics.to_string(), web: web.to_string() };
        let directory = Child::directory()?;
        let mut endpoint = self.prepare(directory.path(), (Ipv4Addr::LOCALHOST, main).into())?;
        let child = Child::spawn(self.command(&ports)?, &self.cores, directory)?;
        retry_while_starting(&child, || {
            if self.kind.is_web_peer() {
                return endpoint.version().map(drop);
            }
            // A subscription, unlike a ping, also shows that a relay has reached its upstream.
            let mut session = endpoint.connect()?;
            session.request_all([endpoint.dialect().subscribe("ready", "1", false)])?;
            session.settle()
        })
        .with_context(|| format!("{} did not start", self.kind.name()))?;
        if self.web {
            endpoint.publish_address = Some(endpoint.address);
            endpoint.address.set_port(web);
            retry_while_starting(&child, || endpoint.open()).context("the web port did not open")?;
        }
        Ok(Server { child, endpoint })
    }
}

impl Server {
    pub fn process(&self) -> Process {
        self.child.process()
    }

    /// Passes `result` on, unless the server has died, which explains more than any error that it caused.
    pub fn explain<T>(&self, result: Result<T>) -> Result<T> {
        self.child.ensure_running().and(result)
    }
}

/// Runs this binary again with a hidden subcommand.
pub fn own_command(subcommand: &str) -> Result<Command> {
    // On Linux this path stays valid even when a rebuild replaces the binary in the middle of a suite.
    let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    std::os::unix::process::CommandExt::arg0(&mut command, env!("CARGO_PKG_NAME")).arg(subcommand);
    Ok(command)
}

fn free_ports() -> Result<[u16; 3]> {
    let bind = || TcpListener::bind((HOST, 0));
    let listeners = [bind()?, bind()?, bind()?];
    let port = |index: usize| listeners[index].local_addr().map(|address| address.port());
    Ok([port(0)?, port(1)?, port(2)?])
}

fn retry_while_starting<T>(child: &Child, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + Endpoint::PATIENCE;
    loop {
        child.ensure_running()?;
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            result => return result,
        }
    }
}
