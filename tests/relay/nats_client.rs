//! Just enough of a native NATS client, for text payloads.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use crate::support::PATIENCE;
use crate::support::peers::Peer;

pub struct NatsClient {
    stream: BufReader<TcpStream>,
    /// The server's greeting.
    pub info: String,
}

impl NatsClient {
    pub fn connect(server: &Peer) -> Self {
        let stream = TcpStream::connect(server.addr()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut client = Self { stream: BufReader::new(stream), info: String::new() };
        client.info = client.line();
        client.send("CONNECT {\"verbose\":false}");
        client
    }

    pub fn subscribe(&mut self, subject: &str) {
        self.send(&format!("SUB {subject} 1\r\nPING"));
        self.line_starting("PONG");
    }

    pub fn publish(&mut self, subject: &str, payload: &str) {
        self.send(&format!("PUB {subject} {}\r\n{payload}", payload.len()));
    }

    /// The next message's subject and payload, with a space between.
    pub fn receive(&mut self) -> String {
        let header = self.line_starting("MSG ");
        format!("{} {}", header.split(' ').nth(1).unwrap(), self.line())
    }

    fn send(&mut self, lines: &str) {
        self.stream.get_mut().write_all(format!("{lines}\r\n").as_bytes()).unwrap();
    }

    fn line_starting(&mut self, start: &str) -> String {
        loop {
            match self.line() {
                line if line.starts_with(start) => return line,
                line if line == "PING" => self.send("PONG"),
                line => assert!(line.starts_with("INFO"), "expected {start}, got {line:?}"),
            }
        }
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.stream.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }
}
