//! Applying directives in order, from files or from anywhere else.

use std::path::{Path, PathBuf};

use super::{Settings, SettingsError, redis_directives, table, values};
use crate::protocol::split_words;
use crate::system::text;

/// Deeper than any real layout. A file that includes itself ends here.
const INCLUDE_DEPTH_MAX: usize = 16;
/// How many of the ignored names the summary gives.
const SUMMARY_NAMES_MAX: usize = 8;
/// Longer than any directive's name.
const NAME_BYTES_MAX: usize = 64;

/// Ignored directives that someone may be counting on, and so come first in the summary.
const NOTABLE: &[&str] = &["daemonize", "supervised", "pidfile", "loadmodule", "maxmemory", "io-threads"];

#[derive(Debug)]
pub struct Loaded {
    pub settings: Settings,
    /// The names that were given but mean nothing to fanwire, each once.
    pub ignored: Vec<String>,
}

impl Loaded {
    /// One line for the log, if anything was ignored.
    pub fn ignored_summary(&self) -> Option<String> {
        let mut names: Vec<&str> = self.ignored.iter().map(String::as_str).collect();
        names.sort_by_key(|name| !(NOTABLE.contains(name) || name.starts_with(super::environment::PREFIX)));
        let count = match names.len() {
            0 => return None,
            1 => "1 setting that does".to_owned(),
            count => format!("{count} settings that do"),
        };
        let more = match names.len().saturating_sub(SUMMARY_NAMES_MAX) {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        names.truncate(SUMMARY_NAMES_MAX);
        Some(format!("ignored {count} not apply to fanwire: {}{more}", names.join(", ")))
    }
}

/// Reads the text of a settings file. It touches no file, so `include` is refused.
#[cfg(feature = "internals")]
pub fn from_text(text: &[u8]) -> Result<Loaded, SettingsError> {
    let mut loader = Loader::new(Settings::default());
    loader.may_include = false;
    loader.text("line ", text)?;
    let loaded = loader.finish();
    loaded.settings.validate()?;
    Ok(loaded)
}

pub(super) struct Loader {
    loaded: Loaded,
    may_include: bool,
    depth: usize,
}

impl Loader {
    pub fn new(settings: Settings) -> Self {
        Self { loaded: Loaded { settings, ignored: Vec::new() }, may_include: true, depth: 0 }
    }

    pub fn finish(mut self) -> Loaded {
        self.loaded.settings.join_paths_to_dir();
        self.loaded
    }

    /// `place` is where the file was named.
    pub fn file(&mut self, place: &str, path: &Path) -> Result<(), SettingsError> {
        let content = text::read(path)
            .map_err(|error| error_at(place, format!("cannot read {}: {error}", path.display())))?;
        self.text(&format!("{}:", path.display()), &content)
    }

    fn text(&mut self, source: &str, content: &[u8]) -> Result<(), SettingsError> {
        for (number, line) in text::lines(content) {
            let place = format!("{source}{number}");
            if line.contains(&0) {
                return Err(error_at(
                    &place,
                    "the line holds a null character; save the file as UTF-8".into(),
                ));
            }
            let words = split_words(line).map_err(|_| error_at(&place, "unbalanced quotes".into()))?;
            if let Some((name, words)) = words.split_first() {
                self.directive(&place, name, words)?;
            }
        }
        Ok(())
    }

    pub fn directive(&mut self, place: &str, name: &[u8], words: &[Vec<u8>]) -> Result<(), SettingsError> {
        let fail = |name: &str, cause: String| {
            let has_comment = words.iter().skip(1).any(|word| word == b"#");
            let hint = if has_comment { " (a comment must be on a line of its own)" } else { "" };
            error_at(place, format!("{name}: {cause}{hint}"))
        };
        if let Some(row) = table::find(name) {
            let settings = &mut self.loaded.settings;
            let users_before = settings.users.len();
            row.set(settings, words).map_err(|cause| fail(row.name, cause))?;
            if let Some(user) = settings.users.get_mut(users_before).filter(|_| !place.is_empty()) {
                place.clone_into(&mut user.place);
            }
        } else if let Some(name) = redis_directives::find(name) {
            redis_directives::check(name, words).map_err(|cause| fail(name, cause))?;
            self.ignore(name);
        } else if name.eq_ignore_ascii_case(b"include") {
            let paths = self.included_paths(words).map_err(|cause| fail("include", cause))?;
            self.depth += 1;
            paths.iter().try_for_each(|path| self.file(place, path))?;
            self.depth -= 1;
        } else {
            return Err(error_at(place, unknown(name)));
        }
        Ok(())
    }

    pub fn ignore(&mut self, name: &str) {
        if !self.loaded.ignored.iter().any(|known| known == name) {
            self.loaded.ignored.push(name.to_owned());
        }
    }

    /// As in Redis, a pattern may match nothing, but a plain path must exist.
    fn included_paths(&self, words: &[Vec<u8>]) -> Result<Vec<PathBuf>, String> {
        if !self.may_include {
            return Err("files cannot be included here".into());
        }
        if self.depth == INCLUDE_DEPTH_MAX {
            return Err(format!("more than {INCLUDE_DEPTH_MAX} levels deep; does a file include itself?"));
        }
        let [word] = words else { return Err("wrong number of arguments; give one path".into()) };
        let path = values::path(word)?.ok_or("the path is empty")?;
        let dir = self.loaded.settings.dir.clone().unwrap_or_default();
        let Some(pattern) = path.to_str().filter(|path| path.contains(['*', '?', '['])) else {
            return Ok(vec![dir.join(path)]);
        };
        let pattern = Path::new(&glob::Pattern::escape(&dir.to_string_lossy())).join(pattern);
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let matches =
            glob::glob_with(&pattern.to_string_lossy(), options).map_err(|error| error.to_string())?;
        matches.map(|path| path.map_err(|error| error.to_string())).collect()
    }
}

fn error_at(place: &str, cause: String) -> SettingsError {
    SettingsError(if place.is_empty() { cause } else { format!("{place}: {cause}") })
}

fn unknown(word: &[u8]) -> String {
    // Only the part that looks like a name is repeated: the rest of `requirepass=secret` is a password.
    let is_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    let name: String =
        word.iter().take(NAME_BYTES_MAX).take_while(is_name).map(|&byte| char::from(byte)).collect();
    let is_cut = name.len() < word.len();
    match nearest_name(&name) {
        _ if name.is_empty() => "expected the name of a setting".to_owned(),
        Some(near) if is_cut && near.eq_ignore_ascii_case(&name) => {
            format!("'{near}' must be followed by a plain space and its value")
        }
        Some(near) => format!("unknown setting '{name}'; did you mean '{near}'?"),
        None => format!("unknown setting '{name}{}'", if is_cut { "..." } else { "" }),
    }
}

/// The directive of which `name` is a likely misspelling.
pub(super) fn nearest_name(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_lowercase().replace('_', "-");
    let edits_max = if name.len() < 6 { 1 } else { 2 };
    let known = table::ROWS.iter().map(|row| row.name).chain(["include"]).chain(redis_directives::names());
    let scored = known.map(|known| (strsim::osa_distance(known, &name), known));
    scored.filter(|(edits, _)| *edits <= edits_max).min_by_key(|(edits, _)| *edits).map(|(_, known)| known)
}
