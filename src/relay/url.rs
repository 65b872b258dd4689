//! The `upstream` setting: which system, which servers, which credentials.
//!
//! Parsed here because no client crate reads a list of hosts. No error quotes the URL: it may hold a password.

use std::fmt;
use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;

const SCHEMES: &str = "redis://, rediss://, redis+sentinel://, rediss+sentinel://, nats:// or tls://";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamUrl {
    pub system: System,
    pub tls: bool,
    /// Never empty.
    pub servers: Vec<Address>,
    pub login: Login,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum System {
    Redis,
    /// The URL's servers are Sentinels, and this `login` is for them. The URL's own is for the master.
    Sentinel {
        master: String,
        login: Login,
    },
    Nats,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

/// On NATS, a user with no password is a token.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Login {
    pub user: Option<String>,
    pub password: Option<String>,
}

impl UpstreamUrl {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").ok_or(format!("the URL must start with {SCHEMES}"))?;
        // NATS's tools take a list of whole URLs.
        let rest = rest.replace(&format!(",{scheme}://"), ",\0");
        if rest.contains("://") {
            return Err("all servers in a list must have the same scheme".into());
        }
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if tail.contains(['@', '#']) {
            return Err("percent-encode any '/', '?', '#' or '@' in a user name or password".into());
        }
        let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
        let path = path.trim_matches('/');

        let scheme = scheme.to_ascii_lowercase();
        let (system, default_port) = match scheme.as_str() {
            // Channels belong to no database, so the number changes nothing.
            "redis" | "rediss" if path.bytes().all(|byte| byte.is_ascii_digit()) => (System::Redis, 6379),
            "redis" | "rediss" => return Err("the path of a Redis URL can only be a database number".into()),
            "redis+sentinel" | "rediss+sentinel" => (sentinel(path, query)?, 26379),
            "nats" | "tls" if path.is_empty() => (System::Nats, 4222),
            "nats" | "tls" => return Err("a NATS URL has no path".into()),
            _ => return Err(format!("the URL must start with {SCHEMES}")),
        };
        if !query.is_empty() && !matches!(system, System::Sentinel { .. }) {
            return Err("only a Sentinel URL takes parameters".into());
        }

        let (servers, login) = servers_and_login(authority, default_port)?;
        if system != System::Nats && login.user.is_some() && login.password.is_none() {
            return Err("give Redis credentials as user:password@ or :password@".into());
        }
        if system == System::Nats && login.user.is_none() && login.password.is_some() {
            return Err("give NATS credentials as user:password@ or token@".into());
        }
        Ok(Self { system, tls: scheme.starts_with("rediss") || scheme == "tls", servers, login })
    }
}

fn sentinel(path: &str, query: &str) -> Result<System, String> {
    if path.is_empty() || path.contains(['/', '&', '=']) {
        return Err("a Sentinel URL ends with the master's name, as in redis+sentinel://host/mymaster".into());
    }
    let mut login = Login::default();
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=') {
            Some(("sentinel-user", user)) => login.user = decode(user)?,
            Some(("sentinel-password", password)) => login.password = decode(password)?,
            _ => return Err("a Sentinel URL takes only sentinel-user and sentinel-password".into()),
        }
    }
    if login.user.is_some() && login.password.is_none() {
        return Err("sentinel-user needs sentinel-password".into());
    }
    Ok(System::Sentinel { master: decode(path)?.unwrap_or_default(), login })
}

fn servers_and_login(authority: &str, default_port: u16) -> Result<(Vec<Address>, Login), String> {
    let mut servers = Vec::new();
    let mut login = None;
    for part in authority.split(",\0") {
        let (credentials, hosts) = part.rsplit_once('@').unwrap_or(("", part));
        if !credentials.is_empty() {
            let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
            let given = Login { user: decode(user)?, password: decode(password)? };
            if *login.get_or_insert_with(|| given.clone()) != given {
                return Err("all servers in a list must have the same credentials".into());
            }
        }
        for host in hosts.split(',') {
            servers.push(Address::parse(host, default_port)?);
        }
    }
    Ok((servers, login.unwrap_or_default()))
}

fn decode(text: &str) -> Result<Option<String>, String> {
    let decoded = percent_decode_str(text).decode_utf8().map_err(|_| "a percent escape is not UTF-8")?;
    Ok((!decoded.is_empty()).then(|| decoded.into_owned()))
}

impl Address {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, String> {
        let (host, port) = match text.strip_prefix('[').and_then(|text| text.split_once(']')) {
            Some((host, port)) if host.parse::<Ipv6Addr>().is_ok() => (host, port),
            _ => {
                let (host, port) = text.split_at(text.find(':').unwrap_or(text.len()));
                let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
                if host.is_empty() || !host.bytes().all(is_allowed) {
                    return Err("each server needs a host name, an IPv4 address or an [IPv6] address".into());
                }
                (host, port)
            }
        };
        let port = match port {
            "" => default_port,
            _ => (port.strip_prefix(':').and_then(|digits| digits.parse().ok()).filter(|&port| port != 0))
                .ok_or("a port must be a number from 1 to 65535")?,
        };
        Ok(Self { host: host.into(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(user: &str, password: &str) -> Login {
        Login { user: decode(user).unwrap(), password: decode(password).unwrap() }
    }

    fn servers(url: &UpstreamUrl) -> String {
        url.servers.iter().map(Address::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn reads_servers_credentials_and_tls() {
        for (text, system, tls, listed, expected) in [
            ("redis://a", System::Redis, false, "a:6379", login("", "")),
            ("REDISS://:pw@a:1/3", System::Redis, true, "a:1", login("", "pw")),
            (
                "redis://u:p,@:%2F@a,[::1]:2,[::2]/",
                System::Redis,
                false,
                "a:6379 [::1]:2 [::2]:6379",
                login("u", "p,@:/"),
            ),
            ("nats://token@a,b:2", System::Nats, false, "a:4222 b:2", login("token", "")),
            ("tls://u:p@a:1,tls://u:p@b:2,tls://c", System::Nats, true, "a:1 b:2 c:4222", login("u", "p")),
        ] {
            let url = UpstreamUrl::parse(text).unwrap();
            assert_eq!(servers(&url), listed, "{text}");
            assert_eq!((url.system, url.tls, url.login), (system, tls, expected), "{text}");
        }
    }

    #[test]
    fn sentinels_have_their_own_credentials() {
        let text = "rediss+sentinel://:pw@a,b:2/main?sentinel-user=u&sentinel-password=p%26";
        let url = UpstreamUrl::parse(text).unwrap();
        assert_eq!(servers(&url), "a:26379 b:2");
        assert_eq!(url.system, System::Sentinel { master: "main".into(), login: login("u", "p&") });
        assert_eq!((url.tls, url.login), (true, login("", "pw")));
    }

    #[test]
    fn errors_name_the_fault_and_never_the_password() {
        for (text, fault) in [
            ("user:secret@a", "must start with"),
            ("http://:secret@a", "must start with"),
            ("redis://:secret@", "needs a host"),
            ("redis://:secret@a,", "needs a host"),
            ("redis://:secret@::1", "needs a host"),
            ("redis://user:secret", "a port must"),
            ("redis://:secret@a:0", "a port must"),
            ("redis://:secret@a:65536", "a port must"),
            ("redis://user:1/secret@a", "percent-encode"),
            ("redis://:secret%ff@a", "not UTF-8"),
            ("redis://secret@a", ":password@"),
            ("redis://a/secret", "database number"),
            ("redis://a?password=secret", "only a Sentinel"),
            ("redis+sentinel://:secret@a", "master's name"),
            ("redis+sentinel://a/main&sentinel-password=secret", "master's name"),
            ("redis+sentinel://a/main?password=secret", "takes only"),
            ("redis+sentinel://a/main?sentinel-user=secret", "needs sentinel-password"),
            ("nats://:secret@a", "token@"),
            ("nats://a/secret", "no path"),
            ("nats://secret@a,nats://other@b", "same credentials"),
            ("nats://secret@a,tls://b", "same scheme"),
        ] {
            let error = UpstreamUrl::parse(text).unwrap_err();
            assert!(error.contains(fault) && !error.contains("secret"), "{text}: {error}");
        }
        assert!(!format!("{:?}", UpstreamUrl::parse("nats://secret@a")).contains("secret"));
    }
}
