//! Encodes replies in the connection's protocol.

use super::Protocol;
use super::frame::{put_bulk, put_header};

/// Encoded replies that have not been handed to a writer yet.
#[derive(Debug, Default)]
pub struct Replies {
    pub bytes: Vec<u8>,
    pub protocol: Protocol,
}

impl Replies {
    pub fn ok(&mut self) {
        self.simple("OK");
    }

    pub fn simple(&mut self, text: &str) {
        self.bytes.push(b'+');
        self.bytes.extend_from_slice(text.as_bytes());
        self.bytes.extend_from_slice(b"\r\n");
    }

    /// `text` starts with the error's code. Line breaks become spaces, so that a client's text
    /// cannot forge a reply.
    pub fn error(&mut self, text: impl AsRef<[u8]>) {
        self.bytes.push(b'-');
        self.bytes.extend(
            text.as_ref().iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte }),
        );
        self.bytes.extend_from_slice(b"\r\n");
    }

    pub fn integer(&mut self, value: impl itoa::Integer) {
        self.bytes.push(b':');
        self.bytes.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
        self.bytes.extend_from_slice(b"\r\n");
    }

    pub fn bulk(&mut self, value: impl AsRef<[u8]>) {
        put_bulk(&mut self.bytes, value.as_ref());
    }

    pub fn null(&mut self) {
        self.bytes.extend_from_slice(match self.protocol {
            Protocol::Resp2 => b"$-1\r\n",
            Protocol::Resp3 => b"_\r\n",
        });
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
        put_header(&mut self.bytes, b'=', text.len() + 4);
        for part in [b"txt:", text, b"\r\n"] {
            self.bytes.extend_from_slice(part);
        }
    }

    pub fn array(&mut self, len: usize) {
        put_header(&mut self.bytes, b'*', len);
    }

    pub fn map(&mut self, pairs: usize) {
        match self.protocol {
            Protocol::Resp2 => self.array(pairs * 2),
            Protocol::Resp3 => put_header(&mut self.bytes, b'%', pairs),
        }
    }

    pub fn set(&mut self, len: usize) {
        self.resp3_or_array(b'~', len);
    }

    pub fn push(&mut self, len: usize) {
        self.resp3_or_array(b'>', len);
    }

    fn resp3_or_array(&mut self, marker: u8, len: usize) {
        put_header(&mut self.bytes, if self.protocol == Protocol::Resp3 { marker } else { b'*' }, len);
    }
}
