//! Opens authenticated connections, plain or TLS, for all three uses: subscribing, publishing and Sentinel.

use std::io;
use std::pin::Pin;
use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, RedisConnectionInfo, Value};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::relay::link::printable;
use crate::relay::tls::TlsFiles;
use crate::relay::url::{Address, Login};

/// How the node shows in the upstream's `CLIENT LIST`.
const CLIENT_NAME: &str = "fanwire-relay";
/// Longer than Redis's explanation of protected mode.
const GREETING_BYTES_MAX: usize = 4096;

pub trait Transport: AsyncRead + AsyncWrite + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Send + Sync> Transport for T {}

pub type Stream = Pin<Box<dyn Transport>>;

#[derive(Clone)]
pub struct Dialer {
    pub tls: Option<TlsFiles>,
    pub login: Login,
}

/// A connection for commands and their replies.
pub struct Commands {
    pub connection: MultiplexedConnection,
    /// Ends when the connection does, and closes it when dropped.
    pub driver: AbortOnDropHandle<()>,
}

impl Dialer {
    pub async fn stream(&self, address: &Address) -> Result<Stream, String> {
        let mut stream = self.open(address).await.map_err(|error| error.to_string())?;
        if let Some(password) = &self.login.password {
            let reply = exchange(&mut stream, redis::cmd("AUTH").arg(&self.login.user).arg(password)).await?;
            if !reply.starts_with('+') {
                // The code alone: a server that does not know AUTH quotes its arguments.
                let code: String = reply.chars().skip(1).take_while(char::is_ascii_uppercase).collect();
                return Err(format!("authentication failed ({code})"));
            }
        }
        // The name is a courtesy that an ACL may forbid, but the reply shows whether this node is let in.
        let reply = exchange(&mut stream, redis::cmd("CLIENT").arg("SETNAME").arg(CLIENT_NAME)).await?;
        let is_shut_out = ["-NOAUTH", "-DENIED", "-ERR max"].iter().any(|start| reply.starts_with(start));
        if is_shut_out || !reply.starts_with(['+', '-']) {
            return Err(format!("the server answered: {}", printable(reply.trim_start_matches('-'))));
        }
        Ok(stream)
    }

    pub async fn commands(&self, address: &Address) -> Result<Commands, String> {
        let stream = self.stream(address).await?;
        let info = RedisConnectionInfo::default().set_skip_set_lib_name();
        // The heartbeat is the judge of a slow upstream.
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (connection, driver) = MultiplexedConnection::new_with_config(&info, stream, config)
            .await
            .map_err(|error| error.to_string())?;
        Ok(Commands { connection, driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    async fn open(&self, address: &Address) -> io::Result<Stream> {
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        socket.set_nodelay(true)?;
        let Some(files) = self.tls.clone() else { return Ok(Box::pin(socket)) };
        let config = tokio::task::spawn_blocking(move || files.load()).await?.map_err(io::Error::other)?;
        let name = ServerName::try_from(address.host.clone()).map_err(io::Error::other)?;
        Ok(Box::pin(TlsConnector::from(Arc::new(config)).connect(name, socket).await?))
    }
}

/// One reply for each command. An error reply is a value: only a broken connection is an error.
pub async fn send(
    connection: &mut MultiplexedConnection,
    pipeline: &redis::Pipeline,
) -> Result<Vec<Value>, String> {
    let replies = connection.send_packed_commands(pipeline, 0, pipeline.len()).await;
    replies.map_err(|error| printable(&error.to_string()))
}

/// The text of an error reply.
pub fn error_text(reply: &Value) -> Option<String> {
    let Value::ServerError(error) = reply else { return None };
    Some(printable(&format!("{} {}", error.code(), error.details().unwrap_or_default())))
}

/// Sends a command whose reply is one line.
async fn exchange(stream: &mut Stream, command: &Cmd) -> Result<String, String> {
    let mut reply = Vec::new();
    let talk = async {
        stream.write_all(&command.get_packed_command()).await?;
        stream.flush().await?;
        while !reply.ends_with(b"\n") && reply.len() < GREETING_BYTES_MAX {
            if stream.read_buf(&mut reply).await? == 0 {
                return Err(io::Error::other("the server closed the connection"));
            }
        }
        Ok(())
    };
    talk.await.map_err(|error| error.to_string())?;
    Ok(String::from_utf8_lossy(reply.trim_ascii_end()).into_owned())
}
