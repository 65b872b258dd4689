//! Frames of one fixed size: a template with holes for the channel's number and a stamp.

use std::ops::Range;

use crate::client::Dialect;
use crate::workload::Workload;

pub const STAMP_BYTES: usize = 16;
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

/// The start of every payload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// When the message was due to be sent. Rises strictly for each publisher.
    pub scheduled_nanos: u64,
    pub publisher: u16,
    /// Counts this publisher's messages to this channel, in 48 bits.
    pub sequence: u64,
}

pub struct Template {
    bytes: Vec<u8>,
    digit_offsets: Vec<usize>,
    stamp_offset: usize,
    constant_parts: Vec<Range<usize>>,
}

impl Template {
    pub fn publish(dialect: Dialect, workload: &Workload) -> Self {
        Self::new(dialect.publish(&channel_name(HOLE), &filler(workload)), workload)
    }

    pub fn delivery(dialect: Dialect, workload: &Workload) -> Self {
        let pattern = workload.patterns.then(|| pattern_name(HOLE));
        Self::new(
            dialect.delivery(pattern.as_deref(), &channel_name(HOLE), HOLE, &filler(workload)),
            workload,
        )
    }

    fn new(bytes: Vec<u8>, workload: &Workload) -> Self {
        let stamp_offset = bytes.len() - "\r\n".len() - workload.payload_bytes;
        let digit_offsets: Vec<usize> = memchr::memmem::find_iter(&bytes[..stamp_offset], HOLE).collect();
        let starts = [0].into_iter().chain(digit_offsets.iter().map(|offset| offset + DIGITS));
        let ends = digit_offsets.iter().copied().chain([stamp_offset]);
        let mut constant_parts: Vec<_> = starts.zip(ends).map(|(start, end)| start..end).collect();
        constant_parts.push(stamp_offset + STAMP_BYTES..bytes.len());
        Self { bytes, digit_offsets, stamp_offset, constant_parts }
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
        let packed = u128::from(stamp.scheduled_nanos) << 64
            | u128::from(stamp.sequence << 16 | u64::from(stamp.publisher));
        frame[self.stamp_offset..][..STAMP_BYTES].copy_from_slice(&packed.to_le_bytes());
    }

    /// Reads the frame at the start of `bytes`, if it is whole and every byte outside the holes is right.
    pub fn read(&self, bytes: &[u8]) -> Option<(u32, Stamp)> {
        let frame = bytes.get(..self.bytes.len())?;
        let digits_at = |offset: usize| frame[offset..].first_chunk::<DIGITS>();
        let digits = digits_at(self.digit_offsets[0])?;
        let intact = self.constant_parts.iter().all(|part| frame[part.clone()] == self.bytes[part.clone()])
            && digits.iter().all(u8::is_ascii_digit)
            && self.digit_offsets[1..].iter().all(|&offset| digits_at(offset) == Some(digits));
        if !intact {
            return None;
        }
        let channel = digits.iter().fold(0, |number, digit| number * 10 + u32::from(digit - b'0'));
        let packed = u128::from_le_bytes(*frame[self.stamp_offset..].first_chunk()?);
        let stamp = Stamp {
            scheduled_nanos: (packed >> 64) as u64,
            publisher: packed as u16,
            sequence: packed as u64 >> 16,
        };
        Some((channel, stamp))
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
        for dialect in [Dialect::Resp2, Dialect::Resp3, Dialect::Nats] {
            for patterns in [false, true] {
                let template = Template::delivery(dialect, &Workload { patterns, ..Workload::BROADCAST });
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
