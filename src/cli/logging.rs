//! Sets up the process's log.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, reload};

use crate::settings::{LogFormat, Settings};

/// The `logfile`, or standard error while there is none.
#[derive(Clone)]
pub struct Destination {
    path: Option<PathBuf>,
    file: Arc<ArcSwapOption<File>>,
}

impl Destination {
    /// Opens the file anew, as log rotation needs.
    pub fn reopen(&self) {
        let Some(path) = &self.path else { return };
        match append_to(path) {
            Ok(file) => self.file.store(Some(Arc::new(file))),
            Err(error) => {
                tracing::warn!(path = %path.display(), %error, "cannot open the logfile, so the log stays here")
            }
        }
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).open(path)
}

impl Write for Destination {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match self.file.load().as_deref() {
            Some(mut file) => file.write(line),
            None => io::stderr().write(line),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns where the log goes, and a function that changes its level.
pub fn start(settings: &Settings) -> (Destination, Box<dyn Fn(LevelFilter) + Send + Sync>) {
    let destination = Destination { path: settings.logfile.clone(), file: Arc::default() };
    let writer = destination.clone();
    // Reporting a failed write would write to standard error again, and panic if that is closed.
    let lines =
        fmt::layer().with_target(false).log_internal_errors(false).with_writer(move || writer.clone());
    let lines = match settings.log_format {
        // Colour is on by default whenever another crate in the build enables that feature.
        LogFormat::Text => lines.with_ansi(false).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    // The upstream's client libraries may log what they send, credentials included.
    let own_lines =
        lines.with_filter(filter_fn(|event| event.target().starts_with(env!("CARGO_CRATE_NAME"))));
    let (level, handle) = reload::Layer::new(settings.loglevel);
    let _ = tracing_subscriber::registry().with(level).with(own_lines).try_init();
    destination.reopen();
    (destination, Box::new(move |level| drop(handle.reload(level))))
}
