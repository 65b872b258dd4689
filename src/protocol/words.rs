//! Redis's quoting rules, shared by inline commands and configuration files.

/// A quote was left open, or text follows a closing quote.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("unbalanced quotes")]
pub struct UnbalancedQuotes;

/// Splits a line into words. As in Redis, a NUL byte ends the line.
pub fn split_words(line: &[u8]) -> Result<Vec<Vec<u8>>, UnbalancedQuotes> {
    let mut rest = &line[..memchr::memchr(0, line).unwrap_or(line.len())];
    let mut words = Vec::new();
    while let Some(start) = rest.iter().position(|&byte| !is_space(byte)) {
        let mut word = Vec::new();
        rest = read_word(&rest[start..], &mut word)?;
        words.push(word);
    }
    Ok(words)
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

fn read_word<'a>(mut rest: &'a [u8], word: &mut Vec<u8>) -> Result<&'a [u8], UnbalancedQuotes> {
    loop {
        match rest {
            [] | [b' ' | b'\n' | b'\r' | b'\t', ..] => return Ok(rest),
            [quote @ (b'"' | b'\''), tail @ ..] => {
                let after = read_quoted(*quote, tail, word)?;
                return if after.first().is_none_or(|&byte| is_space(byte)) {
                    Ok(after)
                } else {
                    Err(UnbalancedQuotes)
                };
            }
            [byte, tail @ ..] => {
                word.push(*byte);
                rest = tail;
            }
        }
    }
}

fn read_quoted<'a>(quote: u8, mut rest: &'a [u8], word: &mut Vec<u8>) -> Result<&'a [u8], UnbalancedQuotes> {
    loop {
        let (byte, tail) = match (quote, rest) {
            (_, []) => return Err(UnbalancedQuotes),
            (b'"', [b'\\', b'x', high, low, tail @ ..])
                if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
            {
                (hex_value(*high) << 4 | hex_value(*low), tail)
            }
            (b'"', [b'\\', escaped, tail @ ..]) => (unescape(*escaped), tail),
            (b'\'', [b'\\', b'\'', tail @ ..]) => (b'\'', tail),
            (_, [byte, tail @ ..]) if *byte == quote => return Ok(tail),
            (_, [byte, tail @ ..]) => (*byte, tail),
        };
        word.push(byte);
        rest = tail;
    }
}

fn hex_value(digit: u8) -> u8 {
    if digit.is_ascii_digit() { digit - b'0' } else { digit.to_ascii_lowercase() - b'a' + 10 }
}

fn unescape(letter: u8) -> u8 {
    match letter {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_group_and_escape() {
        let words = split_words(br#"  a "b \x41\n" 'c\'\n' d"e f" "" "#).unwrap();
        assert_eq!(words, [&b"a"[..], b"b A\n", b"c'\\n", b"de f", b""]);
    }

    #[test]
    fn broken_quotes_are_refused() {
        for line in [&b"\"a"[..], b"'a", b"\"a\"b", b"\"a\\"] {
            assert_eq!(split_words(line), Err(UnbalancedQuotes));
        }
    }
}
