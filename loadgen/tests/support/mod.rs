//! Runs the binary.

use std::process::{Command, Output};

use serde_json::Value;

pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fanwire-loadgen"));
    command.args(arguments.split_whitespace());
    command
}

pub struct Finished {
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[allow(dead_code, reason = "not every test binary reads JSON")]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// Runs `command` to its end, and checks its exit code.
#[track_caller]
pub fn finish(command: &mut Command, code: i32) -> Finished {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{stdout}\n{stderr}");
    Finished { stdout, stderr }
}
