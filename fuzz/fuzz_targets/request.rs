//! Input gives the same requests, and the same error, however it is divided among reads.
#![no_main]

use fanwire::internals::{Args, Parsed, Parser, RequestLimits};

type Request = Vec<Vec<u8>>;

fn parse_in_reads(
    input: &[u8],
    read_bytes: usize,
    limits: &RequestLimits,
) -> (Vec<Request>, Option<Vec<u8>>) {
    let (mut parser, mut requests, mut start, mut end) = (Parser::default(), Vec::new(), 0, 0);
    loop {
        let mut args = Args::new();
        let (words, len) = match parser.parse(&input[start..end], limits, &mut args) {
            Ok(Parsed::Array { len }) => (args.iter().map(|arg| arg.to_vec()).collect(), len),
            Ok(Parsed::Inline { words, len }) => (words, len),
            Ok(Parsed::Long { .. }) => continue,
            Ok(Parsed::Incomplete) if end == input.len() => return (requests, None),
            Ok(Parsed::Incomplete) => {
                end = input.len().min(end + read_bytes);
                continue;
            }
            Err(error) => return (requests, Some(error.reply_text())),
        };
        assert!(len > 0 && start + len <= end);
        requests.push(words);
        start += len;
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, input @ ..] = data else { return };
    let limits =
        RequestLimits { bulk_bytes_max: 20_000, request_bytes_max: 30_000, authenticated: choice & 1 == 0 };
    let read_bytes = usize::from(choice >> 1) + 1;
    assert_eq!(parse_in_reads(input, read_bytes, &limits), parse_in_reads(input, input.len(), &limits));
});
