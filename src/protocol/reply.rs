//! Encodes replies in the connection's protocol.

use super::Protocol;
use super::frame::{put_bulk, put_header};

/// Encoded replies that have not been handed to a writer yet.
#[derive(Debug, Default)]
pub struct Replies {
    pub bytes: Vec<u8>,
    pub protocol: Protocol,
    /// While set, replies are discarded, as `CLIENT REPLY` asks.
    pub muted: bool,
}

impl Replies {
    pub fn ok(&mut self) {
        self.simple("OK");
    }

    pub fn simple(&mut self, text: &str) {
        self.raw(&[b"+", text.as_bytes(), b"\r\n"]);
    }

    /// `text` starts with the error's code. Line breaks become spaces, so that a client's text
    /// cannot forge a reply.
    pub fn error(&mut self, text: impl AsRef<[u8]>) {
        let one_line = |&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte };
        self.raw(&[b"-", &text.as_ref().iter().map(one_line).collect::<Vec<u8>>(), b"\r\n"]);
    }

    #[inline]
    pub fn integer(&mut self, value: impl itoa::Integer) {
        self.raw(&[b":", itoa::Buffer::new().format(value).as_bytes(), b"\r\n"]);
    }

    /// An integer for each.
    #[inline]
    pub fn counts(&mut self, counts: &[usize]) {
        if !self.muted {
            self.bytes.reserve(counts.len() * b":1\r\n".len());
            counts.iter().for_each(|&count| put_header(&mut self.bytes, b':', count));
        }
    }

    pub fn bulk(&mut self, value: impl AsRef<[u8]>) {
        if !self.muted {
            put_bulk(&mut self.bytes, value.as_ref());
        }
    }

    pub fn null(&mut self) {
        self.raw(&[if self.protocol == Protocol::Resp2 { b"$-1\r\n" } else { b"_\r\n" }]);
    }

    pub fn null_array(&mut self) {
        self.raw(&[if self.protocol == Protocol::Resp2 { b"*-1\r\n" } else { b"_\r\n" }]);
    }

    /// Values that are the same in both protocols, and encoded already.
    pub fn encoded(&mut self, bytes: &[u8]) {
        self.raw(&[bytes]);
    }

    pub fn bulk_or_null(&mut self, value: Option<&[u8]>) {
        match value {
            Some(value) => self.bulk(value),
            None => self.null(),
        }
    }

    /// Text for people to read, which RESP3 marks as verbatim.
    pub fn text(&mut self, text: impl AsRef<[u8]>) {
        let text = text.as_ref();
        if self.protocol == Protocol::Resp2 {
            return self.bulk(text);
        }
        self.header(b'=', text.len() + 4);
        self.raw(&[b"txt:", text, b"\r\n"]);
    }

    pub fn array(&mut self, len: usize) {
        self.header(b'*', len);
    }

    pub fn map(&mut self, pairs: usize) {
        match self.protocol {
            Protocol::Resp2 => self.array(pairs * 2),
            Protocol::Resp3 => self.header(b'%', pairs),
        }
    }

    pub fn set(&mut self, len: usize) {
        self.resp3_or_array(b'~', len);
    }

    /// Confirms a change of subscription. Like a message, it is never muted.
    pub fn confirmation(&mut self, command: &str, name: Option<&[u8]>, count: usize) {
        let muted = std::mem::take(&mut self.muted);
        self.resp3_or_array(b'>', 3);
        self.bulk(command);
        self.bulk_or_null(name);
        self.integer(count);
        self.muted = muted;
    }

    fn resp3_or_array(&mut self, marker: u8, len: usize) {
        self.header(if self.protocol == Protocol::Resp3 { marker } else { b'*' }, len);
    }

    fn header(&mut self, marker: u8, len: usize) {
        if !self.muted {
            put_header(&mut self.bytes, marker, len);
        }
    }

    #[inline]
    fn raw(&mut self, parts: &[&[u8]]) {
        if !self.muted {
            parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        }
    }
}
