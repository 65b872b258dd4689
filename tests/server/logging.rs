//! What the log holds, and what it must not.

use std::io::{BufRead, BufReader, PipeReader};
use std::process::Child;

use tempfile::TempDir;

use crate::support::{Client, Process, Server, Signal, eventually, fanwire};
use crate::traffic::publish_numbered;

/// A terminal escape, a quote, and a line of its own that would look like the server's.
const HOSTILE: &str = "\x1b[31m\"\r\nforged";
const TALKATIVE: [&str; 4] = ["--loglevel", "debug", "--client-output-buffer-limit", "pubsub 100kb 0 0"];

/// Stops the server and returns its whole log.
fn final_log(mut server: Server) -> String {
    server.signal(Signal::TERM);
    server.wait_for_exit();
    server.log()
}

/// Gives client text every chance to be logged, and returns the log.
fn log_of_hostile_session(format: &str) -> String {
    let server = Server::with(&TALKATIVE).args(&["--log-format", format]).start();
    let (mut admin, mut client) = (server.client(), Client::narrow(server.address()));
    let user = HOSTILE.replace(['\r', '\n'], "");
    admin.call_args(["ACL", "SETUSER", &user, "on", "nopass", "&*", "+@all"]);
    for command in [
        &["AUTH", HOSTILE, "x"][..],
        &[HOSTILE],
        &["CONFIG", "SET", HOSTILE, HOSTILE],
        &["CLIENT", "SETNAME", HOSTILE],
    ] {
        client.call_args(command).error();
    }
    assert_eq!(client.call_args(["AUTH", &user, "x"]).text(), "OK");
    client.check("CLIENT SETNAME marker\"\\", "OK");
    client.subscribe(HOSTILE);
    publish_numbered(&mut admin, HOSTILE, 0..10, 100_000);
    server.wait_for_log("marker");

    admin.send_raw(b"*1\r\n\x1b[31m\r\n");
    admin.read_to_end();
    drop((admin, client));
    final_log(server)
}

#[test]
fn client_text_cannot_forge_a_line_or_reach_the_terminal() {
    let log = log_of_hostile_session("text");
    assert!(!log.contains(['\x1b', '\r']) && !log.contains("\nforged"), "{log:?}");
}

#[test]
fn every_json_line_is_an_object_with_time_level_and_message() {
    let log = log_of_hostile_session("json");
    for line in log.lines() {
        let record: serde_json::Value =
            serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
        assert!(["timestamp", "level", "message"].iter().all(|field| record[field].is_string()), "{line}");
    }
}

#[test]
fn every_logfmt_line_is_made_of_pairs() {
    let log = log_of_hostile_session("logfmt");
    assert!(log.contains(" level=INFO message=\"ready to accept connections\" version="), "{log}");
    assert!(!log.contains(['\x1b', '\r']), "{log:?}");
    for line in log.lines() {
        let unescaped = line.replace("\\\\", "").replace("\\\"", "");
        let unquoted: String = unescaped.split('"').step_by(2).collect();
        let is_pair = |word: &str| word.matches('=').count() == 1;
        assert!(line.starts_with("timestamp=") && unquoted.split(' ').all(is_pair), "{line}");
    }
}

#[test]
fn passwords_are_never_logged() {
    let server =
        Server::with(&TALKATIVE).args(&["--requirepass", "hunter1", "--user", "u", "on", ">hunter2"]).start();
    let mut client = server.client();
    for command in [
        "AUTH hunter3",
        "AUTH u hunter4",
        "HELLO 3 AUTH u hunter5",
        "AUTH u hunter2",
        "AUTH hunter1",
        "CONFIG SET requirepass hunter6",
        "CONFIG SET requirepass hunter7 timeout soon",
        "ACL SETUSER v on >hunter8",
        "ACL SETUSER v <hunter9",
        "AUHT hunter1",
    ] {
        client.call(command);
    }
    for listing in ["ACL LIST", "ACL GETUSER v", "CLIENT LIST", "INFO everything"] {
        let reply = client.call(listing).to_string();
        assert!(!reply.starts_with('-') && !reply.contains("hunter"), "{listing}: {reply}");
    }
    client.send_raw(b"AUTH \"hunter1\r\n");
    client.read_to_end();
    drop(client);
    let log = final_log(server);
    assert!(!log.contains("hunter"), "{log}");
}

#[test]
fn a_refusal_to_start_does_not_repeat_a_password() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("fanwire.conf");
    for line in [
        "requirepass hunter1 hunter2",
        "requirepass \"hunter1",
        "requirepas hunter1",
        "user u >hunter1 +nope",
    ] {
        std::fs::write(&path, format!("port 0\n{line}")).unwrap();
        let mut command = fanwire();
        command.arg(&path);
        let mut process = Process::spawn(command);
        assert!(!process.wait_for_exit().success());
        assert!(process.log().contains("fanwire.conf:2") && !process.log().contains("hunter"));
    }
}

#[test]
fn logfile_takes_the_place_of_standard_error_and_can_be_rotated() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("fanwire.log");
    std::fs::write(&path, "earlier\n").unwrap();
    let mut command = fanwire();
    command
        .args(["--port", "0", "--logfile"])
        .arg(&path)
        .arg("--unixsocket")
        .arg(directory.path().join("socket"));
    let mut process = Process::spawn(command);
    let contents = || std::fs::read_to_string(&path).unwrap();
    eventually("the file says that the server is ready", || {
        contents().contains("ready to accept connections")
    });
    assert!(contents().starts_with("earlier\n"));

    std::fs::rename(&path, directory.path().join("rotated")).unwrap();
    process.signal(Signal::HUP);
    eventually("a new file is in use", || path.exists() && contents().contains("reloaded"));
    process.signal(Signal::TERM);
    process.wait_for_exit();
    assert_eq!(process.log(), "");
}

/// A packaged redis.conf names a file in a directory that only Redis's own user can write to.
#[test]
fn the_log_stays_on_standard_error_if_the_logfile_cannot_be_opened() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("absent/fanwire.log");
    let server = Server::start(&["--logfile", path.to_str().unwrap()]);
    assert!(server.wait_for_log(path.to_str().unwrap()).contains("cannot open"));
}

/// A server whose standard error is read only when the test chooses.
struct Unheard {
    child: Child,
    log: BufReader<PipeReader>,
    folder: TempDir,
}

impl Unheard {
    /// Starts the server, and has it log until it drops lines.
    fn overflowing() -> Self {
        let (log, input) = std::io::pipe().unwrap();
        let folder = TempDir::new().unwrap();
        let mut command = fanwire();
        command.args(["--port", "0", "--loglevel", "verbose", "--workers", "1", "--unixsocket"]);
        let child = command.arg(folder.path().join("socket")).stderr(input).spawn().unwrap();
        let mut server = Self { child, log: BufReader::new(log), folder };
        drop(command);
        server.read_until("ready to accept connections");

        // Each close is logged with the client's name.
        let naming = format!("CLIENT SETNAME {}", "n".repeat(4000));
        eventually("lines are dropped", || {
            (0..100).for_each(|_| server.client().check(&naming, "OK"));
            server.client().info("dropped_log_lines") > 0
        });
        server
    }

    fn client(&self) -> Client {
        Client::unix(self.folder.path().join("socket"))
    }

    fn read_until(&mut self, text: &str) -> String {
        (&mut self.log).lines().map(Result::unwrap).find(|line| line.contains(text)).expect(text)
    }

    fn terminate(&self) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), Signal::TERM).unwrap();
    }
}

impl Drop for Unheard {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn a_log_that_nobody_reads_stops_neither_the_service_nor_the_shutdown() {
    let mut server = Unheard::overflowing();
    server.client().check("PING", "PONG");
    server.terminate();
    eventually("the server exits", || server.child.try_wait().unwrap().is_some());
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn a_log_that_is_read_again_says_that_it_dropped_lines() {
    let mut server = Unheard::overflowing();
    let notice = server.read_until("dropped lines");
    assert!(notice.rsplit_once("lines=").unwrap().1.parse::<u64>().unwrap() > 0, "{notice}");
    server.terminate();
    server.read_until("shutting down");
}
