//! Reading a file of settings or users, however an editor saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Stops a mistaken path, such as that of a device or a dump, from filling memory.
const FILE_BYTES_MAX: u64 = 64 << 20;

/// The content of a file, with UTF-16 turned into UTF-8.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut content)?;
    if content.len() as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other(format!("it is larger than {} MB", FILE_BYTES_MAX >> 20)));
    }
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match content.as_slice() {
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        _ => return Ok(content),
    };
    let (pairs, odd) = rest.as_chunks::<2>();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    let decoded = String::from_utf16(&units).ok().filter(|_| odd.is_empty());
    decoded.map(String::into_bytes).ok_or_else(|| io::Error::other("it is not valid UTF-16"))
}

/// The lines that are neither blank nor comments, trimmed, with their numbers.
pub fn lines(content: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    // Were a lone CR not the end of a line, a leading comment would hide the whole of such a file.
    let lines = content
        .split(|&byte| byte == b'\n')
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'));
    // Files joined with `cat` have a byte-order mark on later lines too.
    let trimmed = lines.map(|line| line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii());
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty() && !line.starts_with(b"#"))
}
