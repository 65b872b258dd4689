//! Settings from `FANWIRE_*` variables.
//!
//! Others use the prefix too, so an unknown variable stops the start only if it looks like a misspelling.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::loader::{Loader, nearest_name};
use super::{SettingsError, redis_directives, table};

pub(super) const PREFIX: &str = "FANWIRE_";

/// Shorter names are near a setting by chance, as `FANWIRE_BIN` is near `bind`.
const MISSPELLING_BYTES_MIN: usize = 6;

pub(super) fn apply(
    loader: &mut Loader,
    variables: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<(), SettingsError> {
    let mut variables: Vec<_> = variables.into_iter().collect();
    variables.sort();
    for (variable, value) in variables {
        let (variable, value) = (variable.to_string_lossy().escape_debug().to_string(), value.into_vec());
        let Some(name) = variable.strip_prefix(PREFIX) else { continue };
        let name = name.to_ascii_lowercase().replace('_', "-");
        // An empty variable is usually a template's unset one, and must not wipe out the file's password.
        if value.is_empty() || name.starts_with("test-") || is_service_link(&name, &value) {
            continue;
        }
        let is_known = table::find(name.as_bytes()).is_some()
            || redis_directives::find(name.as_bytes()).is_some()
            || (name.len() >= MISSPELLING_BYTES_MIN && nearest_name(&name).is_some());
        if is_known {
            loader.directive(&variable, name.as_bytes(), &[value])?;
        } else {
            loader.ignore(&variable);
        }
    }
    Ok(())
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
