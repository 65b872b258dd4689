//! Starts fanwire, Redis, Valkey or NATS on a free loopback port.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::client::{Endpoint, Tls};
use crate::host::{Child, Cores, Process};

/// The hidden subcommand under which this binary is a fanwire server.
pub const SERVE: &str = "serve-fanwire";
const HOST: &str = "127.0.0.1";
const CERTIFICATE_FILE: &str = "cert.pem";
const KEY_FILE: &str = "key.pem";
/// Redis's default of 10,000 is too few for `crowd`. It lowers this to what the file limit allows.
const REDIS_CLIENTS_MAX: &str = "100000";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Fanwire,
    Redis,
    Valkey,
    Nats,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fanwire => "fanwire",
            Self::Redis => "redis",
            Self::Valkey => "valkey",
            Self::Nats => "nats",
        }
    }
}

/// How to start a server.
#[derive(Clone)]
pub struct Launch {
    pub kind: Kind,
    /// None for the fanwire that is built into this binary.
    pub program: Option<PathBuf>,
    pub threads: usize,
    pub cores: Cores,
    /// Not for NATS.
    pub tls: bool,
    /// A Redis for fanwire to relay.
    pub upstream: Option<SocketAddr>,
}

pub struct Server {
    child: Child,
    pub endpoint: Endpoint,
}

impl Launch {
    pub fn new(kind: Kind, program: Option<PathBuf>, threads: usize, cores: Cores) -> Self {
        Self { kind, program, threads, cores, tls: false, upstream: None }
    }

    /// The server's command line, for the given ports.
    pub fn arguments(&self, port: &str, metrics_port: &str) -> Vec<String> {
        let threads = self.threads.to_string();
        let upstream = self.upstream.map(|address| format!("redis://{address}"));
        let mut arguments = match self.kind {
            Kind::Fanwire => vec!["--bind", HOST, "--workers", &threads, "--metrics-port", metrics_port],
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
        arguments.into_iter().map(str::to_owned).collect()
    }

    /// Returns once the server takes subscriptions.
    pub fn start(&self) -> Result<Server> {
        let [port, metrics_port] = free_ports()?;
        let directory = Child::directory()?;
        let mut endpoint = Endpoint::new((Ipv4Addr::LOCALHOST, port).into(), self.kind == Kind::Nats);
        if self.tls {
            let identity = rcgen::generate_simple_self_signed([HOST.to_owned()])?;
            fs::write(directory.path().join(CERTIFICATE_FILE), identity.cert.pem())?;
            fs::write(directory.path().join(KEY_FILE), identity.signing_key.serialize_pem())?;
            endpoint.tls = Some(Tls::new(&directory.path().join(CERTIFICATE_FILE), HOST)?);
        }
        let mut command = match &self.program {
            Some(program) => {
                Command::new(which::which(program).map_or(Ok(program.clone()), std::path::absolute)?)
            }
            None => own_command(SERVE)?,
        };
        command.args(self.arguments(&port.to_string(), &metrics_port.to_string())).stdin(Stdio::null());
        if self.kind == Kind::Nats {
            command.env("GOMAXPROCS", self.threads.to_string());
        }
        let child = Child::spawn(command, &self.cores, directory)?;
        // A subscription, unlike a ping, also shows that a relay has reached its upstream.
        retry_while_starting(&child, || {
            let mut session = endpoint.connect()?;
            session.request_all([endpoint.dialect().subscribe("ready", "1", false)])?;
            session.settle()
        })
        .with_context(|| format!("{} did not start", self.kind.name()))?;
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

fn free_ports() -> Result<[u16; 2]> {
    let listeners = [TcpListener::bind((HOST, 0))?, TcpListener::bind((HOST, 0))?];
    Ok([listeners[0].local_addr()?.port(), listeners[1].local_addr()?.port()])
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
