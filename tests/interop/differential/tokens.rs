//! Cuts a server's output into tokens and hides the differences that mean nothing.
//!
//! Tokens are flat, not nested frames, because Redis itself sends arrays of the wrong length when
//! a transaction subscribes or turns replies off.

/// Starts every message, which tells messages from channel names.
pub const PAYLOAD_MARK: char = '#';

/// One line of RESP, with its body if it begins a bulk string.
pub type Token<'a> = &'a [u8];

/// The whole tokens that `bytes` starts with.
pub fn split(mut bytes: &[u8]) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    while let Some(line) = bytes.windows(2).position(|pair| pair == b"\r\n") {
        let body = number(&bytes[..line + 2], b"$=").map_or(0, |length| length + 2);
        let Some((token, rest)) = bytes.split_at_checked(line + 2 + body) else { break };
        tokens.push(token);
        bytes = rest;
    }
    tokens
}

/// The number in a line whose type is one of `kinds`.
fn number(line: &[u8], kinds: &[u8]) -> Option<usize> {
    let (_, digits) = line.split_first().filter(|(kind, _)| kinds.contains(kind))?;
    str::from_utf8(digits).ok()?.strip_suffix("\r\n")?.parse().ok()
}

fn bulk(token: Token<'_>) -> Option<&[u8]> {
    let line = token.strip_prefix(b"$")?.iter().position(|&byte| byte == b'\n')?;
    token[line + 2..].strip_suffix(b"\r\n")
}

/// The elements of the array or push that `tokens` starts with, taking one token for each.
fn elements<'a, 'b>(tokens: &'a [Token<'b>]) -> Option<&'a [Token<'b>]> {
    tokens.get(1..=number(tokens.first()?, b"*>")?)
}

/// Redis's output, with the built-in module taken out of each reply to `HELLO`.
pub fn without_modules(bytes: &[u8]) -> Vec<u8> {
    /// The list's header, the module's header, and four names and values.
    const LIST_TOKENS: usize = 10;
    let mut tokens = split(bytes);
    while let Some(at) = tokens.windows(2).position(|pair| pair == [&b"$7\r\nmodules\r\n"[..], b"*1\r\n"]) {
        tokens.splice(at + 1..=at + LIST_TOKENS, [&b"*0\r\n"[..]]);
    }
    tokens.concat()
}

/// `bytes`, with ids and versions masked, and with what Redis keeps in hash tables sorted.
pub fn normalise(bytes: &[u8]) -> Vec<u8> {
    let mut tokens = split(bytes);
    let incomplete = &bytes[tokens.iter().map(|token| token.len()).sum()..];
    for at in 0..tokens.len() {
        let rest = &mut tokens[at..];
        mask_hello(rest);
        sort_channel_list(rest);
        sort_pattern_matches(rest);
        sort_bare_unsubscribe(rest);
    }
    [&tokens.concat(), incomplete].concat()
}

fn mask_hello(tokens: &mut [Token<'_>]) {
    if let [first, _, version_name, version, _, _, id_name, id, ..] = tokens
        && [*first, *version_name, *id_name].map(bulk) == [&b"server"[..], b"version", b"id"].map(Some)
        && bulk(version).is_some()
        && number(id, b":").is_some()
    {
        *version = b"$7\r\nVERSION\r\n";
        *id = b":ID\r\n";
    }
}

/// The reply to `PUBSUB CHANNELS` is the only array of strings without a message or a pong in it.
fn sort_channel_list(tokens: &mut [Token<'_>]) {
    let is_channel = |name: &[u8]| !name.starts_with(&[PAYLOAD_MARK as u8]) && name != b"pong";
    if let Some(names) = elements(tokens)
        && names.iter().all(|name| bulk(name).is_some_and(is_channel))
    {
        let count = names.len();
        tokens[1..=count].sort();
    }
}

/// One message reaches a connection's patterns in any order.
fn sort_pattern_matches(tokens: &mut [Token<'_>]) {
    let Some(&[kind, _, channel, message]) = elements(tokens) else { return };
    if bulk(kind) == Some(b"pmessage") {
        sort_names(tokens, 5, |_, frame| [frame[1], frame[3], frame[4]] == [kind, channel, message]);
    }
}

/// An unsubscribe without arguments names the subscriptions in any order while it counts down.
fn sort_bare_unsubscribe(tokens: &mut [Token<'_>]) {
    let Some(&[kind, _, count]) = elements(tokens) else { return };
    if bulk(kind).is_some_and(|kind| kind.ends_with(b"unsubscribe"))
        && let Some(count) = number(count, b":")
    {
        sort_names(tokens, 4, |index, frame| {
            frame[1] == kind && number(frame[3], b":").map(|left| left + index) == Some(count)
        });
    }
}

/// Sorts the names, which are the third token, across the leading frames that are `in_run`.
fn sort_names<'a>(tokens: &mut [Token<'a>], width: usize, in_run: impl Fn(usize, &[Token<'a>]) -> bool) {
    let run = tokens.chunks_exact(width).enumerate().take_while(|(index, frame)| in_run(*index, frame));
    let mut names: Vec<_> = run.map(|(_, frame)| frame[2]).collect();
    names.sort();
    for (frame, name) in tokens.chunks_exact_mut(width).zip(names) {
        frame[2] = name;
    }
}

#[cfg(test)]
mod tests {
    use super::normalise;
    use crate::support::encode;

    fn same_when_swapped(first: &[&str], second: &[&str]) -> bool {
        let (first, second) = (encode(first), encode(second));
        normalise(&[&first[..], &second].concat()) == normalise(&[second, first].concat())
    }

    #[test]
    fn only_the_patterns_of_one_message_may_be_swapped() {
        assert!(same_when_swapped(&["pmessage", "*", "a", "#1"], &["pmessage", "?", "a", "#1"]));
        assert!(!same_when_swapped(&["pmessage", "*", "a", "#1"], &["pmessage", "*", "a", "#2"]));
        assert!(!same_when_swapped(&["message", "a", "#1"], &["pmessage", "*", "a", "#1"]));
    }

    #[test]
    fn channel_lists_are_sorted_and_messages_are_not() {
        assert_eq!(normalise(&encode(["b", "a"])), encode(["a", "b"]));
        assert_eq!(normalise(&encode(["message", "a", "#1"])), encode(["message", "a", "#1"]));
    }
}
