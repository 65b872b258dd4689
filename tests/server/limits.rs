//! Each named limit, at its edge.

use std::time::{Duration, Instant};

use crate::support::{Authority, Client, Server, Value, encode, eventually};
use crate::traffic::subscriber;

const MB: usize = 1024 * 1024;

#[track_caller]
fn assert_names(reply: &Value, limit: &str) {
    assert!(reply.error().starts_with("ERR ") && reply.error().contains(limit), "{reply:?}");
}

#[test]
fn maxclients() {
    let server = Server::start(&["--maxclients", "3"]);
    let mut clients: Vec<_> = (0..3).map(|_| server.client().resp3()).collect();
    assert_eq!(server.client().read_to_end(), b"-ERR max number of clients reached\r\n");
    assert_eq!(clients[0].info("rejected_connections"), 1);

    clients.pop();
    eventually("the place is free", || clients[0].info("connected_clients") == 2);
    clients.push(server.client().resp3());
    clients[0].check("CONFIG SET maxclients 4", "OK");
    server.client().check("PING", "PONG");
}

#[test]
fn maxclients_defaults_to_what_the_file_limit_allows() {
    let server = Server::with(&[]).ulimit("-n 100").start();
    let mut admin = server.client();
    let maxclients = admin.info("maxclients");
    assert!((30..100).contains(&maxclients), "{maxclients}");
    let _others: Vec<_> = (1..maxclients).map(|_| server.client().resp3()).collect();
    assert_eq!(server.client().read_to_end(), b"-ERR max number of clients reached\r\n");
}

#[test]
fn proto_max_bulk_len() {
    let server = Server::start(&["--proto-max-bulk-len", "1mb"]);
    let mut client = server.client();
    assert_eq!(client.publish("c", vec![b'x'; MB]), 0);
    client.send_raw(format!("*3\r\n$7\r\nPUBLISH\r\n$1\r\nc\r\n${}\r\n", MB + 1).as_bytes());
    client.expect("-ERR Protocol error: invalid bulk length");
    client.expect_closed();
}

#[test]
fn client_query_buffer_limit_bounds_a_request() {
    let server = Server::start(&["--client-query-buffer-limit", "1mb"]);
    let request = |size: usize| encode(["MPUBLISH", "c", &"x".repeat(MB / 2), &"y".repeat(size)]);
    let fitting = 100_000 + MB - request(100_000).len();
    let mut client = server.client();
    client.send_raw(&request(fitting).repeat(2));
    client.expect("0");
    client.expect("0");
    // The last argument's header is enough for the refusal.
    client.send_raw(&request(fitting + 1)[..MB - fitting - 2]);
    assert_names(&client.read(), "client-query-buffer-limit");
    client.expect_closed();
}

#[test]
fn client_query_buffer_limit_bounds_a_transaction() {
    let server = Server::start(&["--client-query-buffer-limit", "1mb"]);
    let (mut listener, mut client) = (subscriber(&server, "c"), server.client());
    let command = format!("PUBLISH c {}", "x".repeat(100_000));
    client.check("MULTI", "OK");
    (0..10).for_each(|_| client.check(&command, "QUEUED"));
    assert_names(&client.call(&command), "client-query-buffer-limit");
    assert!(client.call("EXEC").error().starts_with("EXECABORT"));
    listener.expect_quiet();
}

#[test]
fn max_multi_commands() {
    let server = Server::start(&["--max-multi-commands", "3"]);
    let mut client = server.client();
    let fill_a_transaction = |client: &mut Client| {
        client.check("MULTI", "OK");
        (0..3).for_each(|_| client.check("PUBLISH c x", "QUEUED"));
    };
    fill_a_transaction(&mut client);
    assert_names(&client.call("PUBLISH c x"), "max-multi-commands");
    assert!(client.call("EXEC").error().starts_with("EXECABORT"));
    fill_a_transaction(&mut client);
    client.check("EXEC", "0 0 0");
}

#[test]
fn max_subscriptions() {
    let server = Server::start(&["--max-subscriptions", "3"]);
    let (mut client, mut other) = (subscriber(&server, "a"), server.client());
    client.check("PSUBSCRIBE b", "psubscribe b 2");
    client.check("SSUBSCRIBE c", "ssubscribe c 1");
    for verb in ["SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE"] {
        assert_names(&client.call(&format!("{verb} d")), "max-subscriptions");
    }
    other.check("PUBLISH d x", "0");
    other.check("SPUBLISH d x", "0");
    client.check("SUBSCRIBE a", "subscribe a 2");
    client.check("UNSUBSCRIBE a", "unsubscribe a 1");
    client.check("SUBSCRIBE d", "subscribe d 2");
    other.subscribe("e");
}

#[test]
fn max_name_length() {
    let server = Server::start(&["--max-name-length", "100"]);
    let (fitting, too_long) = ("n".repeat(100), "n".repeat(101));
    let (mut client, mut publisher) = (server.client(), server.client());
    for verb in ["SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE"] {
        assert_names(&client.call(&format!("{verb} {too_long}")), "max-name-length");
        assert_eq!(client.call(&format!("{verb} {fitting}")).items()[1].text(), fitting);
    }
    for (verb, deliveries) in [("PUBLISH", "2"), ("MPUBLISH", "2"), ("SPUBLISH", "1")] {
        assert_names(&publisher.call(&format!("{verb} {too_long} x")), "max-name-length");
        publisher.check(&format!("{verb} {fitting} x"), deliveries);
    }
}

#[test]
fn databases() {
    let server = Server::start(&["--databases", "2"]);
    server.client().check("SELECT 1", "OK");
    server.client().check("SELECT 2", "-ERR DB index is out of range");
}

#[test]
fn requests_are_small_until_auth() {
    let server = Server::start(&["--requirepass", "secret"]);
    for (header, complaint) in [("*11\r\n", "multibulk"), ("*1\r\n$16385\r\n", "bulk")] {
        let mut client = server.client();
        client.send_args(["ECHO", &"x".repeat(16_384)]);
        client.send_args(["PUBSUB"; 10]);
        (0..2).for_each(|_| drop(client.read().error().to_owned()));
        client.send_raw(header.as_bytes());
        client.expect(&format!("-ERR Protocol error: unauthenticated {complaint} length"));
        client.expect_closed();
    }
    let mut client = server.client();
    client.check(&format!("AUTH secret ; PUBLISH c {}", "x".repeat(100_000)), "OK");
    client.expect("0");
    client.check("RESET", "RESET");
    client.send_raw(b"*11\r\n");
    client.expect("-ERR Protocol error: unauthenticated multibulk length");
}

#[test]
fn a_declared_length_allocates_nothing() {
    let server = Server::start(&[]);
    let mut admin = server.client();
    let before = admin.info("mem_clients_normal");
    let declare = |header: &str| {
        let mut client = server.client();
        // The pong shows that the server has read the header that came with the ping.
        client.send_raw(format!("PING\r\n{header}").as_bytes());
        client.expect("PONG");
        client.send_raw(b"$1");
        client
    };
    let headers = ["*3\r\n$7\r\nPUBLISH\r\n$1\r\nc\r\n$500000000\r\n", "*2000000000\r\n"];
    let mut waiting: Vec<_> = headers.repeat(10).into_iter().map(declare).collect();
    assert!(admin.info("mem_clients_normal") < before + 2 * MB as u64);

    // The figure does follow bytes that arrive.
    waiting[0].send_raw(&vec![b'x'; 4 * MB]);
    eventually("the bytes are counted", || admin.info("mem_clients_normal") >= 4 * MB as u64);
}

#[test]
fn timeout_closes_idle_clients_and_spares_subscribers() {
    let server = Server::start(&[]);
    let mut listener = subscriber(&server, "c");
    let mut former_subscriber = subscriber(&server, "c");
    former_subscriber.check("UNSUBSCRIBE", "unsubscribe c 0");
    let mut idle = server.client();
    let last_command = Instant::now();
    idle.check("CONFIG SET timeout 1", "OK");
    idle.expect_closed();
    assert!(last_command.elapsed() >= Duration::from_secs(1));
    former_subscriber.expect_closed();
    listener.expect_quiet();
}

#[test]
fn handshake_timeout_closes_only_those_who_never_finish() {
    let authority = Authority::generate();
    let flags = ["--requirepass", "secret", "--tls-auth-clients", "no"];
    let server = Server::with(&flags).tls(&authority.issue("server")).start();
    let mut finished = Client::tls(server.tls_address(), &authority.client_config(None));
    finished.check("AUTH secret", "OK");
    finished.check("CONFIG SET handshake-timeout 1", "OK");

    let connected = Instant::now();
    let (mut silent, mut no_tls, mut chatty) =
        (server.client(), Client::tcp(server.tls_address()), server.client());
    eventually("talking without authenticating no longer helps", || {
        chatty.try_send_raw(b"PING\r\n").is_err() || chatty.try_read().is_none()
    });
    assert!(connected.elapsed() >= Duration::from_secs(1));
    silent.read_to_end();
    no_tls.read_to_end();
    finished.check("PING", "PONG");
}

/// Linux can lower the limit of a running process, which takes it past what `maxclients` guards.
#[cfg(target_os = "linux")]
#[test]
fn running_out_of_descriptors_is_survived() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let server = Server::start(&[]);
    let (mut listener, mut publisher) = (subscriber(&server, "c"), server.client().resp3());
    let limit = Some(server.open_descriptors() as u64 + 10);
    let pid = Pid::from_raw(server.pid() as i32);
    prlimit(pid, Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();

    let crowd: Vec<_> = (0..30).map(|_| server.client()).collect();
    server.wait_for_log("Too many open files");
    for _ in 0..200 {
        assert_eq!(publisher.publish("c", "x"), 1);
        listener.expect("message c x");
    }
    assert!(server.log().matches("Too many open files").count() < 100, "the log is flooded");

    drop(crowd);
    eventually("new clients are served again", || {
        let mut client = server.client();
        client.try_send_raw(b"PING\r\n").is_ok()
            && client.try_read().is_some_and(|reply| reply.to_string() == "PONG")
    });
}
