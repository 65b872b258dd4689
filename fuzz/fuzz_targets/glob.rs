//! The matcher agrees with a table that tries every position, and the index agrees with the matcher.
//! The input is a channel and patterns, one on each line.
#![no_main]

use std::collections::BTreeSet;

use fanwire::internals::{Budget, PatternIndex, Slot, glob_matches};

/// The length of the pattern's first token.
fn token_len(pattern: &[u8]) -> usize {
    let mut class = match pattern {
        [b'\\', _, ..] => return 2,
        [b'[', b'^', class @ ..] | [b'[', class @ ..] => class,
        _ => return 1,
    };
    loop {
        class = match class {
            [] => return pattern.len(),
            [b']', rest @ ..] => return pattern.len() - rest.len(),
            [b'\\', _, rest @ ..] | [_, b'-', _, rest @ ..] | [_, rest @ ..] => rest,
        };
    }
}

/// Leaves only single tokens to the matcher, so that none of its shortcuts for stars is used.
fn matches_by_table(mut pattern: &[u8], text: &[u8]) -> bool {
    if text.is_empty() {
        return pattern.is_empty();
    }
    let mut reached = vec![false; text.len() + 1];
    reached[0] = true;
    while !pattern.is_empty() {
        let token;
        (token, pattern) = pattern.split_at(token_len(pattern));
        if token == b"*" {
            (0..text.len()).for_each(|at| reached[at + 1] |= reached[at]);
        } else {
            (0..text.len())
                .rev()
                .for_each(|at| reached[at + 1] = reached[at] && glob_matches(token, &text[at..=at]));
            reached[0] = false;
        }
    }
    reached[text.len()]
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut lines = data.split(|&byte| byte == b'\n');
    let channel = lines.next().unwrap_or_default();
    let mut patterns: BTreeSet<&[u8]> = lines.collect();
    let (mut index, slot) = (PatternIndex::default(), Slot::new(0, 0));
    for pattern in &patterns {
        assert_eq!(glob_matches(pattern, channel), matches_by_table(pattern, channel));
        index.join(&(*pattern).into(), slot);
    }
    // Leaving merges nodes of the trie.
    for pattern in patterns.clone().into_iter().step_by(3) {
        index.leave(pattern, slot);
        patterns.remove(pattern);
    }
    let mut found = Vec::new();
    let mut budget = Budget::UNLIMITED;
    assert_eq!(index.for_each_match(channel, &mut budget, |pattern, _| found.push(&**pattern)), Ok(()));
    found.sort_unstable();
    assert!(found.into_iter().eq(patterns.into_iter().filter(|pattern| glob_matches(pattern, channel))));
});
