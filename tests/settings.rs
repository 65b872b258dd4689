//! Settings and users, from the command line of the real binary to what its clients see.

use std::fs;
use std::path::PathBuf;

use fanwire_test_support::{Client, Process, Server, fanwire, peers};
use tempfile::TempDir;

fn file(content: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("test.conf");
    fs::write(&path, content).unwrap();
    (folder, path)
}

/// Runs the binary to its end. Returns whether it succeeded, and all that it printed.
fn run(args: &[&str]) -> (bool, String) {
    run_with(args, &[])
}

fn run_with(args: &[&str], variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = fanwire();
    command.args(args).envs(variables.iter().copied());
    let mut process = Process::spawn(command);
    (process.wait_for_exit().success(), process.log())
}

fn logged_in(server: &Server, credentials: &str) -> Client {
    let mut client = server.client();
    client.check(&format!("AUTH {credentials}"), "OK");
    client
}

#[track_caller]
fn assert_refused(client: &mut Client, command: &str, cause: &str) {
    let reply = client.call(command);
    assert!(reply.error().contains(cause), "{command}: {reply}");
}

#[test]
fn flags_win_over_variables_and_variables_over_the_file() {
    let (_folder, path) = file("timeout 100\ntcp-keepalive 100\ndatabases 100\nappendonly yes\n");
    let launcher = Server::with(&["--databases", "300"]).file(&path);
    let server = launcher.env("FANWIRE_TCP_KEEPALIVE", "200").env("FANWIRE_DATABASES", "200").start();
    let expected = "timeout 100 tcp-keepalive 200 databases 300 appendonly no";
    server.client().check("CONFIG GET timeout tcp-keepalive databases appendonly", expected);
    server.wait_for_log("ignored 1 setting that does not apply to fanwire: appendonly");
}

#[test]
fn a_bad_file_stops_the_start_and_the_check_alike() {
    for (content, cause) in [
        (
            "port 0\nrequirepas hunter2",
            "test.conf:2: unknown setting 'requirepas'; did you mean 'requirepass'?",
        ),
        ("port 0\nrename-command CONFIG hunter2", "test.conf:2: rename-command: not supported"),
        ("port 0\nuser u >hunter2 +nope", "test.conf:2: user: rule 2 ('+nope')"),
        ("port 0\nuser u\nuser u >hunter2", "test.conf:3: Duplicate user 'u'"),
        ("port 0\naclfile absent.acl", "cannot read the aclfile absent.acl"),
    ] {
        let (_folder, path) = file(content);
        let path = path.to_str().unwrap();
        for args in [&[path][..], &[path, "--check-config"], &["--check-config", path]] {
            let (succeeded, output) = run(args);
            assert!(!succeeded && output.contains(cause) && !output.contains("hunter2"), "{output}");
        }
    }
}

#[test]
fn a_password_can_come_from_a_file_of_its_own() {
    let (_folder, path) = file("hunter2\n");
    let server = Server::with(&[]).env("FANWIRE_REQUIREPASS_FILE", path.to_str().unwrap()).start();
    assert_refused(&mut server.client(), "PING", "NOAUTH");
    logged_in(&server, "hunter2");
}

#[test]
fn a_password_under_a_wrong_name_stops_a_server_that_would_have_none() {
    for variable in
        ["FANWIRE_PASSWORD", "FANWIRE_PASSWORD_FILE", "FANWIRE_REDIS_PASS", "FANWIRE_REQUIREPAS_FILE"]
    {
        for args in [["--port", "0"], ["--check-config", "-"]] {
            let (succeeded, output) = run_with(&args, &[(variable, "hunter2")]);
            assert!(!succeeded && output.contains(variable) && output.contains("no password"), "{output}");
            assert!(!output.contains("hunter2"), "{output}");
        }
    }
    for flags in [["--requirepass", "p"], ["--user", "default off"]] {
        let server = Server::with(&flags).env("FANWIRE_PASSWORD", "x").start();
        assert!(server.wait_for_log("FANWIRE_PASSWORD").contains("WARN"));
    }
    assert!(run_with(&["--check-config"], &[("FANWIRE_DB_PASSWORD", "x")]).0);
}

#[test]
fn what_is_probably_not_meant_gets_a_warning() {
    let flags = ["--maxmemory-clients", "512", "--client-output-buffer-limit", "pubsub 32mb 8 60"];
    let variable = ("FANWIRE_UPSTREAM_URL", "redis://127.0.0.1:1");
    let server = Server::with(&flags).env(variable.0, variable.1).start();
    let (succeeded, output) = run_with(&[&flags[..], &["--check-config"]].concat(), &[variable]);
    for text in
        ["did you mean FANWIRE_UPSTREAM?", "maxmemory-clients is only 512 bytes", "limit is only 8 bytes"]
    {
        assert!(server.wait_for_log(text).contains("WARN"));
        assert!(succeeded && output.contains(text), "{output}");
    }
}

#[test]
fn an_error_shows_the_value_and_a_right_form() {
    for (args, value, form) in [
        (&["--maxmemory-clients", "512Mi"][..], "'512Mi'", "512mb"),
        (&["--client-output-buffer-limit", "pubsub 32Mi 8Mi 60"], "32Mi", "512mb"),
        (&["--maxmemory", "1Gi"], "'1Gi'", "512mb"),
        (&["--timeout", "30s"], "'30s'", "no unit, such as 30"),
        (&["--write-interval", "50ms"], "'50ms'", "with whole milliseconds"),
        (&["--protected-mode", "off"], "'off'", "yes|no"),
        (&["-p", "7000"], "'-p'", "--port 7000"),
        (&["--workers", "1", "-a", "hunter2"], "'-a'", "--port 7000"),
        (&["-ahunter2"], "'-a'", "--port 7000"),
        (&["-requirepass=hunter2"], "'-requirepass'", "--requirepass PASSWORD"),
    ] {
        let (succeeded, output) = run(args);
        assert!(!succeeded && output.contains(value) && output.contains(form), "{output}");
        assert!(!output.contains("hunter2"), "{output}");
    }
}

#[test]
fn the_settings_of_modules_load_and_so_do_keyspace_events_on_a_relay() {
    let (_folder, path) = file(
        "search-timeout 500\nbf-error-rate 0.01\nsearch.reader-threads 4\nts-retention-policy 0\n\
         log-format logfmt\nnotify-keyspace-events Ex\n",
    );
    let check = [path.to_str().unwrap(), "--check-config"];
    let (succeeded, output) = run_with(&check, &[("FANWIRE_UPSTREAM", "redis://127.0.0.1:1")]);
    assert!(succeeded && output.contains("ignored 5 settings"), "{output}");
    let (succeeded, output) = run(&check);
    assert!(!succeeded && output.contains("test.conf:6: notify-keyspace-events"), "{output}");
}

#[test]
fn the_check_does_not_listen() {
    let server = Server::start(&[]);
    let (succeeded, output) = run(&["--check-config", "--port", &server.port().to_string()]);
    assert!(succeeded && output.contains("valid"), "{output}");
}

#[test]
fn help_lists_the_settings_and_version_gives_the_version() {
    let (succeeded, help) = run(&["--help"]);
    assert!(succeeded && help.contains("--slow-subscriber-policy disconnect|drop-oldest"), "{help}");
    let (succeeded, version) = run(&["--version"]);
    assert!(succeeded && version.contains(env!("CARGO_PKG_VERSION")), "{version}");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn both_stock_files_load() {
    for path in [peers::redis_8_conf(), peers::debian_redis_conf()] {
        let server = Server::with(&["--logfile", ""]).file(&path).start();
        server.client().check("CONFIG GET tcp-backlog", "tcp-backlog 511");
        assert_eq!(server.log().matches("not apply to fanwire").count(), 1, "{}", server.log());
    }
}

#[test]
fn config_set_refuses_what_the_running_server_cannot_do() {
    let server = Server::with(&[]).ulimit("-n 512").start();
    let mut client = server.client();
    assert_refused(&mut client, "CONFIG SET timeout 5 maxclients 512", "try with");
    assert_refused(&mut client, "CONFIG SET timeout 5 port 1", "can't set immutable config");
    assert_refused(&mut client, "CONFIG SET timeout 5 maxclients", "syntax error");
    assert_refused(&mut client, "CONFIG REWRITE", "without a config file");
    client.check("CONFIG SET maxclients 100", "OK");
    client.check("CONFIG GET timeout MaxClients", "timeout 0 MaxClients 100");
}

#[test]
fn resetstat_sets_the_counters_to_zero() {
    let server = Server::start(&[]);
    let mut client = server.client();
    assert_refused(&mut client, "NOPE", "unknown command");
    assert_eq!(client.info("total_error_replies"), 1);
    client.check("CONFIG RESETSTAT", "OK");
    assert_eq!(client.info("total_error_replies"), 0);
    assert_eq!(client.info("connected_clients"), 1);
}

#[test]
fn acl_load_applies_a_good_file_and_keeps_the_users_after_a_bad_one() {
    let (_folder, path) = file("user u on >p &a &b +@all\nuser gone on >p +@all\n");
    let server = Server::start(&["--aclfile", path.to_str().unwrap()]);
    let (mut admin, mut gone) = (server.client(), logged_in(&server, "gone p"));
    let (mut revoked, mut kept) = (logged_in(&server, "u p"), logged_in(&server, "u p"));
    revoked.subscribe("a");
    kept.subscribe("b");

    fs::write(&path, "user u on >p &b +@all\nuser v +nope\n").unwrap();
    assert_refused(&mut admin, "ACL LOAD", "test.conf:2: ");
    admin.check("ACL USERS", "default gone u");

    fs::write(&path, "user u on >p &b +@all\n").unwrap();
    admin.check("ACL LOAD", "OK");
    gone.expect_closed();
    revoked.expect_closed();
    assert_eq!(admin.publish("b", "x"), 1);
    kept.expect("message b x");
}

#[test]
fn a_refused_rule_leaves_the_user_as_it_was() {
    let server = Server::start(&["--user", "u on nopass &a +publish"]);
    let mut admin = server.client();
    assert_refused(&mut admin, "ACL SETUSER u off &b +nope", "modifier '+nope'");
    let expected =
        "flags on nopass sanitize-payload passwords  commands -@all +publish keys  channels &a selectors ";
    admin.check("ACL GETUSER u", expected);
}

#[test]
fn mpublish_is_denied_with_publish() {
    let server = Server::start(&["--user", "u on >p &* +@all -publish"]);
    assert_refused(&mut logged_in(&server, "u p"), "MPUBLISH a x y", "NOPERM");
}

#[test]
fn a_user_who_removes_itself_is_answered_and_closed() {
    let server = Server::start(&["--user", "u on >p +@all"]);
    let mut client = logged_in(&server, "u p");
    client.send("ACL DELUSER u ; PING");
    client.expect("1");
    client.expect_closed();
}

#[test]
fn a_selector_grants_its_commands_on_its_channels_alone() {
    let server = Server::start(&["--user", "u on >p +select|1 (+subscribe &in) (+publish &out)"]);
    let (mut admin, mut client) = (server.client(), logged_in(&server, "u p").resp3());
    client.check("SELECT 1", "OK");
    assert_refused(&mut client, "SELECT 2", "the 'select' command");
    assert_eq!(client.publish("out", "x"), 0);
    assert_refused(&mut client, "PUBLISH in x", "No permissions to access a channel");
    assert_refused(&mut client, "SUBSCRIBE in out", "No permissions to access a channel");
    client.subscribe("in");
    admin.check("ACL SETUSER u +ping", "OK");
    client.check("PING", "PONG");
    admin.check("ACL SETUSER u clearselectors", "OK");
    client.expect_closed();
}

#[test]
fn generated_passwords_differ_and_have_the_length_asked_for() {
    let server = Server::start(&[]);
    let mut client = server.client();
    let (first, second) = (client.call("ACL GENPASS"), client.call("ACL GENPASS"));
    assert!(first != second && first.bytes().len() == 64);
    assert_eq!(client.call("ACL GENPASS 5").bytes().len(), 2);
    assert_refused(&mut client, "ACL GENPASS 4097", "up to 4096");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn users_are_described_in_the_very_bytes_of_redis() {
    let (server, redis) = (Server::start(&[]), peers::Peer::redis(&[]));
    let commands = [
        "ACL SETUSER u on >a >b <a ~k %R~r &x &y* +@pubsub -publish +client -client|kill +get (+publish &z)",
        "ACL GETUSER u",
        "ACL SETUSER v nopass allchannels allkeys +@all -@dangerous +config|get skip-sanitize-payload",
        "ACL GETUSER v",
        "ACL GETUSER nobody",
        "ACL LIST",
        "ACL SETUSER v &more",
        "ACL SETUSER v reset",
        "ACL LIST",
        "ACL CAT nope",
        "ACL CAT a b",
        "ACL GENPASS x",
        "ACL DELUSER u v u",
    ];
    let mut clients = [server.client(), Client::tcp(redis.addr())];
    for hello in ["HELLO 2", "HELLO 3"] {
        clients.iter_mut().for_each(|client| drop(client.call(hello)));
        for command in commands {
            let [ours, theirs] = clients.each_mut().map(|client| {
                client.send(command);
                client.read_raw().escape_ascii().to_string()
            });
            assert_eq!(ours, theirs, "{command}");
        }
    }
}

/// Datadog's check fails on an empty answer.
#[test]
fn the_slow_log_is_said_to_be_off() {
    Server::start(&[]).client().check("CONFIG GET slowlog-max-len", "slowlog-max-len 0");
}
