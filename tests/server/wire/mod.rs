//! Replays what a real Redis answered. `tests/data/wire/README.md` describes the files.

mod replay;
mod text;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use self::replay::{Replay, Step};
use self::text::Variables;
use crate::support::{Server, encode};

fn directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/wire")
}

fn parse_cases(transcript: &str) -> Vec<(&str, Vec<Step<'_>>)> {
    let mut cases: Vec<(&str, Vec<Step>)> = Vec::new();
    for (line, number) in transcript.lines().zip(1..) {
        if let Some(title) = line.strip_prefix("=== ") {
            cases.push((title, Vec::new()));
        } else if !(line.is_empty() || line.starts_with('#') || line == "finally") {
            let mut words = line.splitn(3, ' ');
            let [connection, operator, text] = std::array::from_fn(|_| words.next().unwrap_or(""));
            let steps = &mut cases.last_mut().expect("a title before the first step").1;
            steps.push(Step { line: number, connection, operator, text });
        }
    }
    cases
}

/// Where each failing case stopped. The reason is in the test's output.
fn failures(transcript: &str) -> Vec<String> {
    let cases = parse_cases(transcript);
    assert!(!cases.is_empty());
    let mut failures = Vec::new();
    for (title, steps) in cases {
        let server = Server::start(&[]);
        let mut replay = Replay::new(server.address());
        let runs =
            steps.chunk_by(|a, b| a.operator == "<~" && b.operator == "<~" && a.connection == b.connection);
        for run in runs {
            if catch_unwind(AssertUnwindSafe(|| replay.run(run))).is_err() {
                failures.push(format!("line {}: {title}", run[0].line));
                break;
            }
        }
    }
    failures
}

fn replay_files(prefix: &str) {
    let mut paths: Vec<_> = directory().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.file_name().unwrap().to_string_lossy().starts_with(prefix));
    assert!(!paths.is_empty(), "no transcript starts with {prefix}");
    let mut failed = Vec::new();
    for path in paths {
        let transcript = std::fs::read_to_string(&path).unwrap();
        failed.extend(failures(&transcript).iter().map(|failure| format!("{}, {failure}", path.display())));
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
fn core_transcripts() {
    replay_files("core-");
}

#[test]
fn compat_transcripts() {
    replay_files("compat-");
}

#[test]
fn glob_table() {
    let table = std::fs::read_to_string(directory().join("glob.tsv")).unwrap();
    let rows: Vec<_> = table.lines().skip(1).collect();
    assert!(!rows.is_empty());
    let server = Server::start(&[]);
    let (mut subscriber, mut publisher) = (server.client(), server.client());
    for row in rows {
        let [pattern, channel, matches] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("bad row {row}")
        };
        let [pattern, channel] = [pattern, channel].map(|text| Variables::default().expand(text));
        subscriber.call_args([&b"PSUBSCRIBE"[..], &pattern]);
        assert_eq!(publisher.call_args([&b"PUBLISH"[..], &channel, b"m"]).to_string(), matches, "{row}");
        if matches == "1" {
            assert_eq!(subscriber.read_raw(), encode([&b"pmessage"[..], &pattern, &channel, b"m"]), "{row}");
        }
        assert_eq!(subscriber.call("PUNSUBSCRIBE").items()[0].text(), "punsubscribe", "{row}");
    }
}

#[test]
fn the_replayer_notices_wrong_answers() {
    let wrong_cases = [
        "A > PING\nA < +PANG\\r\\n",
        "A > PING\nA < :\\{int}\\r\\n",
        "A > PING\nA quiet",
        "A > PING\nA closed",
        "A > PING ; PING\nA < +PONG\\r\\n\nA > ECHO a\nA <~ +PONG\\r\\n\nA <~ +PONG\\r\\n",
        "A > PUBSUB NUMSUB a\nA <% *2\\r\\n:0\\r\\n$1\\r\\na\\r\\n",
        "A > PUBSUB NUMSUB a\nA <* *2\\r\\n:1\\r\\n$1\\r\\na\\r\\n",
        "A > CLIENT ID\nA < :\\{id:A}\\r\\n\nB > CLIENT ID\nB < :\\{id:A}\\r\\n",
    ];
    for case in wrong_cases {
        assert_eq!(failures(&format!("=== wrong\n{case}")).len(), 1, "{case}");
    }
}
