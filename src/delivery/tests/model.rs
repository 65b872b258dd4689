//! What a subscriber should receive, as a plain list.

use std::rc::Rc;

use crate::protocol::Encoding;

pub struct Expected {
    pub bytes: Rc<[u8]>,
    /// For a message that may be dropped, the encoding of the notice that must then take its place.
    pub notice: Option<Encoding>,
}

/// How far the received bytes go.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// The messages that notices stood for.
    pub lost: usize,
    /// What was neither received nor announced as lost.
    pub outstanding: usize,
}

/// Panics unless `received` is the start of `expected`, with an exact notice in each gap.
pub fn compare(mut received: &[u8], mut expected: &[Expected], context: &str) -> Verdict {
    let mut lost = 0;
    while let Some(next) = expected.first() {
        if let Some(rest) = received.strip_prefix(&*next.bytes) {
            received = rest;
            expected = &expected[1..];
            continue;
        }
        let mut is_cut_short = next.bytes.starts_with(received);
        let droppable =
            expected.iter().take_while(|later| later.notice.is_some() && later.notice == next.notice);
        let gap = (1..).zip(droppable).find_map(|(count, _)| {
            let mut notice = Vec::new();
            next.notice?.encode_loss(Some(count as u64), &mut notice);
            is_cut_short |= notice.starts_with(received);
            Some((count, received.strip_prefix(&notice[..])?))
        });
        let Some((count, rest)) = gap else {
            let start = |bytes: &[u8]| bytes[..bytes.len().min(80)].escape_ascii().to_string();
            assert!(is_cut_short, "{context}: got {}, not {}", start(received), start(&next.bytes));
            return Verdict { lost, outstanding: expected.len() };
        };
        received = rest;
        expected = &expected[count..];
        lost += count;
    }
    assert!(received.is_empty(), "{context}: {} bytes too many", received.len());
    Verdict { lost, outstanding: 0 }
}
