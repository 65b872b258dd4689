//! What the log holds, and what it must not.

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
