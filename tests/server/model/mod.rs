//! Random concurrent clients, whose every frame must be one that a one-thread broker could have sent.

mod broker;
mod history;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, Mutex};

use fastrand::Rng;

use self::broker::Broker;
use self::history::{Call, History, explain};
use crate::support::{Client, Server, seed};
use crate::traffic::{in_parallel, payload, with_each_worker_count};

const ROUNDS: usize = 60;
const WRITES_PER_ROUND: usize = 6;
const CHANNELS: [&str; 3] = ["a1", "a2", "b1"];
/// One for each client, because the order in which a client's several patterns match is unspecified.
const PATTERNS: [&str; 5] = ["a*", "*1", "*", "a*", "b*"];

with_each_worker_count!(concurrent_histories_match_the_model);

struct Actor {
    index: usize,
    client: Client,
    random: Rng,
    payloads: u64,
    history: History,
}

impl Actor {
    fn fresh_payload(&mut self) -> String {
        self.payloads += 1;
        format!("{}/{}", self.index, self.payloads)
    }

    fn random_command(&mut self) -> String {
        let (channel, pattern) = (self.random.choice(CHANNELS).unwrap(), PATTERNS[self.index]);
        // The last client never subscribes: the server answers such a client by another path.
        let first_choice = if self.index == PATTERNS.len() - 1 { 8 } else { 0 };
        match self.random.u8(first_choice..18) {
            0 | 1 => format!("subscribe {channel}"),
            2 | 3 => format!("unsubscribe {channel}"),
            4 => format!("psubscribe {pattern}"),
            5 => format!("punsubscribe {pattern}"),
            6 => "ssubscribe a1".to_owned(),
            7 => "sunsubscribe a1".to_owned(),
            8 => "ping".to_owned(),
            9 => format!("pubsub numsub {channel}"),
            10 => "pubsub numpat".to_owned(),
            11 => format!("spublish a1 {}", self.fresh_payload()),
            12 => format!("mpublish {channel} {} {}", self.fresh_payload(), self.fresh_payload()),
            _ => format!("publish {channel} {}", self.fresh_payload()),
        }
    }

    fn random_pipeline(&mut self) -> Vec<String> {
        let mut commands: Vec<_> = (0..self.random.usize(1..=4)).map(|_| self.random_command()).collect();
        if self.random.u8(..4) == 0 {
            commands.insert(0, "multi".to_owned());
            commands.push("exec".to_owned());
        }
        commands
    }

    fn perform(&mut self, commands: Vec<String>, clock: &AtomicU64) {
        let sent = clock.fetch_add(1, SeqCst);
        self.client.send(&commands.join(" ; "));
        for command in commands {
            loop {
                let frame = self.client.read();
                self.history.frames.push(frame.to_string());
                if payload(&frame).is_none() {
                    break;
                }
            }
            self.history.calls.push(Call { command, sent, answered: clock.fetch_add(1, SeqCst) });
        }
    }
}

fn concurrent_histories_match_the_model(server: &Server) {
    let mut random = Rng::with_seed(seed(0x5eed));
    let actor = |index| {
        let client = server.client().resp3();
        Mutex::new(Actor { index, client, random: random.fork(), payloads: 0, history: History::default() })
    };
    let mut actors: Vec<_> = (0..PATTERNS.len()).map(actor).collect();
    let (clock, start) = (AtomicU64::new(0), Barrier::new(actors.len()));
    let mut broker = Broker::new(actors.len());

    for round in 0..ROUNDS {
        in_parallel(actors.len(), |index| {
            let mut actor = actors[index].lock().unwrap();
            start.wait();
            for _ in 0..WRITES_PER_ROUND {
                let commands = actor.random_pipeline();
                actor.perform(commands, &clock);
            }
        });
        let collect = |actor: &mut Mutex<Actor>| {
            let actor = actor.get_mut().unwrap();
            actor.perform(vec!["ping".to_owned()], &clock);
            std::mem::take(&mut actor.history)
        };
        let histories: Vec<_> = actors.iter_mut().map(collect).collect();
        broker = explain(&broker, &histories).unwrap_or_else(|| {
            histories.iter().for_each(|history| println!("{history:?}"));
            panic!("no order of the commands above explains round {round}")
        });
    }
}
