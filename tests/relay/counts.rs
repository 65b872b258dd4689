//! `pubsub-counts`: subscriber counts over all nodes, by roll call.

use crate::backbone::{fanwire, nats_with, url};
use crate::node::{self, assert_error, assert_undisturbed, subscriber};
use crate::support::peers::Peer;
use crate::support::{Client, Server, Signal, eventually};

const ALL: [&str; 2] = ["--pubsub-counts", "all"];
const CHANNEL: &str = "__fanwire__:roll-call";
const WARNING: &str = "set 'pubsub-counts all' on every node";
const LEFT_OUT: &str = "did not answer a roll call";

fn below(parent: &Server, args: &[&str]) -> Server {
    node::start(&format!("redis://{}", parent.address()), args)
}

/// Returns once the node has joined, so that the others know of it.
fn joined(node: Server) -> Server {
    node.client().numsub("any");
    node
}

fn counts_add_up(url: &str) {
    let mut nodes = [(); 3].map(|()| node::start(url, &ALL)).map(joined);
    let mut listeners: Vec<_> = [0, 1, 1, 2, 2, 2].map(|at| subscriber(&nodes[at], &["c"])).into();
    listeners[0].check("PSUBSCRIBE *", "psubscribe * 2");
    listeners[1].check("SSUBSCRIBE c", "ssubscribe c 1");
    for node in &nodes {
        node.client().check("PUBSUB NUMSUB c none c", "c 6 none 0 c 6");
        node.client().check("PUBSUB SHARDNUMSUB c", "c 1");
        node.client().check("PUBSUB NUMSUB", "");
    }
    let many =
        (0..3000).map(|number| if number % 1000 == 999 { "c".into() } else { format!("{number:0200}") });
    let reply = nodes[0].client().call_args(["PUBSUB".into(), "NUMSUB".into()].into_iter().chain(many));
    let counts = reply.items().chunks(2).map(|pair| pair[1].integer());
    assert!(counts.eq((0..3000).map(|number| if number % 1000 == 999 { 6 } else { 0 })));
    listeners[0].expect_quiet();

    // A node that is frozen is left out, and is counted again once it is back.
    nodes[2].signal(Signal::STOP);
    eventually("the frozen node is left out", || nodes[0].client().numsub("c") == 3);
    assert_eq!(nodes[1].client().numsub("c"), 3);
    nodes[2].signal(Signal::CONT);
    eventually("the node is counted again", || nodes[0].client().numsub("c") == 6);

    nodes[1].signal(Signal::TERM);
    assert!(nodes[1].wait_for_exit().success());
    assert_eq!(nodes[0].client().numsub("c"), 4);
    assert!(nodes.iter().all(|node| !node.log().contains(WARNING)));
}

#[test]
fn counts_add_up_on_fanwire() {
    counts_add_up(&url("redis", &fanwire(&[])));
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn counts_add_up_on_redis() {
    counts_add_up(&url("redis", &Peer::redis(&[])));
}

#[test]
#[ignore = "needs NATS: run scripts/test"]
fn counts_add_up_on_nats() {
    counts_add_up(&url("nats", &Peer::nats(&[])));
}

#[test]
fn a_dead_node_is_waited_for_once_in_all() {
    let upstream = fanwire(&[]);
    let [first, second, dead] = [(); 3].map(|()| node::start(&url("redis", &upstream), &ALL)).map(joined);
    let _listeners = [&first, &second, &dead].map(|node| subscriber(node, &["c"]));
    drop(dead);
    for node in [&first, &second, &first, &second] {
        assert_eq!(node.client().numsub("c"), 2);
    }
    first.wait_for_log(LEFT_OUT);
    assert_eq!([first, second].map(|node| node.log().matches(LEFT_OUT).count()), [1, 0]);
}

#[test]
fn a_tree_counts_the_clients_of_every_level_and_no_link() {
    let root = Server::start(&ALL);
    let middles = [below(&root, &ALL), below(&root, &[])];
    let leaves = middles.each_ref().map(|middle| joined(below(middle, &ALL)));
    let servers = [&root, &middles[0], &middles[1], &leaves[0], &leaves[1]];
    let _listeners = servers.map(|server| subscriber(server, &["c"]));
    for server in [&root, &middles[0], &leaves[0], &leaves[1]] {
        assert_eq!(server.client().numsub("c"), 5);
    }
}

#[test]
fn counts_come_back_after_the_upstream_does() {
    let mut upstream = fanwire(&[]);
    let nodes = [(); 2].map(|()| node::start(&url("redis", &upstream), &ALL)).map(joined);
    upstream.kill();
    nodes.iter().for_each(|node| node::wait_for_link(node, "down"));
    assert_error(&nodes[0].client().call("PUBSUB NUMSUB c"), "UPSTREAMDOWN");
    upstream.restart();
    nodes.iter().for_each(|node| node::wait_for_link(node, "up"));
    let _listeners = nodes.each_ref().map(|node| subscriber(node, &["c"]));
    nodes.iter().for_each(|node| assert_eq!(node.client().numsub("c"), 2));
}

#[test]
fn a_node_s_own_clients_can_neither_publish_nor_hear_the_roll_call() {
    let upstream = fanwire(&[]);
    let node = node::start(&url("redis", &upstream), &ALL);
    for mut client in [node.client(), Client::tcp(upstream.addr())] {
        assert_error(&client.call(&format!("PUBLISH {CHANNEL} x")), "reserved");
        assert_error(&client.call(&format!("SUBSCRIBE c {CHANNEL}")), "reserved");
        client.check(&format!("PSUBSCRIBE {CHANNEL}"), &format!("psubscribe {CHANNEL} 1"));
        client.check("PSUBSCRIBE *", "psubscribe * 2");
        assert_eq!(node.client().numsub("c"), 0);
        client.expect_quiet();
    }
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn other_messages_on_the_roll_call_s_channel_harm_nobody() {
    let upstream = Peer::redis(&[]);
    let node = joined(node::start(&url("redis", &upstream), &ALL));
    let mut listener = subscriber(&node, &["c"]);
    for payload in [&b""[..], b"hello", b"12345678C12345678\xff\xff\xff\xff\xff\xff\xff\xff"] {
        assert_eq!(Client::tcp(upstream.addr()).publish(CHANNEL, payload), 1);
    }
    assert_eq!(node.client().numsub("c"), 1);
    assert_undisturbed(&node, &mut listener);
}

fn is_refused(url: &str) -> Server {
    let node = node::start(url, &ALL);
    let mut listener = subscriber(&node, &["c"]);
    assert_error(&node.client().call("PUBSUB NUMSUB c"), "ERR the upstream refused");
    assert_undisturbed(&node, &mut listener);
    node
}

#[test]
fn a_refusal_is_an_error_until_the_right_is_given() {
    let upstream = fanwire(&["--user", "relay on >secret &* +@pubsub +info"]);
    let node = is_refused(&format!("redis://relay:secret@{}", upstream.addr()));
    Client::tcp(upstream.addr()).check("ACL SETUSER relay +rollcall", "OK");
    eventually("the node joins", || node.client().call("PUBSUB NUMSUB none").to_string() == "none 0");
}

#[test]
#[ignore = "needs Redis and NATS: run scripts/test"]
fn a_refusal_by_redis_or_nats_is_an_error() {
    let redis = Peer::redis(&["--user", "relay", "on", ">secret", "&c", "+@all"]);
    is_refused(&format!("redis://relay:secret@{}", redis.addr()));
    let nats = nats_with(
        "authorization {users: [{user: relay, password: secret, permissions: {publish: fanwire.c}}]}",
    );
    is_refused(&format!("nats://relay:secret@{}", nats.addr()));
}

#[test]
fn a_transaction_gets_an_error_and_never_a_local_count() {
    let upstream = fanwire(&[]);
    let node = node::start(&url("redis", &upstream), &ALL);
    let mut client = node.client();
    client.send("MULTI ; PUBSUB NUMSUB c ; EXEC");
    ["OK", "QUEUED"].into_iter().for_each(|reply| client.expect(reply));
    assert_error(&client.read().items()[0], "inside a transaction");
}

#[test]
fn by_default_a_node_counts_its_own_and_warns_once() {
    let upstream = Server::start(&[]);
    let mut nodes = [(); 2].map(|()| below(&upstream, &[]));
    let _listeners = nodes.each_ref().map(|node| subscriber(node, &["c"]));
    assert_eq!(
        [nodes[0].client().numsub("c"), nodes[0].client().numsub("c"), upstream.client().numsub("c")],
        [1, 1, 2]
    );
    upstream.client().check("PUBSUB CHANNELS", "c");
    for (node, warnings) in nodes.iter_mut().zip([1, 0]) {
        node.signal(Signal::TERM);
        node.wait_for_exit();
        assert_eq!(node.log().matches(WARNING).count(), warnings);
    }
    assert!(!upstream.log().contains(WARNING));
}
