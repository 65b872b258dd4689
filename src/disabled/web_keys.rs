//! Stands in for `web_keys`.

use std::convert::Infallible;
use std::sync::Arc;

use crate::settings::Settings;
use crate::tls;

#[derive(Clone)]
pub struct WebKeys {
    pub tls: Option<Arc<tls::ServerConfig>>,
    /// Always empty.
    pub public_keys: Vec<Infallible>,
}

impl WebKeys {
    pub fn load(settings: &Settings) -> Result<Self, String> {
        let setting = match (settings.web.port, settings.web.tls_port) {
            (0, 0) => return Ok(Self { tls: None, public_keys: Vec::new() }),
            (0, _) => "https-port",
            _ => "http-port",
        };
        Err(format!("{setting} needs the Cargo feature `web`, which this build lacks"))
    }

    pub fn reload_tls(&mut self, _: &Settings) -> Result<(), String> {
        Ok(())
    }

    pub fn reload_public_keys(&mut self, _: &Settings) -> Result<(), String> {
        Ok(())
    }

    pub fn has_public_keys_of(&self, _: &Self) -> bool {
        true
    }
}
