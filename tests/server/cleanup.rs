//! A connection that ends, in whatever way and state, leaves nothing behind.

use std::net::Shutdown;

use crate::support::{Client, Server, eventually};
use crate::traffic::{expect_numbers, narrow_subscriber, publish_numbered, subscriber};

/// A client with every kind of subscription, an open transaction and an unread backlog.
fn busy_client(server: &Server, admin: &mut Client, name: &str) -> Client {
    let mut client = Client::narrow(server.address()).resp3();
    for verb in ["CLIENT SETNAME", "SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE"] {
        client.call(&format!("{verb} {name}"));
    }
    client.check("MULTI", "OK");
    client.check(&format!("PUBLISH witness {}", "x".repeat(100_000)), "QUEUED");
    assert_eq!(publish_numbered(admin, name, 0..10, 50_000), [2; 10]);
    client
}

#[test]
fn every_ending_frees_subscriptions_memory_and_descriptors() {
    let server = Server::start(&[]);
    let (mut witness, mut admin) = (subscriber(&server, "witness"), server.client());
    let (memory, descriptors) = (admin.info("mem_clients_normal"), server.open_descriptors());

    drop(busy_client(&server, &mut admin, "closes"));
    busy_client(&server, &mut admin, "resets").reset();
    busy_client(&server, &mut admin, "stops-midway").send_raw(b"*2\r\n$4\r\nECHO\r\n$100\r\nhalf");
    for (name, last_words) in [("quits", "QUIT\r\n"), ("errs", "*1\r\n?\r\n")] {
        let mut client = busy_client(&server, &mut admin, name);
        client.send_raw(last_words.as_bytes());
        client.read_to_end();
    }
    let killed = busy_client(&server, &mut admin, "killed");
    let address = killed.socket().local_addr().unwrap().as_socket().unwrap();
    admin.check(&format!("CLIENT KILL {address}"), "OK");

    eventually("the clients are gone", || admin.info("connected_clients") == 2);
    eventually("their subscriptions are gone", || {
        let replies = ["CHANNELS", "SHARDCHANNELS", "NUMPAT"]
            .map(|ask| admin.call(&format!("PUBSUB {ask}")).to_string());
        replies == ["witness", "", "0"]
    });
    eventually("their buffers are freed", || admin.info("mem_clients_normal") < memory + 50_000);
    eventually("their sockets are closed", || server.open_descriptors() == descriptors);
    assert_eq!(admin.call("CLIENT LIST").text().lines().count(), 2);
    witness.expect_quiet();
}

#[test]
fn a_new_connection_inherits_nothing_from_a_closed_one() {
    let server = Server::start(&["--workers", "1"]);
    let mut publisher = server.client();
    for _ in 0..100 {
        let mut old = server.client().resp3();
        old.subscribe("old");
        publisher.send("PUBLISH old x ; PUBLISH old y");
        old.reset();
        let mut new = subscriber(&server, "new");
        publisher.send("PUBLISH old z");
        (0..3).for_each(|_| drop(publisher.read()));
        new.send("PING");
        assert_eq!(new.read_raw(), b"*2\r\n$4\r\npong\r\n$0\r\n\r\n");
    }
}

#[test]
fn quit_delivers_the_backlog_first() {
    let server = Server::start(&[]);
    let (mut client, mut publisher) = (narrow_subscriber(&server, "c"), server.client());
    publish_numbered(&mut publisher, "c", 0..100, 20_000);
    client.send("QUIT");
    expect_numbers(&mut client, 0..100);
    client.expect("OK");
    client.expect_closed();
}

/// What `printf ... | nc` and fire-and-forget publishers do.
#[test]
fn commands_sent_just_before_a_close_are_run() {
    let server = Server::start(&[]);
    let mut listener = subscriber(&server, "c");
    let mut half_closed = server.client();
    half_closed.send("PUBLISH c 0 ; PUBLISH c 1");
    half_closed.socket().shutdown(Shutdown::Write).unwrap();
    assert_eq!(half_closed.read_to_end(), b":1\r\n:1\r\n");
    server.client().send("PUBLISH c 2");
    expect_numbers(&mut listener, 0..3);
}
