//! Splits a client's input into requests. Arguments borrow from the input, so a declared length
//! allocates nothing.

use smallvec::SmallVec;

use super::split_words;

/// Redis's bound on an inline request, and on the line that declares a length.
const LINE_BYTES_MAX: usize = 64 * 1024;

/// Redis's bounds for a client that has not authenticated.
const UNAUTHENTICATED_ARGS_MAX: i64 = 10;
const UNAUTHENTICATED_BULK_BYTES_MAX: usize = 16 * 1024;

/// Listing more words than this takes time and memory that the caller must first agree to.
const LISTED_WORDS_MAX: i64 = 4096;

/// The words of one request, the command's name first.
pub type Args<'a> = SmallVec<[&'a [u8]; 4]>;

/// How large a request may be.
#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    pub bulk_bytes_max: usize,
    pub request_bytes_max: usize,
    pub authenticated: bool,
}

/// Input that cannot be a request. The connection is answered with this text and closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("too big inline request")]
    InlineTooBig,
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
    #[error("too big mbulk count string")]
    CountLineTooBig,
    #[error("too big bulk count string")]
    LengthLineTooBig,
    #[error("invalid multibulk length")]
    InvalidCount,
    #[error("invalid bulk length")]
    InvalidLength,
    #[error("unauthenticated multibulk length")]
    UnauthenticatedCount,
    #[error("unauthenticated bulk length")]
    UnauthenticatedLength,
    #[error("expected '$', got '{}'", char::from(*.0))]
    ExpectedBulk(u8),
    #[error("request is larger than client-query-buffer-limit")]
    RequestTooBig,
}

impl ProtocolError {
    /// The error reply's text. Redis repeats an unexpected byte as it is, not as a character.
    pub fn reply_text(self) -> Vec<u8> {
        let detail = match self {
            Self::ExpectedBulk(byte) => [&b"expected '$', got '"[..], &[byte], b"'"].concat(),
            other => other.to_string().into_bytes(),
        };
        [&b"ERR Protocol error: "[..], &detail].concat()
    }
}

/// What stands at the start of the input. A request may have no words, and then gets no reply.
#[derive(Debug, PartialEq, Eq)]
pub enum Parsed {
    /// An array of `len` bytes, whose words are in the caller's [`Args`].
    Array {
        len: usize,
    },
    /// A line of `len` bytes.
    Inline {
        words: Vec<Vec<u8>>,
        len: usize,
    },
    /// An array of `len` bytes with very many words, which are not listed yet. The next call lists them.
    Long {
        words: usize,
        len: usize,
    },
    Incomplete,
}

/// Remembers how much of an incomplete array was checked, so that a request which arrives in many
/// reads costs linear time.
#[derive(Debug, Default)]
pub struct Parser {
    checked_bytes: usize,
    args_left: usize,
    long_array: LongArray,
}

/// How far the parser is with an array that has more than [`LISTED_WORDS_MAX`] words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum LongArray {
    #[default]
    Unchecked,
    /// It is all there.
    Whole,
    /// The caller has been told of its size.
    Reported,
}

impl Parser {
    /// Parses the request at the start of `input`. After [`Parsed::Incomplete`], the next call must
    /// start at the same request. After a long one, a new parser must take the next.
    #[inline]
    pub fn parse<'a>(
        &mut self,
        input: &'a [u8],
        limits: &RequestLimits,
        args: &mut Args<'a>,
    ) -> Result<Parsed, ProtocolError> {
        match input.first() {
            None => return Ok(Parsed::Incomplete),
            Some(b'*') => {}
            Some(_) => return parse_inline(input),
        }
        let was_resumed = self.args_left > 0;
        if was_resumed && !self.read_bulks(input, limits, |_| {})? {
            return Ok(Parsed::Incomplete);
        }
        let Some((count, header_len)) = read_length(input, ProtocolError::CountLineTooBig)? else {
            return Ok(Parsed::Incomplete);
        };
        let count = count.filter(|&count| count <= i64::from(i32::MAX)).ok_or(ProtocolError::InvalidCount)?;
        if count > UNAUTHENTICATED_ARGS_MAX && !limits.authenticated {
            return Err(ProtocolError::UnauthenticatedCount);
        }
        let words = usize::try_from(count).unwrap_or(0);
        if count > LISTED_WORDS_MAX && self.long_array != LongArray::Reported {
            if !was_resumed && self.long_array == LongArray::Unchecked {
                self.checked_bytes = header_len;
                self.args_left = words;
                if !self.read_bulks(input, limits, |_| {})? {
                    return Ok(Parsed::Incomplete);
                }
            }
            self.long_array = LongArray::Reported;
            return Ok(Parsed::Long { words, len: self.checked_bytes });
        }
        self.checked_bytes = header_len;
        self.args_left = words;
        args.clear();
        Ok(if self.read_bulks(input, limits, |arg| args.push(arg))? {
            Parsed::Array { len: self.checked_bytes }
        } else {
            Parsed::Incomplete
        })
    }

    /// Says that the next call is for the same request again, and is to report its size again.
    pub fn offer_again(&mut self) {
        if self.long_array == LongArray::Reported {
            self.long_array = LongArray::Whole;
        }
    }

    /// Reads as many of the remaining bulk strings as have arrived. Returns whether that was all.
    #[inline(always)]
    fn read_bulks<'a>(
        &mut self,
        input: &'a [u8],
        limits: &RequestLimits,
        mut found: impl FnMut(&'a [u8]),
    ) -> Result<bool, ProtocolError> {
        while self.args_left > 0 {
            let rest = &input[self.checked_bytes..];
            let Some((len, header_len)) = read_length(rest, ProtocolError::LengthLineTooBig)? else {
                return Ok(false);
            };
            if rest[0] != b'$' {
                return Err(ProtocolError::ExpectedBulk(rest[0]));
            }
            let len = len
                .and_then(|len| usize::try_from(len).ok())
                .filter(|&len| len <= limits.bulk_bytes_max)
                .ok_or(ProtocolError::InvalidLength)?;
            if len > UNAUTHENTICATED_BULK_BYTES_MAX && !limits.authenticated {
                return Err(ProtocolError::UnauthenticatedLength);
            }
            // Like Redis, skip the two bytes after the string without looking at them.
            let whole_len = len.saturating_add(header_len + 2);
            if whole_len.saturating_add(self.checked_bytes) > limits.request_bytes_max {
                return Err(ProtocolError::RequestTooBig);
            }
            if rest.len() < whole_len {
                return Ok(false);
            }
            found(&rest[header_len..header_len + len]);
            self.checked_bytes += whole_len;
            self.args_left -= 1;
        }
        Ok(true)
    }
}

/// Reads a line such as `$12\r\n`. Returns its number, if it is one, and the line's length.
#[inline(always)]
fn read_length(input: &[u8], too_big: ProtocolError) -> Result<Option<(Option<i64>, usize)>, ProtocolError> {
    let digit = |byte: u8| i64::from(byte - b'0');
    match *input {
        [b'*' | b'$', ones @ b'0'..=b'9', b'\r', _, ..] => Ok(Some((Some(digit(ones)), 4))),
        [b'*' | b'$', tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', _, ..] => {
            Ok(Some((Some(digit(tens) * 10 + digit(ones)), 5)))
        }
        _ => match memchr::memchr(b'\r', input) {
            Some(end) if end + 2 <= input.len() => {
                Ok(Some((input.get(1..end).and_then(parse_integer), end + 2)))
            }
            None if input.len() > LINE_BYTES_MAX => Err(too_big),
            _ => Ok(None),
        },
    }
}

fn parse_inline(input: &[u8]) -> Result<Parsed, ProtocolError> {
    // Redis looks for the line's end as in a C string, so it never finds one behind a NUL.
    match memchr::memchr2(b'\n', 0, input).filter(|&end| input[end] == b'\n') {
        Some(end) => {
            let line = input[..end].strip_suffix(b"\r").unwrap_or(&input[..end]);
            let words = split_words(line).map_err(|_| ProtocolError::UnbalancedQuotes)?;
            Ok(Parsed::Inline { words, len: end + 1 })
        }
        None if input.len() > LINE_BYTES_MAX => Err(ProtocolError::InlineTooBig),
        None => Ok(Parsed::Incomplete),
    }
}

/// Parses an integer as strictly as Redis does: no plus sign, leading zero, space or `-0`.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    match text {
        b"0" => Some(0),
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => std::str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: RequestLimits =
        RequestLimits { bulk_bytes_max: 1000, request_bytes_max: 2000, authenticated: true };

    type Outcome = (Vec<Vec<Vec<u8>>>, Option<ProtocolError>);

    /// Parses `input` as it arrives in pieces that end at `cuts`.
    fn parse_in_pieces(input: &[u8], cuts: &[usize], limits: &RequestLimits) -> Outcome {
        let (mut parser, mut requests, mut start) = (Parser::default(), Vec::new(), 0);
        for &end in cuts.iter().chain([&input.len()]) {
            loop {
                let mut args = Args::new();
                let (words, len) = match parser.parse(&input[start..end], limits, &mut args) {
                    Ok(Parsed::Array { len }) => (args.iter().map(|arg| arg.to_vec()).collect(), len),
                    Ok(Parsed::Inline { words, len }) => (words, len),
                    Ok(Parsed::Long { .. }) => continue,
                    Ok(Parsed::Incomplete) => break,
                    Err(error) => return (requests, Some(error)),
                };
                requests.push(words);
                start += len;
            }
        }
        (requests, None)
    }

    #[test]
    fn a_long_array_is_reported_before_its_words_are_listed_each_time_it_is_offered() {
        let words = LISTED_WORDS_MAX as usize + 1;
        let input = [format!("*{words}\r\n"), "$1\r\nx\r\n".repeat(words)].concat().into_bytes();
        let limits = RequestLimits { request_bytes_max: usize::MAX, ..LIMITS };
        let (mut parser, mut args) = (Parser::default(), Args::new());
        assert_eq!(parser.parse(&input[..input.len() - 1], &limits, &mut args), Ok(Parsed::Incomplete));
        for _ in 0..2 {
            args.clear();
            assert_eq!(
                parser.parse(&input, &limits, &mut args),
                Ok(Parsed::Long { words, len: input.len() })
            );
            assert!(args.is_empty());
            assert_eq!(parser.parse(&input, &limits, &mut args), Ok(Parsed::Array { len: input.len() }));
            assert_eq!(args.len(), words);
            parser.offer_again();
        }
    }

    fn assert_same_at_every_split(input: &[u8], expected: &Outcome) {
        for first in 0..=input.len() {
            for second in first..=input.len() {
                assert_eq!(&parse_in_pieces(input, &[first, second], &LIMITS), expected, "{first} {second}");
            }
        }
        let every_byte: Vec<_> = (0..input.len()).collect();
        assert_eq!(&parse_in_pieces(input, &every_byte, &LIMITS), expected);
    }

    #[test]
    fn every_split_gives_the_same_requests() {
        let long = "x".repeat(100);
        let input = format!(
            "*3\r\n$7\r\nPUBLISH\r\n$0\r\n\r\n$12\r\n\r\n*1\r\n$1\r\n\0z\r\n*0\r\n*-1\r\nECHO \"a b\"\r\n\n*1\r\n$100\r\n{long}\r\n"
        );
        let requests: [&[&str]; 6] =
            [&["PUBLISH", "", "\r\n*1\r\n$1\r\n\0z"], &[], &[], &["ECHO", "a b"], &[], &[&long]];
        let requests =
            requests.iter().map(|words| words.iter().map(|word| word.as_bytes().to_vec()).collect());
        assert_same_at_every_split(input.as_bytes(), &(requests.collect(), None));
    }

    #[test]
    fn every_split_gives_the_same_error() {
        for (input, error) in [
            ("*01\r\n", ProtocolError::InvalidCount),
            ("*2147483648\r\n", ProtocolError::InvalidCount),
            ("*2\r\n$1\r\na\r\n:1\r\n", ProtocolError::ExpectedBulk(b':')),
            ("*1\r\n\r\n", ProtocolError::ExpectedBulk(b'\r')),
            ("*1\r\n$-1\r\n", ProtocolError::InvalidLength),
            ("*1\r\n$1001\r\n", ProtocolError::InvalidLength),
            ("ECHO \"a\r\n", ProtocolError::UnbalancedQuotes),
        ] {
            assert_same_at_every_split(input.as_bytes(), &(vec![], Some(error)));
        }
    }

    #[test]
    fn a_request_too_big_is_refused_before_its_bytes_arrive() {
        let input = format!("*2\r\n$1000\r\n{}\r\n$1000\r\n", "x".repeat(1000));
        assert_eq!(parse_in_pieces(input.as_bytes(), &[], &LIMITS).1, Some(ProtocolError::RequestTooBig));
    }

    #[test]
    fn requests_are_small_before_authentication() {
        let limits =
            RequestLimits { bulk_bytes_max: 1 << 20, request_bytes_max: 1 << 20, authenticated: false };
        let error = |input: &str| parse_in_pieces(input.as_bytes(), &[], &limits).1;
        assert_eq!(error("*10\r\n$16384\r\n"), None);
        assert_eq!(error("*11\r\n"), Some(ProtocolError::UnauthenticatedCount));
        assert_eq!(error("*1\r\n$16385\r\n"), Some(ProtocolError::UnauthenticatedLength));
    }
}
