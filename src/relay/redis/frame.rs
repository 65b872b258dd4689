//! The few RESP2 frames that a subscriber receives, parsed in place.

use crate::broker::upstream::Relayed;
use crate::routing::Kind;

/// Redis's own default. A longer string is taken for a broken stream.
const STRING_BYTES_MAX: usize = 512 * 1024 * 1024;
/// An error may quote a name.
const LINE_BYTES_MAX: usize = 16 * 1024 * 1024;
const NUMBER_DIGITS_MAX: usize = 18;

pub enum Frame<'a> {
    Message(Relayed<'a>),
    Subscribed,
    Unsubscribed,
    Pong,
    Error(&'a [u8]),
}

#[derive(Debug, PartialEq, Eq)]
pub enum NoFrame {
    Incomplete,
    Malformed,
}

/// The first frame of `input`, and what follows it. The cost does not depend on the size of a payload.
pub fn parse(input: &[u8]) -> Result<(Frame<'_>, &[u8]), NoFrame> {
    let mut cursor = Cursor(input);
    let frame = match input.first().ok_or(NoFrame::Incomplete)? {
        b'*' => cursor.array()?,
        b'-' => Frame::Error(&cursor.line()?[1..]),
        b'+' if cursor.line()? == b"+PONG" => Frame::Pong,
        _ => return Err(NoFrame::Malformed),
    };
    Ok((frame, cursor.0))
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn array(&mut self) -> Result<Frame<'a>, NoFrame> {
        Ok(match (self.number(b'*')?, self.string()?) {
            (3, b"message") => self.message(Kind::Channel)?,
            (4, b"pmessage") => self.message(Kind::Pattern)?,
            (3, b"smessage") => self.message(Kind::Shard)?,
            (3, b"subscribe" | b"psubscribe" | b"ssubscribe") => self.confirmation(Frame::Subscribed)?,
            (3, b"unsubscribe" | b"punsubscribe" | b"sunsubscribe") => {
                self.confirmation(Frame::Unsubscribed)?
            }
            (2, b"pong") => self.string().map(|_| Frame::Pong)?,
            _ => return Err(NoFrame::Malformed),
        })
    }

    fn message(&mut self, kind: Kind) -> Result<Frame<'a>, NoFrame> {
        let name = self.string()?;
        let channel = if kind == Kind::Pattern { self.string()? } else { name };
        Ok(Frame::Message(Relayed { kind, name, channel, payload: self.string()? }))
    }

    fn confirmation(&mut self, frame: Frame<'a>) -> Result<Frame<'a>, NoFrame> {
        self.string()?;
        self.number(b':')?;
        Ok(frame)
    }

    fn string(&mut self) -> Result<&'a [u8], NoFrame> {
        let length = self.number(b'$')?;
        if length > STRING_BYTES_MAX {
            return Err(NoFrame::Malformed);
        }
        let (string, rest) = self.0.split_at_checked(length).ok_or(NoFrame::Incomplete)?;
        self.0 = rest;
        self.line_end()?;
        Ok(string)
    }

    fn number(&mut self, marker: u8) -> Result<usize, NoFrame> {
        let (first, rest) = self.0.split_first().ok_or(NoFrame::Incomplete)?;
        let digits = rest.iter().take(NUMBER_DIGITS_MAX).take_while(|byte| byte.is_ascii_digit()).count();
        if *first != marker || (digits == 0 && !rest.is_empty()) {
            return Err(NoFrame::Malformed);
        }
        let number = rest[..digits].iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0'));
        self.0 = &rest[digits..];
        self.line_end()?;
        usize::try_from(number).map_err(|_| NoFrame::Malformed)
    }

    fn line(&mut self) -> Result<&'a [u8], NoFrame> {
        let unended = if self.0.len() > LINE_BYTES_MAX { NoFrame::Malformed } else { NoFrame::Incomplete };
        let (line, rest) = self.0.split_at(memchr::memmem::find(self.0, b"\r\n").ok_or(unended)?);
        self.0 = &rest[2..];
        Ok(line)
    }

    fn line_end(&mut self) -> Result<(), NoFrame> {
        match self.0 {
            [b'\r', b'\n', rest @ ..] => self.0 = rest,
            [] | [b'\r'] => return Err(NoFrame::Incomplete),
            _ => return Err(NoFrame::Malformed),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(frame: &Frame<'_>) -> String {
        match frame {
            Frame::Message(Relayed { kind, name, channel, payload }) => {
                format!(
                    "{kind:?} {} {} {}",
                    name.escape_ascii(),
                    channel.escape_ascii(),
                    payload.escape_ascii()
                )
            }
            Frame::Subscribed => "subscribed".into(),
            Frame::Unsubscribed => "unsubscribed".into(),
            Frame::Pong => "pong".into(),
            Frame::Error(text) => format!("error {}", text.escape_ascii()),
        }
    }

    #[test]
    fn reads_each_frame_only_when_it_is_whole() {
        for (wire, expected) in [
            ("*3\r\n$7\r\nmessage\r\n$1\r\nc\r\n$2\r\n\r\n\r\n", r"Channel c c \r\n"),
            ("*4\r\n$8\r\npmessage\r\n$1\r\n*\r\n$0\r\n\r\n$10\r\n0123456789\r\n", "Pattern *  0123456789"),
            ("*3\r\n$8\r\nsmessage\r\n$1\r\ns\r\n$1\r\nx\r\n", "Shard s s x"),
            ("*3\r\n$10\r\npsubscribe\r\n$1\r\n*\r\n:12\r\n", "subscribed"),
            ("*3\r\n$11\r\nunsubscribe\r\n$1\r\nc\r\n:0\r\n", "unsubscribed"),
            ("*2\r\n$4\r\npong\r\n$0\r\n\r\n", "pong"),
            ("+PONG\r\n", "pong"),
            ("-NOPERM no\r\n", "error NOPERM no"),
        ] {
            for end in 0..wire.len() {
                assert_eq!(
                    parse(&wire.as_bytes()[..end]).err(),
                    Some(NoFrame::Incomplete),
                    "{wire:?} to {end}"
                );
            }
            let input = format!("{wire}*next");
            let (frame, rest) = parse(input.as_bytes()).unwrap();
            assert_eq!((describe(&frame).as_str(), rest), (expected, &b"*next"[..]));
        }
    }

    #[test]
    fn rejects_what_no_subscriber_is_sent() {
        for wire in [
            "HTTP/1.1 400",
            "+OK\r\n",
            "*-1\r\n",
            "*4\r\n$7\r\nmessage\r\n",
            "*3\r\n$7\r\nmessage\r\n$1\r\ncc\r\n",
            "*3\r\n$7\r\nmessage\r\n$999999999999\r\n",
            "*3\r\n$7\r\nmessage\r\n$99999999999999999999999\r\n",
        ] {
            assert_eq!(parse(wire.as_bytes()).err(), Some(NoFrame::Malformed), "{wire:?}");
        }
    }
}
