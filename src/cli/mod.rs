//! The `fanwire` program.

mod log_queue;
mod logging;

use std::ffi::OsString;
use std::io::Write;
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

use crate::broker::{Config, Hooks};
use crate::server::{self, Server};
use crate::settings::{self, Invocation, Loaded};
use crate::system::os;
use log_queue::LogQueue;

/// Runs the `fanwire` program with these arguments, which do not include the program's name.
///
/// It takes over the process: its log, its signals and its open-file limit. To run a broker inside
/// another program, use [`Broker`](crate::Broker).
pub fn run(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let outcome = match settings::from_command_line(args, std::env::vars_os()) {
        Ok(Invocation::Run(loaded)) => match LogQueue::start(loaded.settings.logfile.clone()) {
            Ok(log) => return serve_and_report(loaded, &log),
            Err(reason) => Err(reason),
        },
        Ok(Invocation::Check(loaded)) => check(loaded),
        Ok(Invocation::Help(help)) => print(help.trim_end()),
        Ok(Invocation::Version) => print(concat!("fanwire ", env!("CARGO_PKG_VERSION"))),
        Err(error) => Err(error.to_string()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(reason) => {
            let _ = writeln!(std::io::stderr(), "fanwire: {reason}");
            ExitCode::FAILURE
        }
    }
}

fn print(text: &str) -> Result<(), String> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.to_string()),
        _ => Ok(()),
    }
}

fn check(loaded: Loaded) -> Result<(), String> {
    let summary = loaded.ignored_summary();
    loaded.check_password().map_err(|error| error.to_string())?;
    crate::relay::check(&loaded.settings)?;
    Config::load(loaded.settings)?;
    summary.as_deref().map_or(Ok(()), print)?;
    loaded.warnings.iter().try_for_each(|warning| print(&format!("warning: {warning}")))?;
    print("The configuration is valid.")
}

/// From here on only the log's thread writes to standard error, which may be full.
fn serve_and_report(loaded: Loaded, log: &LogQueue) -> ExitCode {
    // A panic must not end the process before its report is written.
    let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| serve(loaded, log)));
    let failure = outcome.unwrap_or_else(|_| Err("the main thread panicked".to_owned())).err();
    let status = if failure.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
    failure.into_iter().for_each(|reason| log.report(reason));
    log.flush_before_exit();
    status
}

fn serve(loaded: Loaded, log: &LogQueue) -> Result<(), String> {
    let set_log_level = logging::start(&loaded.settings, log);
    loaded.check_password().map_err(|error| error.to_string())?;
    if let Some(summary) = loaded.ignored_summary() {
        tracing::info!("{summary}");
    }
    loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    os::raise_open_file_limit();
    let runtime = server::runtime(loaded.settings.workers)?;
    let outcome = runtime.block_on(async {
        let listen_for = |kind| signal(kind).map_err(|error| format!("cannot handle signals: {error}"));
        let (mut terminate, mut interrupt) = (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
        let mut hang_up = listen_for(SignalKind::hangup())?;

        let hooks = Hooks { release_memory: Some(|| mimalloc::collect(true)), set_log_level: Some(set_log_level) };
        let server = Server::start(loaded.settings, false, hooks, crate::web::serve)?;
        if server.endpoints.is_empty() {
            return Err("there is nothing to listen on: set port, tls-port or unixsocket".to_owned());
        }
        let hub = server.hub.clone();
        let (version, settings) = (env!("CARGO_PKG_VERSION"), hub.settings());
        let listening = server.endpoints.join(" ");
        tracing::info!(version, listening, workers = settings.workers, maxclients = settings.maxclients, "ready to accept connections");

        loop {
            tokio::select! {
                reason = hub.lifecycle().failed() => return Err(reason.to_owned()),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = hang_up.recv() => {
                    log.reopen();
                    match hub.reload().await {
                        Ok(()) => tracing::info!("reloaded users and certificates"),
                        Err(error) => tracing::error!(error, "cannot reload; what could not be read stays as it was"),
                    }
                }
            }
        }
        tracing::info!(deadline_seconds = hub.settings().shutdown_timeout.as_secs(), "shutting down");
        tokio::select! {
            reason = hub.lifecycle().failed() => return Err(reason.to_owned()),
            _ = interrupt.recv() => tracing::warn!("interrupted before every message was delivered"),
            cut_off = server.drain() => match cut_off {
                0 => tracing::info!("every message was delivered"),
                clients => tracing::warn!(clients, "shutdown-timeout passed before every client had its output"),
            },
        }
        Ok(())
    });
    // A worker may be in the middle of something long, or hold a lane that a panic left taken.
    runtime.shutdown_background();
    outcome
}
