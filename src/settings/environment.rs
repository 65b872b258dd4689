//! Settings from `FANWIRE_*` variables, and secrets from the files that `FANWIRE_*_FILE` name.
//!
//! Others use the prefix too, so an unknown variable is judged by how much it looks like a setting.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::loader::Loader;
use super::mistakes::{is_misspelling, nearest_name};
use super::row::Row;
use super::{SettingsError, redis_directives, table};

pub(super) const PREFIX: &str = "FANWIRE_";
const FILE_SUFFIX: &str = "-file";

/// Shorter names are near a setting by chance, as `FANWIRE_BIN` is near `bind`.
const MISSPELLING_BYTES_MIN: usize = 6;

/// A misspelling of one of these, or of a directive of Redis, stops the start. The list must not grow:
/// a variable that is harmless today would stop a server after an upgrade. Other settings get a warning.
pub(super) const STRICTLY_SPELT: &str = "\
    acl-pubsub-default aclfile bind client-output-buffer-limit client-query-buffer-limit \
    client-reply-buffer-limit databases dir handshake-timeout include log-format logfile loglevel \
    max-multi-commands max-name-length max-subscriptions maxclients maxmemory-clients metrics-port \
    notify-keyspace-events port protected-mode proto-max-bulk-len rename-command requirepass \
    shutdown-timeout slow-subscriber-policy tcp-backlog tcp-keepalive timeout tls-auth-clients \
    tls-ca-cert-file tls-cert-file tls-key-file tls-port tls-protocols unixsocket unixsocketperm upstream \
    upstream-ca-cert-file upstream-cert-file upstream-credentials-file upstream-key-file \
    upstream-subject-prefix upstream-timeout user workers";

pub(super) fn apply(
    loader: &mut Loader<'_>,
    variables: &[(OsString, OsString)],
) -> Result<(), SettingsError> {
    let mut variables: Vec<_> = variables.iter().filter_map(Variable::new).collect();
    variables.sort_by(|a, b| a.spelling.cmp(&b.spelling));
    for Variable { spelling, name, value } in &variables {
        let secret = name.strip_suffix(FILE_SUFFIX).and_then(|name| table::find(name.as_bytes()));
        if is_setting(name) {
            loader.directive(spelling, name.as_bytes(), std::slice::from_ref(value))?;
        } else if let Some(row) = secret.filter(|row| row.secret) {
            if variables.iter().any(|other| other.name == row.name) {
                loader.warn(format!("{spelling} is ignored, since {} is set too", spelling_of(row.name)));
            } else {
                let secret = loader.secret(spelling, value)?;
                loader.directive(spelling, row.name.as_bytes(), &[secret])?;
            }
        } else if is_fatal_misspelling(name) {
            loader.directive(spelling, name.as_bytes(), std::slice::from_ref(value))?;
        } else {
            pass_over(loader, spelling, name);
        }
    }
    Ok(())
}

struct Variable {
    /// As the environment has it.
    spelling: String,
    /// In the form of a setting's name.
    name: String,
    value: Vec<u8>,
}

impl Variable {
    /// Gives nothing for a variable that is plainly not meant as a setting.
    fn new((spelling, value): &(OsString, OsString)) -> Option<Self> {
        let spelling = spelling.to_string_lossy().escape_debug().to_string();
        let name = spelling.strip_prefix(PREFIX)?.to_ascii_lowercase().replace('_', "-");
        let value = value.clone().into_vec();
        // An empty variable is usually a template's unset one, and must not wipe out the file's password.
        let is_skipped = value.is_empty() || name.starts_with("test-") || is_service_link(&name, &value);
        (!is_skipped).then_some(Self { spelling, name, value })
    }
}

fn spelling_of(name: &str) -> String {
    format!("{PREFIX}{}", name.to_ascii_uppercase().replace('-', "_"))
}

fn is_setting(name: &str) -> bool {
    table::find(name.as_bytes()).is_some() || redis_directives::find(name.as_bytes()).is_some()
}

fn is_fatal_misspelling(name: &str) -> bool {
    let mut strict = STRICTLY_SPELT.split(' ').chain(redis_directives::names());
    name.len() >= MISSPELLING_BYTES_MIN && strict.any(|known| is_misspelling(name, known))
}

/// Ignores a variable, with a warning if it was probably meant as a setting.
fn pass_over(loader: &mut Loader<'_>, spelling: &str, name: &str) {
    let stem = name.strip_suffix(FILE_SUFFIX).unwrap_or(name);
    let meant = if is_password(stem) {
        loader.note_unused_password(spelling);
        table::find(b"requirepass")
    } else {
        resembled_row(name, stem)
    };
    let Some(row) = meant else { return loader.ignore(spelling) };
    let suffix = if row.secret && stem != name { "_FILE" } else { "" };
    loader.warn(format!(
        "{spelling} is not a setting and is ignored; did you mean {}{suffix}?",
        spelling_of(row.name)
    ));
}

/// Whether the name is a likely guess at the one that sets the server's own password.
fn is_password(name: &str) -> bool {
    let qualifiers = ["redis", "valkey", "server", "default", "user", "client", "auth", "require"];
    let (before, last) = name.rsplit_once('-').unwrap_or(("", name));
    let is_word = ["pass", "passwd", "pwd", "auth"].contains(&last)
        || ["password", "requirepass"].iter().any(|word| is_misspelling(last, word));
    is_word && before.split_terminator('-').all(|word| qualifiers.contains(&word))
}

/// The setting that `name` misspells, or else the nearest that shares its first word, as `upstream` does
/// with `upstream-url`. `stem` is the name without `-file`.
fn resembled_row(name: &str, stem: &str) -> Option<&'static Row> {
    let long_enough = [name, stem].into_iter().filter(|name| name.len() >= MISSPELLING_BYTES_MIN);
    let misspelt = long_enough.filter_map(nearest_name).find_map(|near| table::find(near.as_bytes()));
    misspelt.or_else(|| {
        let related = table::ROWS.iter().filter(|row| row.name.split('-').next() == name.split('-').next());
        related.min_by_key(|row| strsim::osa_distance(row.name, stem))
    })
}

/// Kubernetes and Docker describe a service named `fanwire` or `fanwire-metrics` in variables such as
/// `FANWIRE_PORT=tcp://10.0.0.1:6379`, `FANWIRE_PORT_6379_TCP_ADDR` and `FANWIRE_METRICS_SERVICE_HOST`.
fn is_service_link(name: &str, value: &[u8]) -> bool {
    let words: Vec<&str> = name.split('-').collect();
    let is_address =
        ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme.as_bytes()));
    (is_address && words.last() == Some(&"port"))
        || words.windows(2).any(|pair| match pair {
            ["service", "host" | "port"] => true,
            ["port", number] => number.parse::<u16>().is_ok(),
            _ => false,
        })
}
