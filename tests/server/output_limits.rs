//! Clients that do not read: when they are closed, and when they are only paused.

use std::io::ErrorKind;

use crate::support::{Client, Server, encode, eventually};
use crate::traffic::{expect_numbers, narrow_subscriber, number, numbered, publish_numbered, subscriber};

const MB: usize = 1024 * 1024;

/// A close is counted only after the client has left its channels.
#[track_caller]
fn expect_one_close(admin: &mut Client, counter: &str) {
    eventually("the close is counted", || admin.info(counter) > 0);
    assert_eq!(admin.info(counter), 1);
}

#[test]
fn the_default_hard_limit_is_32_mb() {
    let server = Server::start(&[]);
    let (mut stuck, mut healthy, mut publisher) =
        (narrow_subscriber(&server, "c"), subscriber(&server, "c"), server.client());
    for turn in 0..34 {
        let count = publisher.publish("c", numbered(turn, MB));
        assert!(count == 2 || turn >= 32, "closed with only {turn} MB unread");
        expect_numbers(&mut healthy, turn..turn + 1);
    }
    eventually("the stuck subscriber is gone", || publisher.numsub("c") == 1);
    assert!(stuck.try_read().is_none());
    expect_one_close(&mut publisher, "client_output_buffer_limit_disconnections");
}

#[test]
fn a_close_leaves_no_gap_and_is_logged_with_client_reason_and_backlog() {
    let server = Server::start(&["--client-output-buffer-limit", "pubsub 1mb 0 0"]);
    let (mut stuck, mut publisher) = (narrow_subscriber(&server, "c"), server.client());
    let address = stuck.socket().local_addr().unwrap().as_socket().unwrap();
    publish_numbered(&mut publisher, "c", 0..2000, 1000);

    let line = server.wait_for_log(&address.to_string());
    assert!(line.contains("limit") && line.contains("backlog"), "{line}");
    let numbers: Vec<_> = std::iter::from_fn(|| number(&stuck.try_read()?)).collect();
    assert!(numbers.len() < 2000 && numbers.iter().copied().eq(0..numbers.len() as u64));
}

#[test]
fn many_closes_are_all_counted_but_not_all_logged() {
    let server = Server::start(&["--client-output-buffer-limit", "pubsub 100kb 0 0"]);
    let _stuck: Vec<_> = (0..200).map(|_| narrow_subscriber(&server, "c")).collect();
    let mut publisher = server.client();
    assert_eq!(publisher.publish("c", vec![b'x'; MB]), 200);
    eventually("all are counted", || publisher.info("client_output_buffer_limit_disconnections") == 200);
    server.wait_for_log("backlog");
    assert!(server.log().lines().count() < 100);
}

#[test]
fn a_lower_limit_applies_to_a_backlog_that_exists() {
    let server = Server::start(&[]);
    let (_stuck, mut admin) = (narrow_subscriber(&server, "c"), server.client());
    assert_eq!(publish_numbered(&mut admin, "c", 0..20, 100_000), [1; 20]);
    let reply = admin.call_args(["CONFIG", "SET", "client-output-buffer-limit", "pubsub 1mb 0 0"]);
    assert_eq!(reply.text(), "OK");
    admin.publish("c", "one more");
    eventually("the subscriber is gone", || admin.numsub("c") == 0);
}

#[test]
fn the_normal_class_has_its_own_limit() {
    let server = Server::start(&["--client-output-buffer-limit", "normal 500kb 0 0"]);
    let (mut listener, mut admin) = (narrow_subscriber(&server, "c"), server.client());
    assert_eq!(publish_numbered(&mut admin, "c", 0..2, MB), [1; 2]);
    let mut client = Client::narrow(server.address());
    client.send_args(["ECHO", &"x".repeat(MB)]);
    eventually("the client is closed", || admin.info("client_output_buffer_limit_disconnections") == 1);
    assert!(client.try_read().is_none());
    expect_numbers(&mut listener, 0..2);
}

#[test]
fn maxmemory_clients_closes_the_largest_holder_first() {
    let server = Server::start(&["--maxmemory-clients", "8mb"]);
    let mut publisher = server.client();
    let [mut small, mut large, mut last] =
        ["small", "large", "last"].map(|name| narrow_subscriber(&server, name));
    // The one that crosses the cap is not the largest.
    for (channel, messages) in [("small", 10), ("large", 55), ("last", 30)] {
        for turn in 0..messages {
            assert_eq!(publisher.publish(channel, numbered(turn, 100_000)), 1);
        }
    }
    eventually("the largest is gone", || publisher.numsub("large") == 0);
    eventually("memory is under the cap", || publisher.info("mem_clients_normal") < 8 * MB as u64);
    large.read_to_end();
    expect_numbers(&mut small, 0..10);
    expect_numbers(&mut last, 0..30);
    expect_one_close(&mut publisher, "evicted_clients");
    server.wait_for_log("maxmemory_clients");
}

#[test]
fn maxmemory_clients_spares_a_client_that_asks() {
    let server = Server::start(&["--maxmemory-clients", "8mb"]);
    let (mut spared, mut publisher) = (Client::narrow(server.address()), server.client());
    spared.check("CLIENT NO-EVICT ON", "OK");
    spared.check("CLIENT NO-TOUCH ON", "OK");
    assert!(spared.call("CLIENT INFO").text().contains(" flags=eT "));
    spared.subscribe("spared");
    let _other = narrow_subscriber(&server, "other");
    for (channel, messages) in [("spared", 60), ("other", 40)] {
        (0..messages).for_each(|turn| _ = publisher.publish(channel, numbered(turn, 100_000)));
    }
    eventually("the smaller one is gone", || publisher.numsub("other") == 0);
    expect_numbers(&mut spared, 0..60);
}

#[test]
fn maxmemory_clients_counts_the_names_of_subscriptions() {
    let server = Server::start(&["--maxmemory-clients", "4mb"]);
    let (mut bystander, mut hoarder) = (subscriber(&server, "c"), server.client());
    let mut holds = |name| {
        hoarder.try_send_raw(&encode(["SUBSCRIBE", &numbered(name, 10_000)])).is_ok()
            && hoarder.try_read().is_some()
    };
    assert!(!(0..10_000).all(&mut holds));
    bystander.expect_quiet();
    eventually("it is counted", || server.client().info("evicted_clients") == 1);
}

#[test]
fn maxmemory_clients_counts_a_shared_backlog_once() {
    let server = Server::start(&["--maxmemory-clients", "8mb"]);
    let mut paused: Vec<_> = (0..20).map(|_| narrow_subscriber(&server, "c")).collect();
    assert_eq!(publish_numbered(&mut server.client(), "c", 0..20, 100_000), [20; 20]);
    paused.iter_mut().for_each(|client| expect_numbers(client, 0..20));
}

#[test]
fn maxmemory_clients_covers_unfinished_requests() {
    let server = Server::start(&["--maxmemory-clients", "4mb"]);
    let (mut bystander, mut hoarder) = (subscriber(&server, "c"), server.client());
    let request = encode(["ECHO", &"x".repeat(16 * MB)]);
    // The server may close the connection before it has taken all of this.
    let _ = hoarder.try_send_raw(&request[..8 * MB]);
    hoarder.read_to_end();
    bystander.expect_quiet();
    expect_one_close(&mut server.client(), "evicted_clients");
}

#[test]
fn a_whole_pipeline_can_be_written_before_any_reply_is_read() {
    let server = Server::start(&[]);
    let mut client = Client::narrow(server.address());
    (0..2000).for_each(|turn| client.send_args(["ECHO", &numbered(turn, 10_000)]));
    (0..2000).for_each(|turn| client.expect(&numbered(turn, 10_000)));
}

/// Writes requests until the server stops taking them, then reads, and must get every reply.
fn assert_paused_then_served(server: &Server, mut client: Client) {
    const REQUESTS: u64 = 4000;
    let mut admin = server.client();
    let requests: Vec<_> = (0..REQUESTS).flat_map(|turn| encode(["ECHO", &numbered(turn, 10_000)])).collect();

    client.socket().set_nonblocking(true).unwrap();
    let (mut written, mut refusals) = (0, 0);
    eventually("the server stops reading", || {
        while let Some(count) = match client.socket().send(&requests[written..]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            outcome => Some(outcome.unwrap()),
        } {
            (written, refusals) = (written + count, 0);
            assert!(written < requests.len(), "the server took 40 MB of requests");
        }
        // Each round trip gives the server a turn in which it could have read more.
        refusals += u32::from(admin.info("mem_clients_normal") >= MB as u64);
        refusals == 10
    });
    assert!(admin.info("mem_clients_normal") < 6 * MB as u64);

    client.socket().set_nonblocking(false).unwrap();
    let mut writer = client.writer();
    std::thread::scope(|scope| {
        scope.spawn(|| writer.send_raw(&requests[written..]));
        (0..REQUESTS).for_each(|turn| client.expect(&numbered(turn, 10_000)));
    });
    client.expect_quiet();
}

#[test]
fn a_pipeliner_that_never_reads_is_paused_and_later_served() {
    let server = Server::start(&["--client-reply-buffer-limit", "1mb"]);
    assert_paused_then_served(&server, Client::narrow(server.address()));
}

#[test]
fn so_is_one_that_has_subscribed() {
    let server = Server::start(&["--client-reply-buffer-limit", "1mb"]);
    let mut client = Client::narrow(server.address()).resp3();
    client.subscribe("c");
    assert_paused_then_served(&server, client);
}
