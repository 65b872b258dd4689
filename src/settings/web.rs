//! The `http-*` settings: the ports for browsers, and who may use them.

use std::path::PathBuf;

use super::BindAddress;
use super::values::Parsed;

/// RFC 7518 asks for a key as long as the hash.
const SECRET_BYTES_MIN: usize = 32;

/// Each name that a client asks for is tried against them all.
const PUBLIC_CHANNELS_MAX: usize = 10_000;

/// Has no `Debug`, since it holds a secret.
#[derive(Clone, PartialEq, Eq)]
pub struct WebSettings {
    pub port: u16,
    pub tls_port: u16,
    /// Empty means the addresses of `bind`.
    pub bind: Vec<BindAddress>,
    /// Zero means most of `maxclients`.
    pub max_clients: usize,
    pub max_message_size: usize,
    pub max_subscriptions: usize,
    pub public_channels: Vec<Vec<u8>>,
    /// Empty means none.
    pub token_secret: Vec<u8>,
    pub token_key_file: Option<PathBuf>,
    pub token_audience: Option<String>,
    pub allowed_origins: Vec<String>,
}

impl Default for WebSettings {
    fn default() -> Self {
        Self {
            port: 0,
            tls_port: 0,
            bind: Vec::new(),
            max_clients: 0,
            max_message_size: 256 * 1024,
            max_subscriptions: 1000,
            public_channels: Vec::new(),
            token_secret: Vec::new(),
            token_key_file: None,
            token_audience: None,
            allowed_origins: Vec::new(),
        }
    }
}

impl WebSettings {
    /// By default a tenth of `maxclients` is left for publishers and operators.
    pub fn clients_max(&self, maxclients: usize) -> usize {
        if self.max_clients == 0 { maxclients - maxclients.div_ceil(10) } else { self.max_clients }
    }
}

pub(super) fn token_secret(text: &[u8]) -> Parsed<Vec<u8>> {
    if (1..SECRET_BYTES_MIN).contains(&text.len()) {
        return Err(format!("the secret must have at least {SECRET_BYTES_MIN} bytes"));
    }
    if text.starts_with(b"-----BEGIN") {
        return Err("a key in PEM is no secret; name its file in http-token-key-file".into());
    }
    Ok(text.to_vec())
}

pub(super) fn globs(words: &[Vec<u8>]) -> Parsed<Vec<Vec<u8>>> {
    if words.len() > PUBLIC_CHANNELS_MAX {
        return Err(format!("there may be at most {PUBLIC_CHANNELS_MAX} globs"));
    }
    Ok(words.to_vec())
}

/// Each as a browser would send it, since they are compared as text.
pub(super) fn origins(words: &[Vec<u8>]) -> Parsed<Vec<String>> {
    let origin = |word: &Vec<u8>| {
        let text = String::from_utf8_lossy(word).to_ascii_lowercase();
        let text = text.strip_suffix('/').unwrap_or(&text);
        let is_part = |part: &str| {
            !part.is_empty()
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-._:[]".contains(&byte))
        };
        match text.split_once("://") {
            Some((scheme, host)) if is_part(scheme) && is_part(host) => {
                let usual_port = if scheme == "https" { ":443" } else { ":80" };
                Ok(text.strip_suffix(usual_port).unwrap_or(text).to_owned())
            }
            None if text == "*" || text == "null" => Ok(text.to_owned()),
            _ => Err("each origin must be * or have the form https://host[:port]".to_owned()),
        }
    };
    words.iter().map(origin).collect()
}

/// A list as one value, quoted where it would not read back otherwise.
pub(super) fn show_words(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let quote = |word: &[u8]| {
        if !word.is_empty() && word.iter().all(|byte| byte.is_ascii_graphic() && !b"\"'".contains(byte)) {
            return word.to_vec();
        }
        format!("\"{}\"", word.escape_ascii()).into_bytes()
    };
    words.iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(&b' ')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::split_words;

    #[test]
    fn an_origin_is_written_as_browsers_send_it_or_refused() {
        let read = |text: &str| origins(&[text.into()]).map(|mut origins| origins.remove(0));
        assert_eq!(read("HTTPS://App.example:443/").unwrap(), "https://app.example");
        assert_eq!(read("http://[::1]:3000").unwrap(), "http://[::1]:3000");
        for text in ["app.example", "https://*.example", "https://app.example/page", ""] {
            assert!(read(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_list_reads_back() {
        let words = [&b"a.*"[..], b"b\\*", b"c d'\"\\\n\xff", b""];
        assert_eq!(split_words(&show_words(&words)).unwrap(), words);
    }
}
