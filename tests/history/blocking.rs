//! Readers that wait in `XREAD BLOCK`.

use crate::reading::{payloads, position, wait_for_blocked, xread};
use crate::support::{Server, Signal, eventually};

const KEEP: [&str; 4] = ["--history", "*", "3", "0"];
const WAIT: &str = "XREAD BLOCK 0 STREAMS a b $ $";

#[test]
fn every_reader_wakes_for_its_channels_and_then_goes_on_with_its_pipeline() {
    let server = Server::start(&KEEP);
    let mut readers: Vec<_> = (0..50).map(|_| server.client()).collect();
    for reader in &mut readers {
        reader.send(&format!("ECHO before ; {WAIT} ; ECHO after"));
        reader.expect("before");
    }
    wait_for_blocked(&server, 50);
    let mut publisher = server.client();
    assert_eq!(publisher.call("CLIENT LIST").text().matches(" flags=b ").count(), 50);
    publisher.publish("other", "no");
    readers[0].send("ECHO sent-while-blocked");
    publisher.check("MPUBLISH b 1 2", "0");
    for reader in &mut readers {
        assert_eq!(payloads(&reader.read()), "1 2");
        reader.expect("after");
    }
    readers[0].expect("sent-while-blocked");
    wait_for_blocked(&server, 0);
}

#[test]
fn a_burst_beyond_the_count_is_a_loss_to_a_reader_that_waits() {
    let server = Server::start(&KEEP);
    let mut reader = server.client();
    reader.send(WAIT);
    wait_for_blocked(&server, 1);
    server.client().check("MPUBLISH a 1 2 3 4", "0");
    assert_eq!(payloads(&reader.read()), "LOST");
}

#[test]
fn a_wait_that_runs_out_gives_nothing_and_keeps_the_cursor_good() {
    let server = Server::start(&KEEP);
    let mut reader = server.client();
    let cursor = position(&mut reader, "a");
    reader.send(&xread("BLOCK 10", &["a"], cursor));
    assert_eq!(reader.read_raw(), b"*-1\r\n");
    reader.publish("a", "x");
    assert_eq!(payloads(&reader.call(&xread("BLOCK 10", &["a"], cursor))), "x");
}

#[test]
fn a_subscriber_gets_its_messages_while_it_waits() {
    let server = Server::start(&KEEP);
    let (mut reader, mut publisher) = (server.client().resp3(), server.client());
    reader.subscribe("news");
    reader.send(WAIT);
    wait_for_blocked(&server, 1);
    publisher.publish("news", "flash");
    reader.expect("message news flash");
    publisher.publish("a", "x");
    reader.expect(&format!("a {} data x", position(&mut publisher, "a")));
}

#[test]
fn a_reader_outlasts_the_idle_timeout() {
    let server = Server::with(&KEEP).args(&["--timeout", "1"]).start();
    let mut reader = server.client();
    reader.send(WAIT);
    wait_for_blocked(&server, 1);
    server.client().expect_closed();
    server.client().publish("a", "x");
    assert_eq!(payloads(&reader.read()), "x");
}

#[test]
fn a_reader_ends_with_its_peer_a_kill_a_revocation_or_a_shutdown() {
    let mut server = Server::with(&KEEP).args(&["--user", "u on nopass +@all &a &b"]).start();
    let mut admin = server.client();
    let blocked = |server: &Server| {
        let mut reader = server.client();
        reader.check("AUTH u x", "OK");
        reader.send(WAIT);
        wait_for_blocked(server, 1);
        reader
    };
    let mut leaving = blocked(&server);
    leaving.send("PING");
    drop(leaving);
    wait_for_blocked(&server, 0);
    // The kill below would count it until then.
    eventually("the reader is forgotten", || !admin.call("CLIENT LIST").text().contains(" user=u "));

    let mut killed = blocked(&server);
    admin.check("CLIENT KILL USER u", "1");
    killed.expect_closed();
    wait_for_blocked(&server, 0);

    for revocation in ["resetchannels &a", "-xread"] {
        let mut revoked = blocked(&server);
        admin.check(&format!("ACL SETUSER u {revocation}"), "OK");
        revoked.expect_closed();
        wait_for_blocked(&server, 0);
        admin.check("ACL SETUSER u +@all &b", "OK");
    }

    let mut unaffected = blocked(&server);
    admin.check("ACL SETUSER u &c", "OK");
    admin.publish("a", "x");
    assert_eq!(payloads(&unaffected.read()), "x");

    let mut last = blocked(&server);
    server.signal(Signal::TERM);
    last.expect_closed();
    assert!(server.wait_for_exit().success());
}
