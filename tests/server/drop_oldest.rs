//! The `drop-oldest` policy: whole messages only, and an exact notice at the place of each gap.

use crate::metrics::scrape;
use crate::support::{Authority, Client, Server, Value, eventually};
use crate::traffic::{expect_numbers, narrow_subscriber, number, publish_numbered, subscriber};

const LOST: &str = "__fanwire__:lost";
const LIMIT: [&str; 2] = ["--client-output-buffer-limit", "pubsub 256kb 0 0"];

fn start(policy: &str) -> Server {
    Server::with(&LIMIT).args(&["--slow-subscriber-policy", policy]).start()
}

/// Follows numbered messages, and insists that each gap is announced, where it is, with its size.
struct Follower {
    client: Client,
    next: u64,
    notices: u64,
    lost: u64,
}

impl Follower {
    fn new(mut client: Client, join: &str) -> Self {
        client.subscribe(LOST);
        client.call(join);
        Self { client, next: 0, notices: 0, lost: 0 }
    }

    /// Accounts for one frame, and returns it if it is a reply.
    fn step(&mut self) -> Option<Value> {
        let frame = self.client.read();
        let Some(number) = number(&frame) else { return Some(frame) };
        if frame.items()[1].text() == LOST {
            assert_eq!(frame.to_string(), format!("message {LOST} {number}"));
            assert!(number > 0);
            self.notices += 1;
            self.lost += number;
            self.next += number;
        } else {
            assert_eq!(number, self.next, "a gap does not match its notice");
            self.next += 1;
        }
        None
    }

    fn next_reply(&mut self) -> Value {
        std::iter::repeat_with(|| self.step()).flatten().next().unwrap()
    }

    /// Reads all that was published, without sending anything that might prompt the server.
    fn catch_up(&mut self, published: u64) {
        while self.next < published {
            assert_eq!(self.step(), None);
        }
        assert_eq!(self.next, published);
    }
}

/// Three bursts, each far over the limit, with messages of very different sizes.
fn assert_exact_notices(server: &Server, client: Client, join: &str) {
    let (mut follower, mut publisher) = (Follower::new(client, join), server.client());
    let mut published = 0;
    for (messages, size) in [(2000, 1000), (30_000, 30), (40, 50_000)] {
        let (counts, notices) =
            (publish_numbered(&mut publisher, "c", published..published + messages, size), follower.notices);
        assert!(counts.iter().all(|&count| count == 1));
        published += messages;
        follower.catch_up(published - 1);
        assert_eq!(number(&follower.client.read()), Some(published - 1), "the newest message is kept");
        follower.next += 1;
        assert!(follower.notices > notices, "nothing was dropped from messages of {size} bytes");
    }
    follower.client.expect_quiet();
}

#[test]
fn notices_are_exact_in_resp2() {
    let server = start("drop-oldest");
    assert_exact_notices(&server, Client::narrow(server.address()), "SUBSCRIBE c");
}

#[test]
fn notices_are_exact_in_resp3_and_for_patterns() {
    let server = start("drop-oldest");
    assert_exact_notices(&server, Client::narrow(server.address()).resp3(), "PSUBSCRIBE c*");
}

#[test]
fn notices_are_exact_over_tls() {
    let authority = Authority::generate();
    let flags = ["--slow-subscriber-policy", "drop-oldest", "--tls-auth-clients", "no"];
    let server = Server::with(&LIMIT).args(&flags).tls(&authority.issue("server")).start();
    let client = Client::narrow(server.tls_address()).into_tls(&authority.client_config(None));
    assert_exact_notices(&server, client, "SUBSCRIBE c");
}

#[test]
fn a_notice_has_the_frame_type_of_its_protocol() {
    let server = start("drop-oldest");
    let clients = [(Client::narrow(server.address()), '*'), (Client::narrow(server.address()).resp3(), '>')];
    for (client, kind) in clients {
        let mut client = Follower::new(client, "SUBSCRIBE c").client;
        publish_numbered(&mut server.client(), "c", 0..200, 10_000);
        let notice = format!("{kind}3\r\n$7\r\nmessage\r\n$16\r\n{LOST}\r\n$");
        while !client.read_raw().starts_with(notice.as_bytes()) {}
    }
}

#[test]
fn replies_are_never_dropped_and_keep_their_places() {
    let server = start("drop-oldest");
    for client in [Client::narrow(server.address()), Client::narrow(server.address()).resp3()] {
        let (mut follower, mut publisher) = (Follower::new(client, "SUBSCRIBE c"), server.client());
        for round in 0..10 {
            publish_numbered(&mut publisher, "c", round * 50..(round + 1) * 50, 10_000);
            follower.client.send(&format!("SUBSCRIBE mark{round}"));
            eventually("the command has run", || publisher.numsub(&format!("mark{round}")) == 1);
        }
        for round in 0..10 {
            assert_eq!(follower.next_reply().to_string(), format!("subscribe mark{round} {}", round + 3));
            assert_eq!(follower.next, (round + 1) * 50, "a reply and a gap changed places");
        }
        assert!(follower.lost > 400);
        follower.client.check("RESET", "RESET");
    }
}

#[test]
fn a_subscriber_that_reads_slowly_can_account_for_everything() {
    let server = start("drop-oldest");
    let mut follower = Follower::new(Client::narrow(server.address()), "SUBSCRIBE c");
    let (mut healthy, mut publisher) = (subscriber(&server, "c"), server.client());
    for round in 0..100 {
        let numbers = round * 50..(round + 1) * 50;
        assert_eq!(publish_numbered(&mut publisher, "c", numbers.clone(), 1000), [2; 50]);
        expect_numbers(&mut healthy, numbers);
        (0..10).for_each(|_| assert_eq!(follower.step(), None));
    }
    follower.catch_up(5000);
    assert!(follower.notices > 1);
}

#[test]
fn a_message_larger_than_the_limit_is_delivered_or_announced() {
    let server = start("drop-oldest");
    let mut follower = Follower::new(Client::narrow(server.address()), "SUBSCRIBE c");
    assert_eq!(publish_numbered(&mut server.client(), "c", 0..3, 1_000_000), [1; 3]);
    follower.catch_up(3);
    follower.client.expect_quiet();
}

#[test]
fn the_soft_limit_drops_too() {
    let flags =
        ["--client-output-buffer-limit", "pubsub 0 256kb 1", "--slow-subscriber-policy", "drop-oldest"];
    let server = Server::with(&flags).metrics().start();
    let (mut follower, mut publisher) =
        (Follower::new(Client::narrow(server.address()), "SUBSCRIBE c"), server.client());
    publish_numbered(&mut publisher, "c", 0..400, 10_000);
    eventually("the backlog is cut", || {
        scrape(&server)["deliveries_dropped_total{reason=\"drop_oldest\"}"] > 0.0
    });
    follower.catch_up(400);
    assert!(follower.lost > 0);
}

#[test]
fn a_subscriber_that_cannot_be_told_is_disconnected() {
    let server = start("drop-oldest");
    let _never_asked = narrow_subscriber(&server, "c");
    let mut no_longer_asks = Follower::new(Client::narrow(server.address()), "SUBSCRIBE c").client;
    no_longer_asks.check(&format!("UNSUBSCRIBE {LOST}"), &format!("unsubscribe {LOST} 1"));
    let mut publisher = server.client();
    publish_numbered(&mut publisher, "c", 0..200, 10_000);
    eventually("both are gone", || publisher.numsub("c") == 0);
}

#[test]
fn a_client_can_choose_its_own_policy() {
    for (server_policy, choices, survives) in [
        ("disconnect", &[][..], false),
        ("disconnect", &["drop-oldest"], true),
        ("disconnect", &["drop-oldest", "default"], false),
        ("drop-oldest", &["disconnect"], false),
        ("drop-oldest", &["disconnect", "DEFAULT"], true),
    ] {
        let server = start(server_policy);
        let (mut client, mut publisher) = (Client::narrow(server.address()), server.client());
        client.call("CLIENT SLOW-SUBSCRIBER-POLICY sometimes").error();
        choices
            .iter()
            .for_each(|choice| client.check(&format!("CLIENT SLOW-SUBSCRIBER-POLICY {choice}"), "OK"));
        let mut follower = Follower::new(client, "SUBSCRIBE c");
        publish_numbered(&mut publisher, "c", 0..200, 10_000);
        if survives {
            follower.catch_up(200);
            assert!(follower.lost > 0);
        } else {
            eventually("the subscriber is gone", || publisher.numsub("c") == 0);
        }
    }
}

#[test]
fn a_backlog_of_replies_that_leaves_no_room_for_messages_is_closed() {
    let server = start("drop-oldest");
    let (mut client, mut publisher) = (Client::narrow(server.address()).resp3(), server.client());
    [LOST, "c"].into_iter().for_each(|channel| client.subscribe(channel));
    let (payload, mut asked_bytes) = ("x".repeat(4000), 0);
    eventually("replies fill most of the limit", || {
        let list = publisher.call("CLIENT LIST TYPE pubsub");
        let [held, written] = ["omem=", "tot-net-out="].map(|name| {
            list.text()
                .split(' ')
                .find_map(|field| field.strip_prefix(name))
                .unwrap()
                .parse::<usize>()
                .unwrap()
        });
        let is_full = held > 240_000;
        // One request at a time, since several that the server found at once could pass the limit.
        if !is_full && held + written >= asked_bytes {
            client.send_args(["ECHO", &payload]);
            asked_bytes += format!("${}\r\n{payload}\r\n", payload.len()).len();
        }
        is_full
    });
    publish_numbered(&mut publisher, "c", 0..1000, 100);
    eventually("the subscriber is gone", || publisher.numsub("c") == 0);
}
