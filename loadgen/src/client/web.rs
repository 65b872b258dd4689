//! WebSocket frames, event streams, and the HTTP request that opens either.

use anyhow::{Context, Result, ensure};

use super::{Connection, Endpoint};
use crate::kind::Kind;
use crate::workload::Via;

const FINAL_TEXT: u8 = 0x81;
const MASKED: u8 = 0x80;
const HEAD_END: &[u8] = b"\r\n\r\n";
/// More than any answer to a request for a subscription.
const GREETING_BYTES_MAX: usize = 64 << 10;
/// The key is meant to defeat caches, and none is in the way of a benchmark.
const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: ZmFud2lyZS1sb2FkZ2VuIQ==\r\n";

fn frame_head(length: usize) -> Vec<u8> {
    match length {
        ..126 => vec![FINAL_TEXT, length as u8],
        126..=0xffff => [&[FINAL_TEXT, 126][..], &(length as u16).to_be_bytes()].concat(),
        _ => [&[FINAL_TEXT, 127][..], &(length as u64).to_be_bytes()].concat(),
    }
}

/// A text frame as a client sends it. Its mask is zero, so the text stands in it as it is.
pub fn client_frame(text: &[u8]) -> Vec<u8> {
    let mut head = frame_head(text.len());
    head[1] |= MASKED;
    [&head[..], &[0; 4], text].concat()
}

/// `text` as a server sends it to a subscriber.
pub fn delivery(via: Via, text: &[u8]) -> Vec<u8> {
    match via {
        Via::Websocket => [&frame_head(text.len())[..], text].concat(),
        _ => [b"data: ", text, b"\n\n"].concat(),
    }
}

/// A whole frame or event from a server.
pub struct Event<'a> {
    /// None for a control frame, or an event with no data.
    pub text: Option<&'a [u8]>,
    /// How many bytes it took.
    pub length: usize,
}

/// The frame or event at the start of `bytes`, if it is whole.
pub fn next_event(via: Via, bytes: &[u8]) -> Option<Event<'_>> {
    if via != Via::Websocket {
        let end = memchr::memmem::find(bytes, b"\n\n")?;
        let text = bytes[..end].split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"data: "));
        return Some(Event { text, length: end + 2 });
    }
    let (start, length): (usize, usize) = match *bytes.get(1)? {
        126 => (4, u16::from_be_bytes(*bytes[2..].first_chunk()?).into()),
        127 => (10, u64::from_be_bytes(*bytes[2..].first_chunk()?).try_into().ok()?),
        short => (2, short.into()),
    };
    let payload = bytes.get(start..start.checked_add(length)?)?;
    Some(Event { text: (bytes[0] == FINAL_TEXT).then_some(payload), length: start + length })
}

/// Connects and sends a request for `target`, without waiting for the answer.
pub fn request(endpoint: &Endpoint, via: Via, target: &str) -> Result<Connection> {
    let wish = if via == Via::Websocket { UPGRADE } else { "Accept: text/event-stream\r\n" };
    let mut connection = endpoint.open()?;
    connection
        .send(format!("GET {target} HTTP/1.1\r\nHost: {}\r\n{wish}\r\n", endpoint.address).as_bytes())?;
    Ok(connection)
}

/// The length of the answer's head, if it is whole. Fails unless the server agreed.
pub fn head_length(via: Via, bytes: &[u8]) -> Result<Option<usize>> {
    ensure!(
        bytes.iter().zip(b"HTTP/1.").all(|(byte, expected)| byte == expected),
        "this is not a web port: it answered \"{}\"",
        bytes[..bytes.len().min(60)].escape_ascii()
    );
    let Some(end) = memchr::memmem::find(bytes, HEAD_END) else { return Ok(None) };
    let head = String::from_utf8_lossy(&bytes[..end]);
    let status = head.lines().next().unwrap_or_default();
    let agreed = if via == Via::Websocket { "101" } else { "200" };
    ensure!(status.split(' ').nth(1) == Some(agreed), "the server answered {status:?}");
    ensure!(!head.to_ascii_lowercase().contains("chunked"), "the server sends its events in chunks");
    Ok(Some(end + HEAD_END.len()))
}

/// Reads until `length_of` finds something whole at the start of `inbox`, and takes that.
fn take(
    connection: &mut Connection,
    inbox: &mut Vec<u8>,
    length_of: impl Fn(&[u8]) -> Result<Option<usize>>,
) -> Result<Vec<u8>> {
    loop {
        if let Some(length) = length_of(inbox)? {
            return Ok(inbox.drain(..length).collect());
        }
        ensure!(inbox.len() < GREETING_BYTES_MAX, "the server's answer has no end");
        let count = connection.receive_once(&mut [0; 1 << 10], |bytes| inbox.extend(bytes))?;
        ensure!(count > 0, "the server did not answer in time");
    }
}

/// Reads all that comes between a [`request`] and the first message.
pub fn await_ready(connection: &mut Connection, kind: Kind, via: Via) -> Result<()> {
    let inbox = &mut Vec::new();
    take(connection, inbox, |bytes| head_length(via, bytes))?;
    let mut next = || take(connection, inbox, |bytes| Ok(next_event(via, bytes).map(|event| event.length)));
    if kind == Kind::Fanwire {
        while memchr::memmem::find(&next()?, br#"{"type":"ready""#).is_none() {}
    } else if via == Via::Events {
        // Nchan opens with a comment.
        next()?;
    }
    ensure!(inbox.is_empty(), "the server sent data before anything was published");
    Ok(())
}

/// The programs that make Bun and Nchan a contestant give their version in a header.
pub fn version(endpoint: &Endpoint) -> Result<String> {
    let mut connection = request(endpoint, Via::Events, "/version")?;
    let head = take(&mut connection, &mut Vec::new(), |bytes| head_length(Via::Events, bytes))?;
    let head = String::from_utf8_lossy(&head);
    let mut headers = head.lines().filter_map(|line| line.split_once(": "));
    let (_, version) =
        headers.find(|(name, _)| name.eq_ignore_ascii_case("version")).context("no version")?;
    Ok(version.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_of_any_length_reads_back_only_when_whole() {
        for via in [Via::Websocket, Via::Events] {
            for length in [1, 125, 126, 0xffff, 0x10000] {
                let text = vec![b'x'; length];
                let bytes = delivery(via, &text);
                let event = next_event(via, &bytes).unwrap();
                assert_eq!((event.text, event.length), (Some(&text[..]), bytes.len()));
                for end in (0..bytes.len().min(12)).chain([bytes.len() - 1]) {
                    assert!(next_event(via, &bytes[..end]).is_none());
                }
            }
        }
    }

    #[test]
    fn a_refusal_or_another_protocol_is_an_error() {
        let error = |bytes| head_length(Via::Websocket, bytes).unwrap_err().to_string();
        assert!(error(b"HTTP/1.1 403 Forbidden\r\n\r\n").contains("403 Forbidden"));
        assert!(error(b"-ERR unknown command").contains("not a web port"));
        assert_eq!(head_length(Via::Websocket, b"HTTP/1.1 101 Go\r\n\r\nrest").unwrap(), Some(19));
    }
}
