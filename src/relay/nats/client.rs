//! One async-nats connection, made to fail loudly: it never reconnects, and its events are kept.

use std::mem;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_nats::{Client, ConnectOptions, Event};
use parking_lot::Mutex;

use super::funnel::Funnel;
use crate::relay::link::printable;
use crate::relay::tls::TlsFiles;
use crate::relay::url::{Address, Login};

/// async-nats drops events beyond this many in one go.
const EVENTS_KEPT_MAX: usize = 128;
/// Sending a command must never wait, as messages would pile up meanwhile. The session bounds what is sent.
const COMMANDS_QUEUED_MAX: usize = 1 << 28;
/// The supervisor's own limits come first.
const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone)]
pub struct Access {
    pub login: Login,
    pub credentials_file: Option<PathBuf>,
    pub files: TlsFiles,
    /// Without this, TLS is still used if the server asks for it.
    pub require_tls: bool,
}

pub struct Connection {
    pub client: Client,
    pub funnel: Arc<Funnel>,
    events: Arc<Events>,
}

#[derive(Default)]
struct Events {
    connected: OnceLock<()>,
    broken: AtomicBool,
    errors: Mutex<Vec<String>>,
}

/// The server's `-ERR` lines since the last look.
pub struct Errors {
    pub seen: Vec<String>,
    pub some_unseen: bool,
}

impl Access {
    pub fn options(&self) -> Result<ConnectOptions, String> {
        let options =
            ConnectOptions::new().tls_client_config(self.files.load()?).require_tls(self.require_tls);
        match (&self.credentials_file, self.login.clone()) {
            (None, Login { user: Some(user), password: Some(password) }) => {
                Ok(options.user_and_password(user, password))
            }
            (None, Login { user: Some(token), password: None }) => Ok(options.token(token)),
            (None, _) => Ok(options),
            (Some(_), Login { user: Some(_), .. }) => {
                Err("give credentials in the upstream URL or in upstream-credentials-file, not in both"
                    .into())
            }
            (Some(path), _) => {
                let fault = |reason: &str| format!("upstream-credentials-file {}: {reason}", path.display());
                let text = std::fs::read_to_string(path).map_err(|error| fault(&error.to_string()))?;
                match text.trim() {
                    seed if seed.starts_with("SU") => Ok(options.nkey(seed.into())),
                    _ => options
                        .credentials(&text)
                        .map_err(|_| fault("neither a .creds file nor a user's NKey seed")),
                }
            }
        }
    }
}

impl Connection {
    pub async fn open(access: &Access, address: &Address) -> Result<Self, String> {
        let funnel = Arc::new(Funnel::default());
        let events = Arc::new(Events::default());
        let before_connecting = {
            let (events, funnel) = (events.clone(), funnel.clone());
            // Unlike an event, this call cannot be dropped, and it comes before any reconnection.
            move |_| {
                if events.connected.get().is_none() {
                    return Duration::ZERO;
                }
                events.broken.store(true, Relaxed);
                funnel.news.notify_one();
                NEVER
            }
        };
        let on_event = {
            let (events, funnel) = (events.clone(), funnel.clone());
            move |event| {
                match event {
                    Event::ServerError(error) => events.errors.lock().push(error.to_string()),
                    // The funnel keeps each queue empty, so this is a last line of defence.
                    Event::SlowConsumer(_) => events.broken.store(true, Relaxed),
                    _ => {}
                }
                funnel.news.notify_one();
                std::future::ready(())
            }
        };
        let client = access
            .options()?
            .name("fanwire-relay")
            .client_capacity(COMMANDS_QUEUED_MAX)
            .connection_timeout(NEVER)
            .reconnect_delay_callback(before_connecting)
            .event_callback(on_event)
            .connect(format!("nats://{address}"))
            .await
            .map_err(|error| printable(&error.to_string()))?;
        _ = events.connected.set(());
        Ok(Self { client, funnel, events })
    }

    pub fn is_broken(&self) -> bool {
        self.events.broken.load(Relaxed)
    }

    /// Includes every error that came before the messages taken from the funnel so far.
    pub async fn take_errors(&self) -> Errors {
        // Events pass through a task of the client's. On one thread, tasks run in the order they were woken.
        _ = tokio::spawn(async {}).await;
        let seen = mem::take(&mut *self.events.errors.lock());
        // A few of the places may have gone to other events.
        Errors { some_unseen: seen.len() + 2 >= EVENTS_KEPT_MAX, seen }
    }
}
