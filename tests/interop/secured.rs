//! A server that wants a password, and TLS with a client certificate.

use crate::support::{Authority, Identity, Server};

pub const PASSWORD: &str = "correct-horse";

pub struct Secured {
    pub server: Server,
    /// The files that a client needs to get in.
    pub client: Identity,
    _authority: Authority,
}

impl Secured {
    pub fn start() -> Self {
        let authority = Authority::generate();
        let server = Server::with(&["--requirepass", PASSWORD]).tls(&authority.issue("server")).start();
        Self { server, client: authority.issue("client"), _authority: authority }
    }
}
