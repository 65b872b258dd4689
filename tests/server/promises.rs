//! The guarantees of order and exactness that a one-thread server has for free, on any number of workers.

use std::collections::HashMap;
use std::sync::Barrier;

use crate::support::{Client, Server};
use crate::traffic::{
    Background, Flood, churn, expect_numbers, in_parallel, number, payload, read_to_reply, subscriber,
    with_each_worker_count,
};

with_each_worker_count!(
    subscribers_agree_on_one_order,
    a_message_follows_one_that_was_received_before_it,
    a_message_follows_one_that_was_answered_before_it,
    a_subscription_has_exact_edges,
    a_reply_follows_the_messages_published_before_its_command,
    publish_counts_exactly_the_deliveries,
    pubsub_counts_are_exact,
    a_publish_sees_channels_and_patterns_at_one_instant,
    exec_sees_one_instant,
);

/// The ways to publish several messages. The last three are atomic.
#[derive(Clone, Copy)]
enum Style {
    OneByOne,
    Pipeline,
    Mpublish,
    Exec,
    /// A transaction that is more than publishes, which the server runs differently.
    MixedExec,
}

const STYLES: [Style; 5] = [Style::OneByOne, Style::Pipeline, Style::Mpublish, Style::Exec, Style::MixedExec];
const BATCH: usize = 4;

/// Publishes `payloads` and returns the total number of deliveries.
fn publish(client: &mut Client, style: Style, channel: &str, payloads: &[String]) -> i64 {
    let commands: Vec<_> = payloads.iter().map(|payload| format!("PUBLISH {channel} {payload}")).collect();
    match style {
        Style::OneByOne => commands.iter().map(|command| client.call(command).integer()).sum(),
        Style::Pipeline => {
            client.send(&commands.join(" ; "));
            commands.iter().map(|_| client.read().integer()).sum()
        }
        Style::Mpublish => client.call(&format!("MPUBLISH {channel} {}", payloads.join(" "))).integer(),
        Style::Exec | Style::MixedExec => {
            let separator = if matches!(style, Style::Exec) { " ; " } else { " ; PUBSUB NUMSUB none ; " };
            let body = commands.join(separator);
            client.check(&format!("MULTI ; {body} ; EXEC"), "OK");
            body.split(" ; ").for_each(|_| client.expect("QUEUED"));
            let replies = client.read();
            replies
                .items()
                .iter()
                .filter(|reply| reply.to_string() != "none 0")
                .map(|reply| reply.integer())
                .sum()
        }
    }
}

/// The payloads that `client` has been sent so far.
fn received(client: &mut Client) -> Vec<String> {
    client.send("PING");
    std::iter::from_fn(|| payload(&client.read()).map(str::to_owned)).collect()
}

fn subscribers_agree_on_one_order(server: &Server) {
    const ROUNDS: usize = 60;
    let mut subscribers: Vec<_> = (0..9)
        .map(|index| {
            let mut client = if index % 2 == 0 { server.client() } else { server.client().resp3() };
            let joins = [["PSUBSCRIBE c.[01]", "SUBSCRIBE c.2"], ["SUBSCRIBE c.0", "PSUBSCRIBE *.[12]"]];
            joins[index / 2 % 2].iter().for_each(|join| drop(client.call(join)));
            client
        })
        .collect();
    let mut partial = subscriber(server, "c.1");
    let churn = churn(server, "c.0", "c.*");

    in_parallel(STYLES.len(), |publisher| {
        let mut client = server.client();
        for round in 0..ROUNDS {
            let channel = format!("c.{}", (publisher + round) % 3);
            let payloads: Vec<_> =
                (0..BATCH).map(|i| format!("{publisher}/{}/{channel}", round * BATCH + i)).collect();
            publish(&mut client, STYLES[publisher], &channel, &payloads);
        }
    });
    churn.finish();

    let order = received(&mut subscribers[0]);
    for client in &mut subscribers[1..] {
        assert_eq!(received(client), order);
    }
    assert!(received(&mut partial).iter().eq(order.iter().filter(|payload| payload.ends_with("c.1"))));
    for (publisher, style) in STYLES.iter().enumerate() {
        let places: Vec<_> =
            (0..order.len()).filter(|&at| order[at].starts_with(&format!("{publisher}/"))).collect();
        let numbers = places.iter().map(|&at| order[at].split('/').nth(1).unwrap().parse::<usize>().unwrap());
        assert!(numbers.eq(0..ROUNDS * BATCH), "publisher {publisher} was reordered or lost messages");
        if !matches!(style, Style::OneByOne | Style::Pipeline) {
            let unbroken = places.chunks(BATCH).all(|batch| batch[BATCH - 1] - batch[0] == BATCH - 1);
            assert!(unbroken, "a message came between those of a batch from publisher {publisher}");
        }
    }
}

fn observers(server: &Server, pattern: &str) -> Vec<Client> {
    let observer = |_| {
        let mut client = server.client();
        client.check(&format!("PSUBSCRIBE {pattern}"), &format!("psubscribe {pattern} 1"));
        client
    };
    (0..8).map(observer).collect()
}

fn a_message_follows_one_that_was_received_before_it(server: &Server) {
    const LINKS: usize = 4;
    const MESSAGES: u64 = 200;
    let mut observers = observers(server, "link.*");
    let (noise, churn) = (Flood::start(server, "noise"), churn(server, "link.0", "noi*"));
    let all_subscribed = Barrier::new(LINKS);

    // A ring: each link publishes the next number when it receives one, and never waits for the answer.
    in_parallel(LINKS, |link| {
        let (mut inbox, mut outbox) = (subscriber(server, &format!("link.{link}")), server.client());
        all_subscribed.wait();
        let turns = (link as u64..MESSAGES).step_by(LINKS);
        for turn in turns.clone() {
            if turn > 0 {
                expect_numbers(&mut inbox, turn - 1..turn);
            }
            outbox.send(&format!("PUBLISH link.{} {turn}", (link + 1) % LINKS));
        }
        turns.for_each(|_| assert!(outbox.read().integer() >= 8));
    });
    noise.finish();
    churn.finish();
    observers.iter_mut().for_each(|observer| expect_numbers(observer, 0..MESSAGES));
}

fn a_message_follows_one_that_was_answered_before_it(server: &Server) {
    const MESSAGES: usize = 200;
    let mut observers = observers(server, "c.*");
    let (noise, churn) = (Flood::start(server, "noise"), churn(server, "c.0", "noi*"));
    let mut publishers: Vec<_> = (0..7).map(|_| server.client()).collect();
    for turn in 0..MESSAGES {
        publish(&mut publishers[turn % 7], STYLES[turn % 5], &format!("c.{}", turn % 3), &[turn.to_string()]);
    }
    noise.finish();
    churn.finish();
    observers.iter_mut().for_each(|observer| expect_numbers(observer, 0..MESSAGES as u64));
}

fn a_subscription_has_exact_edges(server: &Server) {
    let flood = Flood::start(server, "c");
    in_parallel(4, |index| {
        let mut client = if index < 2 { server.client() } else { server.client().resp3() };
        let (prefix, name) = [("", "c"), ("p", "c*")][index % 2];
        for _ in 0..40 {
            let answered_before = flood.answered();
            client.check(&format!("{prefix}subscribe {name}"), &format!("{prefix}subscribe {name} 1"));
            let sent_by_reply = flood.sent();
            let first = number(&client.read()).expect("a message");
            assert!(first >= answered_before, "{first} was published before the subscription");
            assert!(first <= sent_by_reply, "{sent_by_reply} was published after the reply, and missed");

            let answered_before = flood.answered();
            client.send(&format!("{prefix}unsubscribe"));
            let (rest, reply) = read_to_reply(&mut client);
            assert_eq!(reply.to_string(), format!("{prefix}unsubscribe {name} 0"));
            let end = first + 1 + rest.len() as u64;
            assert!(rest.iter().copied().eq(first + 1..end), "a gap after {first} in {rest:?}");
            assert!(end >= answered_before, "{end} was published before the unsubscription, and missed");
            client.expect_quiet();
        }
    });
    flood.finish();
}

fn a_reply_follows_the_messages_published_before_its_command(server: &Server) {
    let everyone_subscribed: Vec<_> =
        (0..4).map(|_| std::sync::Mutex::new(subscriber(server, "c"))).collect();
    let flood = Flood::start(server, "c");
    in_parallel(4, |index| {
        let mut client = everyone_subscribed[index].lock().unwrap();
        let mut next = 0;
        for command in ["PING", "SUBSCRIBE c", "UNSUBSCRIBE other", "NO-SUCH-COMMAND"].repeat(25) {
            let answered_before = flood.answered();
            client.send(command);
            for number in read_to_reply(&mut client).0 {
                assert_eq!(number, next);
                next += 1;
            }
            assert!(next >= answered_before, "the reply to {command} overtook message {next}");
        }
    });
    flood.finish();
}

fn publish_counts_exactly_the_deliveries(server: &Server) {
    const ROUNDS: usize = 60;
    let _steady = subscriber(server, "c");
    let visitors: Vec<_> = (0..4)
        .map(|_| {
            let mut client = server.client();
            Background::repeat(move || {
                let mut seen = Vec::new();
                for command in ["SUBSCRIBE c", "PSUBSCRIBE c*", "UNSUBSCRIBE", "RESET"] {
                    client.send(command);
                    seen.extend(read_to_reply(&mut client).0);
                }
                seen
            })
        })
        .collect();

    // Every message of a batch carries the batch's number.
    let counts = in_parallel(STYLES.len(), |publisher| {
        let mut client = server.client();
        let batches = publisher * ROUNDS..(publisher + 1) * ROUNDS;
        let counts = batches
            .map(|batch| publish(&mut client, STYLES[publisher], "c", &vec![batch.to_string(); BATCH]));
        counts.collect::<Vec<_>>()
    });

    let mut deliveries = HashMap::new();
    for batch in visitors.into_iter().flat_map(Background::finish).flatten() {
        *deliveries.entry(batch).or_insert(0) += 1;
    }
    for (count, batch) in counts.concat().into_iter().zip(0..) {
        assert_eq!(count, BATCH as i64 + deliveries.get(&batch).unwrap_or(&0), "batch {batch}");
    }
}

fn pubsub_counts_are_exact(server: &Server) {
    let churn = churn(server, "other", "shared.*");
    let mut holder = server.client();
    holder.call("PSUBSCRIBE shared.*");
    in_parallel(4, |index| {
        let (mut members, mut asker) = ([server.client(), server.client(), server.client()], server.client());
        let channel = format!("c{index}");
        for (join, leave, ask) in
            [("SUBSCRIBE", "UNSUBSCRIBE", "NUMSUB"), ("SSUBSCRIBE", "RESET", "SHARDNUMSUB")].repeat(10)
        {
            for (command, counts) in [(format!("{join} {channel}"), [1, 2, 3]), (leave.to_owned(), [2, 1, 0])]
            {
                for (member, count) in members.iter_mut().zip(counts) {
                    member.call(&command);
                    asker.check(&format!("PUBSUB {ask} {channel}"), &format!("{channel} {count}"));
                }
            }
            asker.check(&format!("PUBSUB CHANNELS {channel}"), "");
            asker.check("PUBSUB NUMPAT", "1");
        }
    });
    churn.finish();
}

/// Runs `body` as a transaction, and returns the numbered messages that arrive up to its reply.
fn transact(client: &mut Client, body: &str) -> Vec<u64> {
    let commands = format!("MULTI ; {body} ; EXEC");
    client.send(&commands);
    commands.split(" ; ").flat_map(|_| read_to_reply(client).0).collect()
}

fn a_publish_sees_channels_and_patterns_at_one_instant(server: &Server) {
    let mut client = server.client().resp3();
    client.subscribe("n.x");
    let flood = Flood::start(server, "n.x");
    let mut seen = Vec::new();
    for _ in 0..100 {
        // Outside a transaction, the first would lose messages and the second would double them.
        seen.extend(transact(&mut client, "UNSUBSCRIBE n.x ; PSUBSCRIBE n.*"));
        seen.extend(number(&client.read()));
        seen.extend(transact(&mut client, "SUBSCRIBE n.x ; PUNSUBSCRIBE n.*"));
    }
    let counts = flood.finish();
    client.send("PING");
    seen.extend(read_to_reply(&mut client).0);
    assert_eq!(counts.iter().position(|&count| count != 1), None);
    assert!(seen.into_iter().eq(0..counts.len() as u64));
}

fn exec_sees_one_instant(server: &Server) {
    let churns = [churn(server, "c", "other*"), churn(server, "c", "other*")];
    let mut client = server.client();
    for _ in 0..200 {
        client.check("MULTI ; PUBSUB NUMSUB c ; PUBLISH c x ; MPUBLISH c y z ; PUBSUB NUMSUB c ; EXEC", "OK");
        (0..4).for_each(|_| client.expect("QUEUED"));
        let replies = client.read();
        let count = replies.items()[1].integer();
        assert_eq!(replies.to_string(), format!("c {count} {count} {} c {count}", 2 * count));
    }
    churns.into_iter().for_each(|churn| drop(churn.finish()));
}

#[test]
fn a_count_in_a_subscribers_stream_agrees_with_the_messages_before_it() {
    let server = Server::start(&["--workers", "8"]);
    let mut asker = server.client().resp3();
    asker.subscribe("news");
    let (mut joiner, mut joined) = (server.client().resp3(), 0);
    let joining = crate::traffic::Background::repeat(move || {
        joined += 1;
        joiner.send(&format!("PSUBSCRIBE p{joined}* ; PUBLISH news {joined}"));
        (0..2).for_each(|_| _ = joiner.read());
    });
    let mut announced = 0;
    for _ in 0..100 {
        // Waiting for a message keeps the questions among the joins, however the threads are scheduled.
        announced = number(&asker.read()).expect("a message").max(announced);
        for _ in 0..20 {
            asker.send("PUBSUB NUMPAT");
            let (numbers, count) = read_to_reply(&mut asker);
            announced = numbers.last().copied().unwrap_or(announced);
            assert!(announced as i64 <= count.integer(), "{announced} were announced, and {count} counted");
        }
    }
    assert!(joining.finish().len() >= 100);
}
