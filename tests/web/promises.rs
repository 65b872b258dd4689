//! The promises of a server, with RESP, WebSocket and event-stream subscribers mixed.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use serde_json::json;

use crate::clients::{Http, Subscriber, Transport};
use crate::node::{Node, publisher};
use crate::support::{Client, eventually};

const POLICIES: [&str; 2] = ["disconnect", "drop-oldest"];

enum Any {
    Resp(Client),
    Web(Subscriber),
}

#[derive(Debug, PartialEq)]
enum Received {
    Data(String),
    Lost(u64),
    End,
}

impl Any {
    /// One of each kind, subscribed to `open.*`.
    fn of_each_kind(node: &Node, connect: fn(std::net::SocketAddr) -> Client) -> Vec<Self> {
        let resp = [connect(node.address()), connect(node.address()).resp3()].map(|mut client| {
            client.subscribe("__fanwire__:lost");
            client.call("PSUBSCRIBE open.*");
            Self::Resp(client)
        });
        let web = Transport::BOTH.map(|transport| {
            let mut subscriber = Http::over(&connect(node.http)).subscribe(transport, "pattern=open.*", &[]);
            assert_eq!(subscriber.next()["type"], "ready");
            Self::Web(subscriber)
        });
        resp.into_iter().chain(web).collect()
    }

    fn receive(&mut self) -> Received {
        match self {
            Self::Resp(client) => client.try_read().map_or(Received::End, |frame| match frame.items() {
                [_, _, count] => Received::Lost(count.text().parse().unwrap()),
                items => Received::Data(items[3].text().to_owned()),
            }),
            Self::Web(subscriber) => {
                subscriber.try_next().map_or(Received::End, |event| match event["type"].as_str() {
                    Some("lost") => Received::Lost(event["count"].as_u64().unwrap()),
                    _ => Received::Data(event["data"].as_str().unwrap().to_owned()),
                })
            }
        }
    }
}

#[test]
fn all_kinds_of_subscriber_see_one_order_from_all_kinds_of_publisher() {
    const EACH: usize = 300;
    for (policy, workers) in POLICIES.into_iter().zip(["1", "4"]) {
        let node = Node::start(&[
            "--slow-subscriber-policy",
            policy,
            "--workers",
            workers,
            "--history",
            "open.1",
            "9",
            "0",
        ]);
        let mut subscribers: Vec<_> = (0..3).flat_map(|_| Any::of_each_kind(&node, Client::tcp)).collect();
        let (mut redis, mut http) = (node.client(), Http::connect(node.http));
        let mut socket = Http::connect(node.http).subscribe(Transport::WebSocket, "", &[&publisher()]);
        socket.next();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..EACH)
                    .for_each(|n| assert_eq!(redis.publish(&format!("open.{}", n % 3), format!("r{n}")), 12))
            });
            scope.spawn(|| {
                for n in 0..EACH {
                    let response =
                        http.call("POST /publish?channel=open.1", &[&publisher()], &format!("h{n}"));
                    assert_eq!(response.body, r#"{"deliveries":12}"#);
                }
            });
            for n in 0..EACH {
                socket.ok(json!({"type": "publish", "channel": "open.2", "data": format!("w{n}")}));
            }
        });
        let mut orders =
            subscribers.iter_mut().map(|subscriber| (0..3 * EACH).map(|_| subscriber.receive()).collect());
        let first: Vec<_> = orders.next().unwrap();
        assert!(orders.all(|order: Vec<_>| order == first), "the orders differ");
        for source in ['r', 'h', 'w'] {
            let own = first
                .iter()
                .filter(|received| matches!(received, Received::Data(data) if data.starts_with(source)));
            assert!(own.eq(&(0..EACH).map(|n| Received::Data(format!("{source}{n}"))).collect::<Vec<_>>()));
        }
    }
}

#[test]
fn edges_and_counts_are_exact_while_a_publisher_runs() {
    let node = Node::start(&[]);
    let (mut socket, mut redis) = (node.subscribe(Transport::WebSocket, ""), node.client());
    let (is_done, answered) = (AtomicBool::new(false), AtomicU64::new(0));
    let mut received = Vec::new();
    let counted: Vec<u64> = std::thread::scope(|scope| {
        let publishing = scope.spawn(|| {
            let numbers = (1..).take_while(|_| !is_done.load(SeqCst)).take(1_000_000);
            numbers
                .filter(|&n| (redis.publish("open.a", n.to_string()), answered.store(n, SeqCst)).0 == 1)
                .collect()
        });
        for _ in 0..100 {
            let before = answered.load(SeqCst);
            socket.ok(json!({"type": "subscribe", "channels": ["open.a"]}));
            let mut numbers: Vec<u64> = vec![socket.data().parse().unwrap()];
            let published_before_the_command = answered.load(SeqCst);
            socket.send(&json!({"type": "unsubscribe", "channels": ["open.a"]}));
            while let Some(data) = socket.next()["data"].as_str() {
                numbers.push(data.parse().unwrap());
            }
            assert!(
                numbers[0] > before && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1),
                "{numbers:?}"
            );
            assert!(numbers[numbers.len() - 1] >= published_before_the_command);
            received.extend(numbers);
        }
        is_done.store(true, SeqCst);
        publishing.join().unwrap()
    });
    assert_eq!(received, counted);
}

#[test]
fn slow_subscribers_of_every_kind_hold_up_nobody_and_lose_nothing_in_silence() {
    const MESSAGES: u64 = 400;
    let payload = |n: u64| format!("{n} {}", "\"".repeat([10, 700, 12_000][n as usize % 3]));
    for policy in POLICIES {
        let node = Node::start(&[
            "--slow-subscriber-policy",
            policy,
            "--client-output-buffer-limit",
            "pubsub 256kb 0 0",
        ]);
        let (mut quick, slow) =
            (Any::of_each_kind(&node, Client::tcp), Any::of_each_kind(&node, Client::narrow));
        let mut redis = node.client();
        for n in 0..MESSAGES {
            redis.publish(&format!("open.{}", n % 2), payload(n));
            quick
                .iter_mut()
                .for_each(|subscriber| assert!(subscriber.receive() == Received::Data(payload(n))));
        }
        if policy == "disconnect" {
            eventually("the slow ones are closed", || redis.info("pubsub_clients") == 4);
        }
        for mut subscriber in slow {
            let (mut next, mut lost) = (0, 0);
            while next < MESSAGES {
                match subscriber.receive() {
                    Received::Data(data) => assert!(data == payload(next), "expected {next}, got {data:.20}"),
                    Received::Lost(count) => {
                        lost += count;
                        next += count - 1;
                    }
                    Received::End => break,
                }
                next += 1;
            }
            assert_eq!((lost > 0, next == MESSAGES), (policy == "drop-oldest", policy == "drop-oldest"));
        }
    }
}
