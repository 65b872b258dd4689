//! Stands in for `tls`. Its types have no values, so the code that would use them is compiled away.

use std::io::{self, IoSlice, Read, Write};
use std::sync::Arc;

use crate::settings::TlsSettings;

pub enum ServerConfig {}

pub fn load(settings: &TlsSettings) -> Result<Option<Arc<ServerConfig>>, String> {
    match settings.port {
        0 => Ok(None),
        _ => Err("tls-port needs the Cargo feature `tls`, which this build lacks".to_owned()),
    }
}

pub enum Stream {}

impl Stream {
    pub fn new(config: Arc<ServerConfig>) -> io::Result<Self> {
        match *config {}
    }

    pub fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub fn needs_flush(&self) -> bool {
        match *self {}
    }

    pub fn read(&mut self, _: &mut (impl Read + Write), _: &mut Vec<u8>) -> io::Result<bool> {
        match *self {}
    }

    pub fn write(&mut self, _: &mut impl Write, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }

    pub fn finish(&mut self, _: &mut impl Write) {
        match *self {}
    }
}
