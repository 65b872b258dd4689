//! JSON Web Tokens: their signatures and claims. Nothing here reads a clock or a file.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::grants::Grants;
use super::problem::{Problem, Status};
use crate::routing::Name;
use crate::web_keys::Key;

const TOKEN_BYTES_MAX: usize = 16 * 1024;

/// A token whose signature and claims were found valid.
pub struct Token {
    /// Its `sub`, as one word of printable characters.
    pub name: Name,
    pub subscribe: Grants,
    pub publish: Grants,
    /// In seconds since 1970.
    expiry: f64,
    signer: Arc<Key>,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Claims {
    exp: Option<f64>,
    nbf: Option<f64>,
    #[serde(default)]
    sub: Value,
    #[serde(default)]
    aud: Value,
    subscribe: Option<Vec<String>>,
    publish: Option<Vec<String>>,
}

/// All that decides whether a token is valid, but for the time.
#[derive(Clone, Default)]
pub struct Verifier {
    pub keys: Vec<Arc<Key>>,
    pub audience: Option<String>,
}

impl Verifier {
    pub fn verify(&self, token: &[u8], now: SystemTime) -> Result<Token, Problem> {
        self.check(token, now).map_err(|cause| Status::Unauthorized.because(cause))
    }

    fn check(&self, token: &[u8], now: SystemTime) -> Result<Token, &'static str> {
        const MALFORMED: &str = "the token is not a JWT";
        if token.len() > TOKEN_BYTES_MAX {
            return Err("the token is too long");
        }
        let (signed, signature) =
            str::from_utf8(token).ok().and_then(|text| text.rsplit_once('.')).ok_or(MALFORMED)?;
        let (header, claims) = signed.split_once('.').ok_or(MALFORMED)?;
        let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).map_err(|_| MALFORMED)?;
        let signer = self.find_signer(&decode(header).ok_or(MALFORMED)?, signed.as_bytes(), &signature)?;

        let claims: Claims = decode(claims).ok_or(
            "the token's exp and nbf must be numbers, and its subscribe and publish lists of strings",
        )?;
        let expiry = claims.exp.ok_or("the token has no exp")?;
        if seconds(now) >= expiry {
            return Err("the token has expired");
        }
        if claims.nbf.is_some_and(|start| seconds(now) < start) {
            return Err("the token is not valid yet");
        }
        let audiences = claims.aud.as_array().map_or(std::slice::from_ref(&claims.aud), Vec::as_slice);
        if self.audience.as_ref().is_some_and(|ours| !audiences.iter().any(|audience| audience == ours)) {
            return Err("the token is for another audience");
        }
        let subject = match claims.sub {
            Value::String(subject) => subject,
            // Not standard, but many back ends put a user's number here.
            Value::Number(subject) => subject.to_string(),
            _ => String::new(),
        };
        Ok(Token {
            name: subject.as_bytes().escape_ascii().to_string().replace(' ', "\\x20").as_bytes().into(),
            subscribe: Grants::new(&claims.subscribe.unwrap_or_default()),
            publish: Grants::new(&claims.publish.unwrap_or_default()),
            expiry,
            signer: Arc::clone(signer),
        })
    }

    fn find_signer(
        &self,
        header: &Header,
        signed: &[u8],
        signature: &[u8],
    ) -> Result<&Arc<Key>, &'static str> {
        if header.crit.is_some() {
            return Err("the token needs an extension of JWT");
        }
        let mut fitting = self.keys.iter().filter(|key| key.material.algorithm() == header.alg).peekable();
        fitting.peek().ok_or("the server has no key for the token's algorithm")?;
        fitting
            .filter(|key| key.id.is_none() || header.kid.is_none() || key.id == header.kid)
            .find(|key| key.material.has_signed(signed, signature))
            .ok_or("the token's signature fits no key")
    }

    /// Whether the key that signed `token` is still in use.
    pub fn knows_signer_of(&self, token: &Token) -> bool {
        self.keys.iter().any(|key| key.material == token.signer.material)
    }
}

impl Token {
    /// Zero once it has expired.
    pub fn time_left(&self, now: SystemTime) -> Duration {
        Duration::try_from_secs_f64((self.expiry - seconds(now)).max(0.0)).unwrap_or(Duration::MAX)
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.name.len() + self.subscribe.bytes() + self.publish.bytes()
    }
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn decode<T: for<'a> Deserialize<'a>>(part: &str) -> Option<T> {
    super::command::from_object(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok()
}

#[cfg(test)]
mod tests;
