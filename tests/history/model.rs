//! Readers that are cut off at random, among concurrent publishers, against the order that a subscriber saw.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use fastrand::Rng;

use crate::reading::{Entry, Id, entries, position, position_in, xread};
use crate::support::{Client, Server, eventually, seed};

const CHANNELS: [&str; 4] = ["long.1", "long.2", "short.1", "short.2"];
const LONG_COUNT: usize = 60;
const SHORT_COUNT: usize = 15;
const PUBLISHERS: usize = 3;
const READERS: usize = 4;
const READS: usize = 50;

/// One `XREAD`, with the server's position just before and just after it.
struct Observation {
    channels: Vec<&'static str>,
    cursor: Id,
    before: Id,
    reply: Option<Vec<Entry>>,
    after: Id,
}

fn publish(mut client: Client, name: usize, mut random: Rng, is_over: &AtomicBool) {
    let mut payloads = (0..).map(|number| format!("{name}.{number}"));
    while !is_over.load(Relaxed) {
        let mut next = |random: &mut Rng| (random.choice(CHANNELS).unwrap(), payloads.next().unwrap());
        let [(a, x), (b, y)] = [next(&mut random), next(&mut random)];
        let commands = match random.u8(..4) {
            0 => format!("MPUBLISH {a} {x} {y}"),
            1 => format!("MULTI ; PUBLISH {a} {x} ; PUBLISH {b} {y} ; EXEC"),
            2 => format!("MULTI ; PUBLISH {a} {x} ; PING ; PUBLISH {b} {y} ; EXEC"),
            _ => format!("PUBLISH {a} {x} ; PUBLISH unkept - ; PUBLISH {b} {y}"),
        };
        client.send(&commands);
        commands.split(" ; ").for_each(|_| _ = client.read());
    }
}

fn read(server: &Server, mut random: Rng) -> Vec<Observation> {
    let count = random.usize(1..=3);
    let (channels, mut client) = (random.choose_multiple(CHANNELS, count), server.client());
    let mut cursor = position(&mut client, "long.1");
    let mut observations = Vec::new();
    while observations.len() < READS {
        let options = random.choice(["", "BLOCK 0", "COUNT 3", "COUNT 10 BLOCK 0"]).unwrap();
        client.send(&format!(
            "XINFO STREAM long.1 ; {} ; XINFO STREAM long.1",
            xread(options, &channels, cursor)
        ));
        if random.u8(..6) == 0 {
            std::mem::replace(&mut client, server.client()).reset();
            let back_at = position(&mut client, "long.1").plus(random.u64(..=2).pow(3) * 40);
            eventually("more is published", || position(&mut client, "long.1") >= back_at);
            continue;
        }
        let (before, reply, after) =
            (position_in(&client.read()), entries(&client.read()), position_in(&client.read()));
        let next = reply.as_ref().map_or(after, |entries| entries.last().map_or(cursor, |last| last.id));
        observations.push(Observation { channels: channels.clone(), cursor, before, reply, after });
        cursor = next;
    }
    observations
}

/// `all` is every kept message, so the one with the number N is at N - 1.
fn check(observation: &Observation, all: &[Entry]) {
    let Observation { channels, cursor, before, reply, after } = observation;
    let between = |end: Id| &all[cursor.number as usize..end.number as usize];
    let is_gone_at = |moment: Id| {
        channels.iter().any(|channel| {
            let kept = if channel.starts_with("long") { LONG_COUNT } else { SHORT_COUNT };
            between(moment).iter().filter(|entry| entry.channel == *channel).count() > kept
        })
    };
    let Some(reply) = reply else {
        return assert!(
            is_gone_at(*after),
            "LOST at {cursor} for {channels:?}, with nothing gone by {after}"
        );
    };
    assert!(!is_gone_at(*before), "no LOST at {cursor} for {channels:?}, with something gone by {before}");
    let end = reply.last().map_or(*before, |last| last.id);
    let expected: Vec<_> =
        between(end).iter().filter(|entry| channels.contains(&&*entry.channel)).cloned().collect();
    assert_eq!(*reply, expected, "after {cursor}");
}

fn readers_get_what_the_model_says(workers: &str) {
    let mut random = Rng::with_seed(seed(1));
    let rules = format!("long.* {LONG_COUNT} 0 short.* {SHORT_COUNT} 0");
    let server = Server::start(&["--workers", workers, "--history", &rules]);
    let mut witness = server.client();
    let start = position(&mut witness, "long.1");
    witness.check("PSUBSCRIBE *.*", "psubscribe *.* 1");
    let is_over = AtomicBool::new(false);
    let (all, observations) = thread::scope(|scope| {
        let witnessing = scope.spawn(move || {
            let entry = |number| {
                let frame = witness.read();
                let [channel, payload] = [2, 3].map(|at| frame.items()[at].text().to_owned());
                Entry { id: start.plus(number), channel, payload }
            };
            (1..).map(entry).take_while(|entry| entry.channel != "the.end").collect::<Vec<_>>()
        });
        let (server, is_over) = (&server, &is_over);
        let publishers: Vec<_> = (0..PUBLISHERS)
            .map(|name| (name, random.fork()))
            .map(|(name, random)| scope.spawn(move || publish(server.client(), name, random, is_over)))
            .collect();
        let readers: Vec<_> = (0..READERS)
            .map(|_| random.fork())
            .map(|random| scope.spawn(move || read(server, random)))
            .collect();
        let observations: Vec<_> = readers.into_iter().map(|reader| reader.join()).collect();
        is_over.store(true, Relaxed);
        publishers.into_iter().for_each(|publisher| publisher.join().unwrap());
        server.client().publish("the.end", "");
        (witnessing.join().unwrap(), observations.into_iter().flat_map(Result::unwrap).collect::<Vec<_>>())
    });
    observations.iter().for_each(|observation| check(observation, &all));
    let losses = observations.iter().filter(|observation| observation.reply.is_none()).count();
    assert!(losses > 0 && losses < observations.len() * 9 / 10, "{losses} losses");
}

#[test]
fn with_one_worker() {
    readers_get_what_the_model_says("1");
}

#[test]
fn with_two_workers() {
    readers_get_what_the_model_says("2");
}

#[test]
fn with_eight_workers() {
    readers_get_what_the_model_says("8");
}
