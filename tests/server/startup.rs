//! Starting, and saying plainly why it cannot.

use std::net::TcpListener;

use tempfile::TempDir;

use crate::support::{Authority, Process, Server, fanwire, free_port};

/// Runs the binary to its end, and returns its exit code and output.
fn run(args: &[&str]) -> (Option<i32>, String) {
    let mut command = fanwire();
    command.args(args);
    let mut process = Process::spawn(command);
    (process.wait_for_exit().code(), process.log())
}

#[track_caller]
fn assert_refused(args: &[&str], reasons: &[&str]) {
    let (code, output) = run(args);
    assert_eq!(code, Some(1), "{args:?}: {output}");
    assert!(!output.contains("panicked") && !output.contains("ready to accept"), "{args:?}: {output}");
    for reason in reasons {
        assert!(output.contains(reason), "{args:?} did not mention {reason:?}: {output}");
    }
}

fn write(directory: &TempDir, name: &str, contents: &str) -> String {
    let path = directory.path().join(name);
    std::fs::write(&path, contents).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn help_and_version_exit_at_once() {
    let (code, help) = run(&["--help"]);
    assert_eq!(code, Some(0));
    for expected in ["--port", "6379", "--bind", "127.0.0.1", "--workers", "--check-config"] {
        assert!(help.contains(expected), "{expected} is missing from {help}");
    }
    assert_eq!(run(&["--version"]), (Some(0), format!("fanwire {}\n", env!("CARGO_PKG_VERSION"))));
}

#[test]
fn a_bad_flag_is_named() {
    assert_refused(&["--port", "0", "--prot", "1"], &["prot"]);
    assert_refused(&["--port", "70000"], &["port", "65535"]);
    assert_refused(&["--port", "0", "--workers", "0"], &["workers"]);
    assert_refused(&["--port", "0", "--bind", "not an address"], &["bind"]);
}

#[test]
fn there_must_be_something_to_listen_on() {
    assert_refused(&["--port", "0"], &["listen"]);
}

#[test]
fn a_port_in_use_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("socket");
    assert_refused(&["--port", &port], &[&port, "in use"]);
    assert_refused(
        &["--port", "0", "--unixsocket", socket.to_str().unwrap(), "--metrics-port", &port],
        &[&port, "in use"],
    );
}

#[test]
fn a_second_server_cannot_share_a_port() {
    let first = Server::start(&[]);
    assert_refused(&["--port", &first.port().to_string()], &["in use"]);
    first.client().check("PING", "PONG");
}

#[test]
fn a_missing_file_is_named() {
    let directory = TempDir::new().unwrap();
    let missing = directory.path().join("absent/file");
    let (missing, port) = (missing.to_str().unwrap(), free_port().to_string());
    assert_refused(&[missing], &[missing]);
    assert_refused(&["--port", &port, "--aclfile", missing], &[missing]);
    assert_refused(&["--port", "0", "--unixsocket", missing], &[missing]);
}

#[test]
fn unusable_certificates_are_named() {
    let (authority, directory) = (Authority::generate(), TempDir::new().unwrap());
    let (identity, other) = (authority.issue("server"), authority.issue("other"));
    let junk = write(&directory, "junk.pem", "not PEM");
    let port = free_port().to_string();
    let refused = |cert: &str, key: &str, auth_clients: &str, reason: &str| {
        let listen = ["--port", "0", "--tls-port", &port, "--tls-auth-clients", auth_clients];
        assert_refused(&[&listen[..], &["--tls-cert-file", cert, "--tls-key-file", key]].concat(), &[reason]);
    };
    refused("", "", "no", "tls-cert-file");
    refused(&junk, &identity.key_file, "no", "junk.pem");
    refused(&identity.cert_file, &junk, "no", "junk.pem");
    refused(&identity.cert_file, &other.key_file, "no", "key");
    refused(&identity.cert_file, &identity.key_file, "yes", "tls-ca-cert-file");
}

#[test]
fn a_fault_in_the_file_is_given_with_its_line() {
    let directory = TempDir::new().unwrap();
    for directive in ["requirepas secret", "timeout soon", "rename-command CONFIG hidden"] {
        let file = write(&directory, "fanwire.conf", &format!("# comment\nport 0\n{directive}\n"));
        let reasons = ["fanwire.conf:3", directive.split(' ').next().unwrap()];
        assert_refused(&[&file], &reasons);
        assert_refused(&[&file, "--check-config"], &reasons);
    }
}

#[test]
fn check_config_does_not_listen() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let directory = TempDir::new().unwrap();
    let file = write(&directory, "fanwire.conf", &format!("port {}\n", holder.local_addr().unwrap().port()));
    let (code, output) = run(&[&file, "--check-config"]);
    assert_eq!(code, Some(0), "{output}");
}

#[test]
fn flags_win_over_variables_and_variables_over_the_file() {
    let directory = TempDir::new().unwrap();
    let included = write(&directory, "included.conf", "maxclients 101\n");
    let text = format!(
        "\u{feff}TIMEOUT\t100\r\ndatabases 100\r\ntcp-keepalive 100\r\ninclude \"{included}\"\r\nsave 60 1\r\nappendonly yes\r\n"
    );
    let server = Server::with(&["--databases", "300"])
        .file(write(&directory, "fanwire.conf", &text).as_ref())
        .env("FANWIRE_TCP_KEEPALIVE", "200")
        .env("FANWIRE_DATABASES", "200")
        .start();
    for (name, value) in [("timeout", 100), ("maxclients", 101), ("tcp-keepalive", 200), ("databases", 300)] {
        server.client().check(&format!("CONFIG GET {name}"), &format!("{name} {value}"));
    }
    let log = server.log();
    let summaries: Vec<_> =
        log.lines().filter(|line| line.contains("save") || line.contains("appendonly")).collect();
    assert!(matches!(summaries[..], [line] if line.contains("save") && line.contains("appendonly")));
}

#[test]
fn the_server_raises_its_own_file_limit() {
    let server = Server::with(&[]).ulimit("-S -n 64").start();
    let mut clients: Vec<_> = (0..200).map(|_| server.client()).collect();
    clients.iter_mut().for_each(|client| client.check("PING", "PONG"));
}
