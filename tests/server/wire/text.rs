//! The escapes, variables and wildcards in a step's text.

use std::collections::HashMap;

use crate::support::{encode, frame_length};

enum Piece<'a> {
    Bytes(Vec<u8>),
    /// A wildcard, or a variable that has no value yet.
    Open(&'a str),
}

/// The values of `\{id:A}` and `\{addr:A}` in one case.
#[derive(Default)]
pub struct Variables(HashMap<String, Vec<u8>>);

impl Variables {
    pub fn set(&mut self, name: String, value: &[u8]) {
        self.0.insert(name, value.to_vec());
    }

    fn pieces<'a>(&self, mut text: &'a str) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        while let Some((plain, escaped)) = text.split_once('\\') {
            let (piece, length) = match escaped.as_bytes()[0] {
                b'r' => (Piece::Bytes(vec![b'\r']), 1),
                b'n' => (Piece::Bytes(vec![b'\n']), 1),
                b't' => (Piece::Bytes(vec![b'\t']), 1),
                b'\\' => (Piece::Bytes(vec![b'\\']), 1),
                b'x' => (Piece::Bytes(vec![u8::from_str_radix(&escaped[1..3], 16).unwrap()]), 3),
                b'{' => {
                    let end = escaped.find('}').expect("a closing brace");
                    (self.braced(&escaped[1..end]), end + 1)
                }
                _ => panic!("unknown escape \\{escaped}"),
            };
            pieces.extend([Piece::Bytes(plain.into()), piece]);
            text = &escaped[length..];
        }
        pieces.push(Piece::Bytes(text.into()));
        pieces
    }

    fn braced<'a>(&self, name: &'a str) -> Piece<'a> {
        match name.split_once('*') {
            Some((count, unit)) => Piece::Bytes(unit.repeat(count.parse().unwrap()).into()),
            None => self.0.get(name).cloned().map_or(Piece::Open(name), Piece::Bytes),
        }
    }

    /// The bytes that `text` stands for.
    pub fn expand(&self, text: &str) -> Vec<u8> {
        let bytes = self.pieces(text).into_iter().map(|piece| match piece {
            Piece::Bytes(bytes) => bytes,
            Piece::Open(name) => panic!("{name} has no value here"),
        });
        bytes.collect::<Vec<_>>().concat()
    }

    /// The requests that the text of a `>` step stands for.
    pub fn requests(&self, text: &str) -> Vec<u8> {
        let request = |command: &str| {
            let parts = command.split('"').zip([false, true].into_iter().cycle());
            let words = parts.flat_map(|(part, quoted)| match quoted {
                true => vec![part],
                false => part.split_ascii_whitespace().collect(),
            });
            encode(words.map(|word| self.expand(word)))
        };
        text.split(" ; ").map(request).collect::<Vec<_>>().concat()
    }

    /// Whether `frame` is what `text` describes. Client ids seen for the first time are remembered.
    pub fn matches(&mut self, text: &str, mut frame: &[u8]) -> bool {
        for piece in self.pieces(text) {
            let digits = frame.iter().take_while(|&&byte| byte.is_ascii_digit() || byte == b'-').count();
            let length = match piece {
                Piece::Bytes(bytes) => frame.starts_with(&bytes).then_some(bytes.len()),
                Piece::Open("rest") => Some(frame.len()),
                Piece::Open("bulk") => frame.starts_with(b"$").then(|| frame_length(frame)).flatten(),
                Piece::Open("int") => (digits > 0).then_some(digits),
                Piece::Open(name) if name.starts_with("id:") => {
                    self.set(name.to_owned(), &frame[..digits]);
                    (digits > 0).then_some(digits)
                }
                Piece::Open(name) => panic!("unknown wildcard {name}"),
            };
            let Some(length) = length else { return false };
            frame = &frame[length..];
        }
        frame.is_empty()
    }
}
