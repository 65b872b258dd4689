//! Where the program's settings come from, kept so that SIGHUP can read them again.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use super::command_line::Flag;
use super::loader::Loader;
use super::{Loaded, Settings, SettingsError, environment};
use crate::system::text;

pub struct Sources {
    pub(super) file: Option<PathBuf>,
    pub(super) variables: Vec<(OsString, OsString)>,
    pub(super) flags: Vec<Flag>,
    pub(super) files: Files,
}

impl Sources {
    /// Reads the file, then the variables, then the flags, so that the later ones win.
    pub fn load(&mut self) -> Result<Loaded, SettingsError> {
        let config_file = self.file.as_ref().and_then(|path| std::path::absolute(path).ok());
        let mut loader = Loader::new(Settings { config_file, ..Settings::default() }, &mut self.files);
        if let Some(path) = &self.file {
            loader.file("", path)?;
        }
        environment::apply(&mut loader, &self.variables)?;
        for flag in &self.flags {
            loader.directive("command line", &flag.name, &flag.values)?;
        }
        let loaded = loader.finish();
        self.files.is_past_start = true;
        loaded.settings.validate()?;
        Ok(loaded)
    }

    /// The files whose content stays as it was at the start.
    pub fn read_once(&self) -> impl Iterator<Item = &Path> {
        self.files.kept.keys().map(PathBuf::as_path)
    }
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").field("file", &self.file).finish_non_exhaustive()
    }
}

/// Reads a regular file each time, and any other only at the start. A second read of a pipe would find
/// nothing, or wait for ever.
#[derive(Default)]
pub(super) struct Files {
    kept: HashMap<PathBuf, Vec<u8>>,
    is_past_start: bool,
}

impl Files {
    pub fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        if let Some(content) = self.kept.get(path) {
            return Ok(content.clone());
        }
        // On some systems a descriptor's file is opened again at the place where the last read ended.
        let is_descriptor = path == Path::new("/dev/stdin") || path.starts_with("/dev/fd");
        if !is_descriptor && fs::metadata(path)?.is_file() {
            return text::read(path);
        }
        if self.is_past_start {
            return Err(io::Error::other("it is not a regular file"));
        }
        let content = text::read(path)?;
        self.kept.insert(path.to_owned(), content.clone());
        Ok(content)
    }
}
