//! RESP2 frames that carry ids. A kept message has its id as one more element, and a last value has
//! the word `last` after that. Any other message is as in RESP2.

use super::frame::{Frame, Via, put_bulk, put_header, take_bulk};
use super::{Id, Tag};

pub(super) fn encode(frame: Frame<'_>, tag: Tag, out: &mut Vec<u8>) {
    // Every frame has fewer than ten elements, so their count is one digit.
    let count_at = out.len() + 1;
    frame.encode(out);
    if let Tag::Id(id) | Tag::LastValue(id) = tag {
        out[count_at] += 1;
        put_header(out, b'$', id.written_len());
        id.write(out);
        out.extend_from_slice(b"\r\n");
    }
    if let Tag::LastValue(_) = tag {
        out[count_at] += 1;
        put_bulk(out, b"last");
    }
}

/// Decodes the first of `frames`, and gives its length. Returns `None` if it is not all there. The
/// bytes must come from this encoding.
pub fn decode(frames: &[u8]) -> Option<(Frame<'_>, Tag, usize)> {
    let (frame, len) = Frame::decode(frames)?;
    let plain_count = if matches!(frame.via, Via::Pattern(_)) { b'4' } else { b'3' };
    if frames[1] == plain_count {
        return Some((frame, Tag::None, len));
    }
    let (id, mut rest) = take_bulk(&frames[len..])?;
    let mut tag = Tag::Id(Id::parse(id)?);
    if frames[1] == plain_count + 2 {
        rest = take_bulk(rest)?.1;
        tag = Tag::LastValue(Id::parse(id)?);
    }
    Some((frame, tag, frames.len() - rest.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_decode_to_what_was_encoded_and_not_before_they_are_whole() {
        let id = Id { epoch: 7_305_512_984_410, number: 41 };
        for via in [Via::Channel, Via::Shard, Via::Pattern(b"*")] {
            for tag in [Tag::None, Tag::Id(id), Tag::LastValue(id)] {
                let (frame, mut bytes) = (Frame { via, channel: b"c", payload: b"\r\n" }, Vec::new());
                encode(frame, tag, &mut bytes);
                assert_eq!(decode(&bytes), Some((frame, tag, bytes.len())));
                assert!((0..bytes.len()).all(|cut| decode(&bytes[..cut]).is_none()));
            }
        }
    }
}
