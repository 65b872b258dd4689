//! Faults that users have reported in other brokers. Each test names the report it comes from.

use std::time::{Duration, Instant};

use crate::support::{Authority, Client, Server, Signal, encode, eventually};
use crate::traffic::{
    Flood, crowd_permit, expect_numbers, in_parallel, narrow_subscriber, number, publish_numbered,
    read_to_reply, subscriber,
};

const MB: u64 = 1024 * 1024;

/// dragonfly#5139
#[test]
fn no_message_follows_the_unsubscribe_reply() {
    let server = Server::start(&[]);
    let flood = Flood::start(&server, "c");
    in_parallel(2, |held| {
        let mut client = if held == 1 { subscriber(&server, "held") } else { server.client() };
        for _ in 0..200 {
            client.check("SUBSCRIBE c", &format!("subscribe c {}", held + 1));
            assert!(number(&client.read()).is_some());
            client.send("UNSUBSCRIBE c ; PING");
            assert_eq!(read_to_reply(&mut client).1.to_string(), format!("unsubscribe c {held}"));
            client.expect(["PONG", "pong "][held]);
        }
    });
    flood.finish();
}

/// dragonfly#7909
#[test]
fn a_backlog_arrives_whole_before_the_unsubscribe_reply() {
    let server = Server::start(&[]);
    let (mut paused, mut publisher) = (narrow_subscriber(&server, "c"), server.client());
    assert_eq!(publish_numbered(&mut publisher, "c", 0..60, 100_000), [1; 60]);
    paused.send("UNSUBSCRIBE c");
    eventually("the server has run UNSUBSCRIBE", || publisher.numsub("c") == 0);
    expect_numbers(&mut paused, 0..60);
    paused.expect("unsubscribe c 0");
    paused.expect_quiet();
}

/// dragonfly#7056
#[test]
fn a_confirmed_change_is_in_force_for_other_connections() {
    let server = Server::start(&["--workers", "8"]);
    in_parallel(16, |index| {
        let (mut client, mut publisher) = (server.client(), server.client());
        for round in 0..50 {
            let channel = format!("c.{index}.{round}");
            client.subscribe(&channel);
            assert_eq!(publisher.publish(&channel, "first"), 1);
            client.expect(&format!("message {channel} first"));
            client.check("UNSUBSCRIBE", &format!("unsubscribe {channel} 0"));
            assert_eq!(publisher.publish(&channel, "second"), 0);
        }
        client.expect_quiet();
    });
}

/// dragonfly#7174
#[test]
fn swapping_a_channel_for_a_pattern_leaves_no_gap() {
    let server = Server::start(&[]);
    let mut client = subscriber(&server, "n.x");
    let flood = Flood::start(&server, "n.x");
    let mut seen = Vec::new();
    for swap in ["PSUBSCRIBE n.* ; UNSUBSCRIBE n.x", "SUBSCRIBE n.x ; PUNSUBSCRIBE n.*"].repeat(150) {
        client.send(swap);
        (0..2).for_each(|_| seen.extend(read_to_reply(&mut client).0));
        seen.extend(number(&client.read()));
    }
    let published = flood.finish().len() as u64;
    client.send("PING");
    seen.extend(read_to_reply(&mut client).0);
    seen.dedup();
    assert!(seen.into_iter().eq(0..published));
}

/// dragonfly#3035
#[test]
fn a_client_can_pipeline_publishes_to_itself() {
    const MESSAGES: u64 = 100_000;
    let server = Server::start(&[]);
    let mut client = server.client().resp3();
    client.subscribe("c");
    let mut writer = client.writer();
    let writing = std::thread::spawn(move || {
        let requests: Vec<_> =
            (0..MESSAGES).map(|number| encode(["PUBLISH", "c", &number.to_string()])).collect();
        writer.send_raw(&requests.concat());
    });
    for number in 0..MESSAGES {
        assert_eq!(client.read_raw(), b":1\r\n");
        expect_numbers(&mut client, number..number + 1);
    }
    writing.join().unwrap();
    client.expect_quiet();
}

/// dragonfly#7888, nats-server#5394
#[test]
fn slow_subscribers_hold_nobody_up() {
    let server = Server::start(&["--client-output-buffer-limit", "pubsub 3mb 0 0"]);
    let (_stuck, mut slow) = (narrow_subscriber(&server, "c"), narrow_subscriber(&server, "c"));
    let mut healthy: Vec<_> = (0..10).map(|_| subscriber(&server, "c")).collect();
    let mut publisher = server.client();
    // In lockstep, so any wait for the slow two would never end. They pass their limit after round 30.
    for round in 0..45 {
        let numbers = round * 100..(round + 1) * 100;
        let counts = publish_numbered(&mut publisher, "c", numbers.clone(), 1000);
        healthy.iter_mut().for_each(|client| expect_numbers(client, numbers.clone()));
        if round < 25 {
            assert_eq!(counts, [12; 100]);
            expect_numbers(&mut slow, round..round + 1);
        }
    }
    eventually("only the healthy ones remain", || publisher.numsub("c") == 10);
    healthy.iter_mut().for_each(Client::expect_quiet);
}

/// redis#3893
#[test]
fn the_soft_limit_restarts_its_clock_and_needs_no_traffic() {
    // The first burst may take any time to read.
    let server = Server::start(&["--client-output-buffer-limit", "pubsub 32mb 1mb 600"]);
    let (mut client, mut publisher) = (narrow_subscriber(&server, "c"), server.client());
    assert_eq!(publish_numbered(&mut publisher, "c", 0..8, MB as usize), [1; 8]);
    expect_numbers(&mut client, 0..8);
    let reply = publisher.call_args(["CONFIG", "SET", "client-output-buffer-limit", "pubsub 32mb 1mb 2"]);
    assert_eq!(reply.text(), "OK");
    // The passing of time is the subject here: a clock left running would now be past the limit.
    std::thread::sleep(Duration::from_secs(3));

    let second_burst = Instant::now();
    publish_numbered(&mut publisher, "c", 0..8, MB as usize);
    eventually("the subscriber is closed", || publisher.numsub("c") == 0);
    assert!(second_burst.elapsed() >= Duration::from_secs(2), "closed after {:?}", second_burst.elapsed());
}

/// redis#1880
#[test]
fn paused_subscribers_share_one_backlog() {
    const SUBSCRIBERS: usize = 2000;
    let _permit = crowd_permit();
    let server = Server::start(&[]);
    let mut publisher = server.client();
    let paused: Vec<_> = (0..SUBSCRIBERS).map(|_| narrow_subscriber(&server, "c")).collect();
    let before = publisher.info("mem_clients_normal");

    assert_eq!(publish_numbered(&mut publisher, "c", 0..100, 50_000), [SUBSCRIBERS as i64; 100]);
    eventually("every subscriber holds a backlog", || {
        let list = publisher.call("CLIENT LIST TYPE pubsub");
        let backlogs =
            list.text().split(' ').filter_map(|field| field.strip_prefix("omem=")?.parse::<u64>().ok());
        backlogs.filter(|&bytes| bytes > 4 * MB).count() == SUBSCRIBERS
    });
    let growth = publisher.info("mem_clients_normal") - before;
    assert!((4 * MB..16 * MB).contains(&growth), "5 MB of messages took {growth} bytes");

    drop(paused);
    eventually("the memory returns", || publisher.info("mem_clients_normal") < before + MB);
}

/// redis#12838. Quadratic work, at this size, would outlast the test's patience many times over.
#[test]
fn a_mass_disconnect_leaves_a_bystander_served() {
    const CLIENTS: i64 = 5000;
    let _permit = crowd_permit();
    let server = Server::start(&[]);
    let channels: Vec<_> = (0..100).map(|index| format!("c{index}")).collect();
    let request = encode(format!("SUBSCRIBE {}", channels.join(" ")).split(' '));
    let join = |_| {
        let mut client = server.client();
        client.send_raw(&request);
        channels.iter().for_each(|_| assert!(client.read_raw().starts_with(b"*3\r\n$9\r\nsubscribe")));
        client
    };
    let crowd: Vec<_> = (0..CLIENTS).map(join).collect();
    let mut bystander = server.client();
    assert_eq!(bystander.numsub("c99"), CLIENTS);

    // Stopped, the server finds all the closes at once, and the bystander's request behind them.
    server.signal(Signal::STOP);
    drop(crowd);
    bystander.send("PING ; PUBSUB NUMSUB c99");
    server.signal(Signal::CONT);
    bystander.expect("PONG");
    let remaining = bystander.read().items()[1].integer();
    assert!(remaining > CLIENTS / 2, "the bystander waited until only {remaining} were left");
    eventually("every channel is gone", || bystander.call("PUBSUB CHANNELS").items().is_empty());
    eventually("every client is gone", || bystander.info("connected_clients") == 1);
}

/// garnet#790
#[test]
fn payloads_around_every_buffer_size_arrive_whole() {
    /// More than the framing of any request or message here, so that frames straddle the sizes too.
    const FRAMING: usize = 48;
    let server = Server::start(&["--client-output-buffer-limit", "pubsub 0 0 0"]);
    let (mut resp2, mut resp3, mut publisher) =
        (subscriber(&server, "c"), server.client().resp3(), server.client());
    resp3.subscribe("c");
    // A prime period, so that no misplaced block of a power-of-two size looks right.
    let source = (0..251).collect::<Vec<u8>>().repeat(17 * MB as usize / 251);

    for power in 0..=24 {
        let below = if power <= 17 { FRAMING } else { 1 };
        let sizes = (1_usize << power).saturating_sub(below)..=(1 << power) + 1;
        let payloads = sizes.map(|size| &source[size % 251..][..size]);
        payloads.clone().for_each(|payload| publisher.send_args([b"PUBLISH", &b"c"[..], payload]));
        for payload in payloads {
            publisher.expect("2");
            let expected = encode([b"message", &b"c"[..], payload]);
            assert!(resp2.read_raw() == expected, "{} bytes in RESP2", payload.len());
            assert!(
                resp3.read_raw().split_first() == Some((&b'>', &expected[1..])),
                "{} bytes in RESP3",
                payload.len()
            );
        }
    }
}

/// garnet#804
#[test]
fn resets_during_a_flood_harm_nobody_else() {
    let server = Server::start(&[]);
    let mut steady: Vec<_> = (0..3).map(|_| subscriber(&server, "c")).collect();
    let flood = Flood::start(&server, "c");
    in_parallel(4, |_| {
        for _ in 0..50 {
            let mut client = subscriber(&server, "c");
            client.read();
            client.reset();
        }
    });
    let counts = flood.finish();
    assert!(counts.iter().all(|&count| count >= 3));
    steady.iter_mut().for_each(|client| expect_numbers(client, 0..counts.len() as u64));
    let mut asker = server.client();
    eventually("NUMSUB counts only the living", || asker.numsub("c") == 3);
}

/// KeyDB#845
#[test]
fn tls_subscribers_may_vanish_without_close_notify() {
    let _permit = crowd_permit();
    let authority = Authority::generate();
    let server = Server::with(&["--tls-auth-clients", "no"]).tls(&authority.issue("server")).start();
    let config = authority.client_config(None);
    let mut bystander = server.client();
    bystander.check("PING", "PONG");
    let descriptors = server.open_descriptors();

    let join = |_| {
        let mut client = Client::tls(server.tls_address(), &config);
        client.subscribe("c");
        client
    };
    let crowd = in_parallel(4, |_| (0..250).map(join).collect::<Vec<_>>());
    assert_eq!(bystander.publish("c", "unread"), 1000);
    assert!(server.open_descriptors() >= descriptors + 1000);

    drop(crowd);
    bystander.check("PING", "PONG");
    eventually("the subscriptions are gone", || bystander.numsub("c") == 0);
    eventually("the descriptors are closed", || server.open_descriptors() <= descriptors);
}
