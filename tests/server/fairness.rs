//! One client's heavy work stalls no other. Where that work would outlast the test's patience many times
//! over, the others can only finish by being served in the middle of it.

use crate::metrics::scrape;
use crate::support::{Client, Server, encode, eventually};
use crate::traffic::{churn, crowd_permit, expect_numbers, narrow_subscriber, publish_numbered, subscriber};

const ONE_WORKER: [&str; 2] = ["--workers", "1"];

fn assert_others_are_served(server: &Server) {
    let (mut listener, mut publisher) = (server.client(), server.client());
    for turn in 0..20 {
        listener.subscribe("c");
        assert_eq!(publisher.publish("c", turn.to_string()), 1);
        expect_numbers(&mut listener, turn..turn + 1);
        listener.check("UNSUBSCRIBE", "unsubscribe c 0");
    }
}

/// Returns once the server has read `request`, and so has begun to run it.
fn start_work(server: &Server, request: &[u8]) -> Client {
    let (mut client, mut admin) = (server.client(), server.client());
    let id = client.call("CLIENT ID");
    client.send_raw(request);
    eventually("the server has read the request", || {
        let description = admin.call(&format!("CLIENT LIST ID {id}"));
        let received = description.text().split(' ').find_map(|field| field.strip_prefix("tot-net-in="));
        received.unwrap().parse::<usize>().unwrap() > request.len()
    });
    client
}

/// A pattern and a name whose matching takes the product of their lengths.
fn costly_pair() -> (String, String) {
    (format!("*{}b*", "[a]?".repeat(200_000)), "a".repeat(1_000_000))
}

#[test]
fn a_pattern_of_many_stars_is_not_exponential() {
    let server = Server::start(&ONE_WORKER);
    let mut listener = server.client();
    listener.call(&format!("PSUBSCRIBE {}b*", "*a".repeat(100)));
    assert_eq!(server.client().publish(&"a".repeat(300), "x"), 0);
    assert_eq!(server.client().publish(&("a".repeat(300) + "b"), "x"), 1);
}

#[test]
fn a_costly_match_in_a_publish_stalls_nobody() {
    let server = Server::start(&ONE_WORKER);
    let ((pattern, channel), mut listener) = (costly_pair(), server.client());
    listener.call_args(["PSUBSCRIBE", &pattern]);
    let _busy = start_work(&server, &encode(["PUBLISH", &channel, "x"]));
    assert_others_are_served(&server);
}

#[test]
fn a_costly_match_in_a_listing_stalls_nobody() {
    let server = Server::start(&ONE_WORKER);
    let (pattern, channel) = costly_pair();
    let _listener = subscriber(&server, &channel);
    let _busy = start_work(&server, &encode(["PUBSUB", "CHANNELS", &pattern]));
    assert_others_are_served(&server);
}

#[test]
fn listings_of_many_channels_stall_nobody() {
    const CHANNELS: usize = 50_000;
    let server = Server::start(&ONE_WORKER);
    let mut holder = server.client();
    holder.send_args(
        std::iter::once("SUBSCRIBE".to_owned()).chain((0..CHANNELS).map(|index| format!("n{index}"))),
    );
    (0..CHANNELS).for_each(|_| assert!(holder.read_raw().starts_with(b"*3")));
    assert_eq!(server.client().call("PUBSUB CHANNELS").items().len(), CHANNELS);

    let mut busy = server.client();
    let listings = "PUBSUB CHANNELS *x*\r\n".repeat(3000);
    busy.send_raw(format!("{listings}PUBLISH n0 done\r\n").as_bytes());
    busy.expect("");
    assert_others_are_served(&server);
    holder.expect_quiet();
}

#[test]
fn churn_starves_no_publisher() {
    let server = Server::start(&["--workers", "8"]);
    let (mut listener, mut publisher) = (subscriber(&server, "c"), server.client());
    let churns: Vec<_> = (0..8).map(|index| churn(&server, &format!("other{index}"), "other*")).collect();
    assert_eq!(publish_numbered(&mut publisher, "c", 0..10_000, 10), [1; 10_000]);
    let batch = (10_000..30_000).map(|number| number.to_string());
    assert_eq!(
        publisher.call_args(["MPUBLISH", "c"].map(String::from).into_iter().chain(batch)).integer(),
        20_000
    );
    expect_numbers(&mut listener, 0..30_000);
    churns.into_iter().for_each(|churn| drop(churn.finish()));
}

#[test]
fn publishers_are_paused_while_delivery_is_behind() {
    const MESSAGES: u64 = 2000;
    let _permit = crowd_permit();
    let server = Server::with(&["--client-output-buffer-limit", "pubsub 0 0 0"]).metrics().start();
    // Writing to these takes far longer than reading the publishes does.
    let mut audience: Vec<_> = (0..1000).map(|_| narrow_subscriber(&server, "c")).collect();
    let mut publisher = server.client();
    let counts = publish_numbered(&mut publisher, "c", 0..MESSAGES, 4000);
    assert_eq!(counts, [1000; MESSAGES as usize]);
    assert!(scrape(&server)["publisher_pauses_total"] > 0.0);
    audience.iter_mut().step_by(499).for_each(|client| expect_numbers(client, 0..MESSAGES));
}
