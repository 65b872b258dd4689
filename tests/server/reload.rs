//! SIGHUP reads the settings again.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Authority, Client, Launcher, Server, Signal, eventually};

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, content: &str) -> String {
        let path = self.0.path().join(name);
        std::fs::write(&path, content).unwrap();
        path.into_os_string().into_string().unwrap()
    }

    fn launcher(&self, settings: &str) -> Launcher {
        Server::with(&[]).file(self.write("fanwire.conf", settings).as_ref())
    }

    /// Has the server read these settings, and returns what it logs about that.
    fn reload(&self, server: &Server, settings: &str) -> String {
        self.write("fanwire.conf", settings);
        hang_up(server)
    }

    /// Makes `name` a pipe.
    fn pipe(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        let _ = std::fs::remove_file(&path);
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        path
    }
}

fn hang_up(server: &Server) -> String {
    let before = server.log().len();
    server.signal(Signal::HUP);
    let news = || server.log().split_off(before);
    eventually("the reload ends", || news().contains("reloaded") || news().contains("cannot reload"));
    assert!(!server.log().contains("hunter"), "a password was logged");
    news()
}

fn admits(server: &Server, credentials: &str) -> bool {
    server.client().call(&format!("AUTH {credentials}")).to_string() == "OK"
}

fn logged_in(server: &Server, credentials: &str) -> Client {
    let mut client = server.client();
    client.check(&format!("AUTH {credentials}"), "OK");
    client
}

#[test]
fn live_settings_change_and_the_others_are_named() {
    let folder = Folder::new();
    let server = folder.launcher("requirepass hunter1\ntimeout 100\nmaxclients 50\ndatabases 4").start();
    let mut admin = logged_in(&server, "hunter1");
    let settings =
        "requirepass hunter2\ndatabases 8\nupstream redis://:hunter3@127.0.0.1:1\nupstream-timeout 9";
    let log = folder.reload(&server, settings);
    assert!(log.contains("requirepass timeout maxclients upstream-timeout"), "{log}");
    assert!(log.contains("need a restart settings=\"databases upstream\""), "{log}");
    assert!(admits(&server, "hunter2") && !admits(&server, "hunter1"));
    admin.check("CONFIG GET timeout databases upstream-timeout", "timeout 0 databases 4 upstream-timeout 9");
    assert!(admin.info("maxclients") > 50);

    let log = folder.reload(&server, settings);
    assert!(log.contains("need a restart") && !log.contains("changed settings"), "{log}");
}

#[test]
fn flags_variables_and_what_commands_changed_stay() {
    let folder = Folder::new();
    let launcher = folder.launcher("timeout 100\ntcp-keepalive 100\nhandshake-timeout 100\nrequirepass a");
    let launcher = launcher.env("FANWIRE_TCP_KEEPALIVE", "200").env("FANWIRE_REQUIREPASS", "b");
    let server = launcher.args(&["--timeout", "300"]).start();
    let mut admin = logged_in(&server, "b");
    admin.check("CONFIG SET handshake-timeout 400 shutdown-timeout 400 requirepass c", "OK");
    admin.check("ACL SETUSER made on >p", "OK");

    folder.reload(
        &server,
        "timeout 1\ntcp-keepalive 1\nhandshake-timeout 100\nshutdown-timeout 1\nrequirepass d",
    );
    let expected = "timeout 300 tcp-keepalive 200 handshake-timeout 400 shutdown-timeout 1";
    admin.check("CONFIG GET timeout tcp-keepalive handshake-timeout shutdown-timeout", expected);
    assert!(admits(&server, "c") && admits(&server, "made p"));
}

#[test]
fn only_the_users_whose_lines_changed_are_replaced() {
    let folder = Folder::new();
    let line = |name: &str, channel: &str| format!("user {name} on >hunter1 &{channel} +@all\n");
    let server =
        folder.launcher(&["kept", "narrowed", "removed"].map(|name| line(name, "*")).concat()).start();
    let [mut kept, mut narrowed, mut removed] = ["kept", "narrowed", "removed"].map(|name| {
        let mut client = logged_in(&server, &format!("{name} hunter1"));
        client.subscribe("c");
        client
    });
    server.client().check("ACL SETUSER kept >hunter2", "OK");

    let log =
        folder.reload(&server, &[line("kept", "*"), line("narrowed", "d"), line("added", "*")].concat());
    assert!(log.contains("users=\"added narrowed removed\""), "{log}");
    narrowed.expect_closed();
    removed.expect_closed();
    assert!(admits(&server, "kept hunter2") && admits(&server, "added hunter1"));
    assert_eq!(server.client().publish("c", "x"), 1);
    kept.expect("message c x");
}

#[test]
fn a_new_requirepass_lifts_no_rule_of_the_default_user() {
    let folder = Folder::new();
    let server = folder.launcher("requirepass a").start();
    logged_in(&server, "a").check("ACL SETUSER default -publish", "OK");
    folder.reload(&server, "requirepass b");
    assert!(logged_in(&server, "b").call("PUBLISH c x").error().starts_with("NOPERM"));

    // A line for the default user wins, as it does at the start.
    for password in ["b", "c"] {
        folder.reload(&server, &format!("requirepass {password}\nuser default on >line +@all"));
        assert!(admits(&server, "line") && !admits(&server, password));
    }
}

#[test]
fn a_fault_or_a_lost_password_changes_nothing_but_the_certificate() {
    let (folder, first) = (Folder::new(), Authority::generate());
    let identity = first.issue("server");
    let tls = "tls-auth-clients no\n";
    let server = folder.launcher(&format!("{tls}requirepass hunter1")).tls(&identity).start();
    let aclfile = folder.write("users.acl", "");
    for (rest, cause) in [
        ("requirepass hunter2\nuser u on >p\ntimeout soon", "fanwire.conf:5"),
        ("requirepass hunter2\nuser u on >p\nuser u", "Duplicate user"),
        ("user u on >p", "without a password"),
        ("requirepass hunter1\nuser default on nopass", "without a password"),
        (&format!("requirepass hunter2\naclfile {aclfile}"), "needs a restart"),
    ] {
        let authority = Authority::generate();
        let renewed = authority.issue("server");
        std::fs::copy(&renewed.cert_file, &identity.cert_file).unwrap();
        std::fs::copy(&renewed.key_file, &identity.key_file).unwrap();
        let log = folder.reload(&server, &format!("{tls}timeout 100\n{rest}"));
        assert!(log.contains("ERROR") && log.contains(cause), "{log}");
        assert!(!admits(&server, "u p") && !admits(&server, "hunter2"));
        let mut client = Client::tls(server.tls_address(), &authority.client_config(None));
        client.check("AUTH hunter1", "OK");
        client.check("CONFIG GET timeout", "timeout 0");
    }

    // Nor does a broken certificate keep an old password in force.
    std::fs::write(&identity.cert_file, "half written").unwrap();
    let log = folder.reload(&server, &format!("{tls}requirepass hunter2"));
    assert!(log.contains("cannot reload the certificates") && admits(&server, "hunter2"), "{log}");
    let log = folder.reload(&server, "tls-auth-clients optional\nrequirepass hunter3");
    assert!(log.contains("cannot reload the settings") && admits(&server, "hunter2"), "{log}");
}

#[test]
fn the_aclfile_is_read_despite_a_fault_in_the_settings_but_cannot_open_the_server() {
    let folder = Folder::new();
    let settings = format!("aclfile {}\n", folder.write("users.acl", "user default on >a +@all"));
    let server = folder.launcher(&settings).start();
    folder.write("users.acl", "user default on >b +@all");
    folder.reload(&server, &format!("{settings}nonsense"));
    assert!(admits(&server, "b"));

    folder.write("users.acl", "");
    assert!(folder.reload(&server, &settings).contains("without a password"));
    // This reload logs a second failure, which must not be taken for the outcome of the next.
    server.wait_for_log("cannot reload the aclfile");
    assert!(server.client().call("PING").error().starts_with("NOAUTH"));
    folder.reload(&server, &format!("{settings}requirepass c"));
    assert!(admits(&server, "c") && !admits(&server, "b"));
}

#[test]
fn included_files_and_secrets_are_read_again() {
    let folder = Folder::new();
    let launcher = folder.launcher(&format!("include {}", folder.write("more.conf", "timeout 100")));
    let server = launcher.env("FANWIRE_REQUIREPASS_FILE", &folder.write("password", "hunter1\n")).start();
    folder.write("more.conf", "timeout 200");
    folder.write("password", "hunter2\n");
    hang_up(&server);
    logged_in(&server, "hunter2").check("CONFIG GET timeout", "timeout 200");
}

#[test]
fn only_a_regular_file_is_read_again() {
    let folder = Folder::new();
    let pipe = folder.pipe("piped.conf");
    let launcher =
        Server::with(&[]).file(&pipe).env("FANWIRE_REQUIREPASS_FILE", &folder.write("password", "a"));
    let writer = std::thread::spawn(move || std::fs::write(pipe, "timeout 100").unwrap());
    let server = launcher.start();
    writer.join().unwrap();
    folder.write("password", "b");
    assert!(hang_up(&server).contains("piped.conf"));
    logged_in(&server, "b").check("CONFIG GET timeout", "timeout 100");

    folder.pipe("password");
    assert!(hang_up(&server).contains("not a regular file"));
    assert!(admits(&server, "b"));
}
