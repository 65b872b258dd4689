//! RESP2 and RESP3 as a client sees them, sharing no code with the server under test.

use std::fmt;

/// A request: `args` as an array of bulk strings.
pub fn encode(args: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<u8> {
    let (mut count, mut body) = (0, Vec::new());
    for arg in args {
        let arg = arg.as_ref();
        count += 1;
        body.extend_from_slice(format!("${}\r\n", arg.len()).as_bytes());
        body.extend_from_slice(arg);
        body.extend_from_slice(b"\r\n");
    }
    [format!("*{count}\r\n").as_bytes(), &body].concat()
}

/// The type byte, the rest of the first line, and what follows that line.
fn header(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let end = bytes.iter().position(|&byte| byte == b'\n')?;
    assert!(end >= 2 && bytes[end - 1] == b'\r', "not RESP: {}", bytes[..=end].escape_ascii());
    Some((bytes[0], &bytes[1..end - 1], &bytes[end + 1..]))
}

fn number(line: &[u8]) -> i64 {
    let parsed = str::from_utf8(line).ok().and_then(|text| text.parse().ok());
    parsed.unwrap_or_else(|| panic!("not a RESP number: {}", line.escape_ascii()))
}

/// The length of the frame that `bytes` starts with, or `None` if it is incomplete.
pub fn frame_length(bytes: &[u8]) -> Option<usize> {
    let (mut rest, mut missing) = (bytes, 1);
    while missing > 0 {
        let (kind, line, after) = header(rest)?;
        rest = after;
        missing -= 1;
        match kind {
            b'$' | b'=' if line != b"-1" => rest = rest.get(number(line) as usize + 2..)?,
            b'*' | b'>' | b'~' => missing += number(line).max(0),
            b'%' => missing += 2 * number(line),
            _ => {}
        }
    }
    Some(bytes.len() - rest.len())
}

/// One decoded frame.
#[derive(Clone, PartialEq, Eq)]
pub enum Value {
    Simple(String),
    Error(String),
    Integer(i64),
    /// A bulk string, or the text of a verbatim one.
    Bulk(Vec<u8>),
    Null,
    /// An array or a set.
    Array(Vec<Value>),
    Push(Vec<Value>),
    /// Names and values, alternating.
    Map(Vec<Value>),
}

impl Value {
    /// Decodes one whole frame.
    pub fn parse(mut frame: &[u8]) -> Self {
        Self::take(&mut frame)
    }

    fn take(bytes: &mut &[u8]) -> Self {
        let (kind, line, rest) = header(bytes).expect("a whole frame");
        *bytes = rest;
        let mut items = |count: i64| (0..count).map(|_| Self::take(bytes)).collect();
        match kind {
            b'+' | b',' | b'#' => Self::Simple(String::from_utf8_lossy(line).into_owned()),
            b'-' => Self::Error(String::from_utf8_lossy(line).into_owned()),
            b':' => Self::Integer(number(line)),
            b'_' => Self::Null,
            b'$' | b'*' if line == b"-1" => Self::Null,
            b'*' | b'~' => Self::Array(items(number(line))),
            b'>' => Self::Push(items(number(line))),
            b'%' => Self::Map(items(2 * number(line))),
            b'$' | b'=' => {
                let (body, rest) = rest.split_at(number(line) as usize);
                *bytes = rest.strip_prefix(b"\r\n").expect("CRLF after a bulk string");
                Self::Bulk(body[if kind == b'=' { "txt:".len() } else { 0 }..].to_vec())
            }
            _ => panic!("not a RESP type: {:?}", kind as char),
        }
    }

    #[track_caller]
    pub fn integer(&self) -> i64 {
        let Self::Integer(number) = self else { panic!("expected an integer, got {self:?}") };
        *number
    }

    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Simple(text) => text.as_bytes(),
            Self::Bulk(bytes) => bytes,
            _ => panic!("expected a string, got {self:?}"),
        }
    }

    #[track_caller]
    pub fn text(&self) -> &str {
        str::from_utf8(self.bytes()).expect("UTF-8")
    }

    #[track_caller]
    pub fn error(&self) -> &str {
        let Self::Error(text) = self else { panic!("expected an error, got {self:?}") };
        text
    }

    #[track_caller]
    pub fn items(&self) -> &[Value] {
        match self {
            Self::Array(items) | Self::Push(items) | Self::Map(items) => items,
            _ => panic!("expected an aggregate, got {self:?}"),
        }
    }
}

/// The frame as words, the same in both protocols: `message news hello`, `OK`, `-ERR why`, `3`, `nil`.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Simple(text) => f.write_str(text),
            Self::Error(text) => write!(f, "-{text}"),
            Self::Integer(number) => write!(f, "{number}"),
            Self::Bulk(bytes) => f.write_str(&String::from_utf8_lossy(bytes)),
            Self::Null => f.write_str("nil"),
            Self::Array(items) | Self::Push(items) | Self::Map(items) => {
                for (index, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", if index == 0 { "" } else { " " })?;
                }
                Ok(())
            }
        }
    }
}

/// Short enough for a failure message, whatever the payload.
impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_BYTES: usize = 200;
        match self {
            Self::Bulk(bytes) if bytes.len() > SHOWN_BYTES => {
                write!(f, "\"{}\"... ({} bytes)", bytes[..SHOWN_BYTES].escape_ascii(), bytes.len())
            }
            Self::Bulk(bytes) => write!(f, "\"{}\"", bytes.escape_ascii()),
            Self::Array(items) => write!(f, "{items:?}"),
            Self::Push(items) => write!(f, "push{items:?}"),
            Self::Map(items) => write!(f, "map{items:?}"),
            _ => write!(f, "{self}"),
        }
    }
}
