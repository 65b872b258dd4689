//! Frames of one fixed size: a template with holes for the channel's number and a stamp.

use std::ops::Range;

use super::sender::Sender;
use crate::client::{Dialect, command, web};
use crate::kind::Kind;
use crate::workload::{Via, Workload};

const DIGITS: usize = 5;
const HOLE: &str = "#####";

fn channel_name(digits: &str) -> String {
    format!("room.{digits}.x")
}

fn pattern_name(digits: &str) -> String {
    format!("room.{digits}.*")
}

/// The name of the channel with this number.
pub fn channel(number: u32) -> String {
    channel_name(&format!("{number:05}"))
}

/// The request that subscribes to a channel, or to a pattern that matches it alone.
pub fn subscription(dialect: Dialect, channel: u32, pattern: bool) -> Vec<u8> {
    let digits = format!("{channel:05}");
    let name = if pattern { pattern_name(&digits) } else { channel_name(&digits) };
    dialect.subscribe(&name, &digits, pattern)
}

/// The path and query that subscribe to these channels on the web.
pub fn web_subscription(channels: &[u32], pattern: bool) -> String {
    let parameter = |&number: &u32| match pattern {
        true => format!("pattern={}", pattern_name(&format!("{number:05}"))),
        false => format!("channel={}", channel(number)),
    };
    format!("/subscribe?{}", channels.iter().map(parameter).collect::<Vec<_>>().join("&"))
}

/// The start of every payload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// When the message was due to be sent. Rises strictly for each publisher.
    pub scheduled_nanos: u64,
    pub publisher: u16,
    /// Counts this publisher's messages to this channel, in 48 bits.
    pub sequence: u64,
}

impl Stamp {
    /// The last message to each channel, for subscribers that cannot ping. No publisher has this number.
    pub const FAREWELL: Self = Self { scheduled_nanos: 0, publisher: u16::MAX, sequence: 0 };
}

#[derive(Clone, Copy, PartialEq)]
pub enum StampForm {
    Binary,
    /// For the web, where a payload is text: a letter from `@` to `O` for each four bits.
    Letters,
}

impl StampForm {
    const LOW_BITS: u128 = u128::from_ne_bytes([0x0f; 16]);
    const LETTER_BITS: u128 = u128::from_ne_bytes([b'@'; 16]);

    pub fn of(workload: &Workload) -> Self {
        if workload.via.is_web() { Self::Letters } else { Self::Binary }
    }

    pub fn bytes(self) -> usize {
        if self == Self::Letters { 32 } else { 16 }
    }

    fn write(self, stamp: Stamp, out: &mut [u8]) {
        let packed = u128::from(stamp.scheduled_nanos) << 64
            | u128::from(stamp.sequence << 16 | u64::from(stamp.publisher));
        let mut put = |offset: usize, word: u128| out[offset..][..16].copy_from_slice(&word.to_le_bytes());
        match self {
            Self::Binary => put(0, packed),
            Self::Letters => {
                put(0, packed & Self::LOW_BITS | Self::LETTER_BITS);
                put(16, packed >> 4 & Self::LOW_BITS | Self::LETTER_BITS);
            }
        }
    }

    fn read(self, bytes: &[u8]) -> Option<Stamp> {
        let word = |offset: usize| bytes[offset..].first_chunk().map(|&word| u128::from_le_bytes(word));
        let half =
            |offset| Some(word(offset)? ^ Self::LETTER_BITS).filter(|half| half & !Self::LOW_BITS == 0);
        let packed = match self {
            Self::Binary => word(0)?,
            Self::Letters => half(0)? | half(16)? << 4,
        };
        Some(Stamp {
            scheduled_nanos: (packed >> 64) as u64,
            publisher: packed as u16,
            sequence: packed as u64 >> 16,
        })
    }
}

pub struct Template {
    bytes: Vec<u8>,
    /// Empty if the frame does not name its channel, which then reads as the first.
    digit_offsets: Vec<usize>,
    stamp_offset: usize,
    stamp_form: StampForm,
    constant_parts: Vec<Range<usize>>,
}

impl Template {
    pub fn publish(sender: Sender, workload: &Workload) -> Self {
        Self::new(workload, |payload| sender.request(&channel_name(HOLE), payload))
    }

    /// A message as its subscriber receives it, or an entry of a stream from its field on.
    pub fn delivery(kind: Kind, dialect: Dialect, workload: &Workload) -> Self {
        let (channel, pattern) = (channel_name(HOLE), workload.patterns.then(|| pattern_name(HOLE)));
        Self::new(workload, |payload| match workload.via {
            Via::Subscribe => dialect.delivery(pattern.as_deref(), &channel, HOLE, payload),
            Via::Xread => command(&[b"data", payload]),
            via if kind.is_web_peer() => web::delivery(via, payload),
            via => {
                let pattern = pattern.map_or(String::new(), |pattern| format!(r#","pattern":"{pattern}""#));
                let head = format!(r#"{{"type":"message","channel":"{channel}","data":""#);
                web::delivery(via, &[head.as_bytes(), payload, b"\"", pattern.as_bytes(), b"}"].concat())
            }
        })
    }

    fn new(workload: &Workload, frame: impl FnOnce(&[u8]) -> Vec<u8>) -> Self {
        let payload = filler(workload);
        let (bytes, stamp_form) = (frame(&payload), StampForm::of(workload));
        let stamp_offset =
            memchr::memmem::find(&bytes, &payload[..stamp_form.bytes()]).expect("a frame holds its payload");
        let digit_offsets: Vec<usize> = memchr::memmem::find_iter(&bytes, HOLE).collect();
        let mut holes: Vec<_> = digit_offsets.iter().map(|&offset| offset..offset + DIGITS).collect();
        holes.push(stamp_offset..stamp_offset + stamp_form.bytes());
        holes.sort_by_key(|hole| hole.start);
        let starts = [0].into_iter().chain(holes.iter().map(|hole| hole.end));
        let ends = holes.iter().map(|hole| hole.start).chain([bytes.len()]);
        let constant_parts = starts.zip(ends).map(|(start, end)| start..end).collect();
        Self { bytes, digit_offsets, stamp_offset, stamp_form, constant_parts }
    }

    pub fn frame_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn write(&self, out: &mut Vec<u8>, channel: u32, stamp: Stamp) {
        let start = out.len();
        out.extend_from_slice(&self.bytes);
        let frame = &mut out[start..];
        let digits = [10_000, 1_000, 100, 10, 1].map(|unit| b'0' + (channel / unit % 10) as u8);
        for &offset in &self.digit_offsets {
            frame[offset..][..DIGITS].copy_from_slice(&digits);
        }
        self.stamp_form.write(stamp, &mut frame[self.stamp_offset..]);
    }

    /// Reads the frame at the start of `bytes`, if it is whole and every byte outside the holes is right.
    pub fn read(&self, bytes: &[u8]) -> Option<(u32, Stamp)> {
        let frame = bytes.get(..self.bytes.len())?;
        let digits_at = |offset: usize| frame[offset..].first_chunk::<DIGITS>();
        let digits = self.digit_offsets.first().map_or(Some(b"00000"), |&offset| digits_at(offset))?;
        let intact = self.constant_parts.iter().all(|part| frame[part.clone()] == self.bytes[part.clone()])
            && digits.iter().all(u8::is_ascii_digit)
            && self.digit_offsets.iter().skip(1).all(|&offset| digits_at(offset) == Some(digits));
        if !intact {
            return None;
        }
        let channel = digits.iter().fold(0, |number, digit| number * 10 + u32::from(digit - b'0'));
        Some((channel, self.stamp_form.read(&frame[self.stamp_offset..])?))
    }
}

/// The alphabet, over and over, so that bytes out of place show.
fn filler(workload: &Workload) -> Vec<u8> {
    (b'a'..=b'z').cycle().take(workload.payload_bytes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_reads_back_and_no_changed_byte_goes_unnoticed() {
        let stamp = Stamp { scheduled_nanos: u64::MAX - 1, publisher: 513, sequence: (1 << 48) - 2 };
        let subscribed =
            [Dialect::Resp2, Dialect::Resp3, Dialect::Nats].map(|dialect| (dialect, Via::Subscribe));
        let web = [Via::Websocket, Via::Events].map(|via| (Dialect::Resp2, via));
        for (dialect, via) in subscribed.into_iter().chain(web) {
            for patterns in [false, true] {
                let workload = Workload { patterns, via, ..Workload::BROADCAST };
                let template = Template::delivery(Kind::Fanwire, dialect, &workload);
                let mut frame = Vec::new();
                template.write(&mut frame, 90_042, stamp);
                assert_eq!(template.read(&frame), Some((90_042, stamp)));
                assert_eq!(template.read(&frame[..frame.len() - 1]), None);
                for index in 0..frame.len() {
                    let mut damaged = frame.clone();
                    damaged[index] ^= 1;
                    assert_ne!(template.read(&damaged), Some((90_042, stamp)), "{dialect:?} byte {index}");
                }
            }
        }
    }
}
