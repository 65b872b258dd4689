//! Random sessions go to fanwire and to Redis, and every connection must receive the same bytes.
//!
//! Each round has a seed of its own. `TEST_SEED=7 TEST_ROUNDS=1` replays one round, and a large
//! `TEST_ROUNDS` searches further than the default.

mod lockstep;
mod requests;
mod tokens;

use std::net::SocketAddr;

use crate::support::peers::Peer;
use crate::support::{Server, encode, seed};
use lockstep::{Difference, Lockstep};
use requests::{Dialect, Requests};

const CONNECTIONS: usize = 4;
const STEPS_PER_ROUND: usize = 60;
const DEFAULT_ROUNDS: u64 = 150;

/// What the user `limited` may do when a round starts.
const LIMITED_RULES: &str = "reset on >secret +@all -spublish &news* &a &n?ws";
/// Changes to that user, some of which close its connections.
const RULE_CHANGES: &[&str] =
    &["resetchannels &news*", "resetchannels", "allchannels", "-publish", "-@pubsub", "+@all"];

fn play_round(redis: SocketAddr, fanwire: SocketAddr, dialect: Dialect, seed: u64) -> Result<(), Difference> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut requests = Requests::new(rng.fork(), dialect);
    let mut lockstep = Lockstep::new(redis, fanwire, CONNECTIONS);
    if dialect == Dialect::Users {
        lockstep.administer(&format!("ACL SETUSER limited {LIMITED_RULES}"))?;
    }
    for _ in 0..STEPS_PER_ROUND {
        let connection = rng.usize(..CONNECTIONS);
        match rng.u8(..100) {
            0 => lockstep.hang_up(connection)?,
            1 => lockstep.administer("CLIENT KILL TYPE pubsub")?,
            2..4 if dialect != Dialect::PubSub => {
                lockstep.send(connection, &encode(["DISCARD"]))?;
                lockstep.send(connection, &requests.lone_request())?;
            }
            4..8 if dialect == Dialect::Users => {
                lockstep.administer(&format!("ACL SETUSER limited {}", rng.choice(RULE_CHANGES).unwrap()))?;
            }
            4..12 if dialect == Dialect::Sloppy => {
                lockstep.send_last(connection, &requests.damaged_pipeline(connection))?;
            }
            _ => lockstep.send(connection, &requests.pipeline(connection))?,
        }
    }
    (0..CONNECTIONS).try_for_each(|connection| lockstep.hang_up(connection))?;
    ["PUBSUB CHANNELS", "PUBSUB SHARDCHANNELS", "PUBSUB NUMPAT"]
        .into_iter()
        .try_for_each(|command| lockstep.administer(command))
}

fn compare(dialect: Dialect, workers: &str) {
    let (redis, fanwire) = (Peer::redis(&[]), Server::start(&["--workers", workers]));
    let first = seed(1);
    let rounds = std::env::var("TEST_ROUNDS").map_or(DEFAULT_ROUNDS, |text| text.parse().expect("a number"));
    for seed in first..first + rounds {
        if let Err(difference) = play_round(redis.addr(), fanwire.address(), dialect, seed) {
            panic!("with TEST_SEED={seed}:\n{difference}");
        }
    }
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn pubsub_traffic_on_one_worker() {
    compare(Dialect::PubSub, "1");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn pubsub_traffic_on_four_workers() {
    compare(Dialect::PubSub, "4");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn transactions_and_reply_modes() {
    compare(Dialect::Stateful, "2");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn users_and_revocations() {
    compare(Dialect::Users, "2");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn odd_arguments_and_broken_frames() {
    compare(Dialect::Sloppy, "2");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_server_that_answers_differently_is_caught() {
    let (redis, odd_one) = (Peer::redis(&[]), Peer::redis(&["--rename-command", "SPUBLISH", ""]));
    let difference = (1..DEFAULT_ROUNDS)
        .find_map(|seed| {
            let mut requests = Requests::new(fastrand::Rng::with_seed(seed), Dialect::PubSub);
            Lockstep::new(redis.addr(), odd_one.addr(), 1).send(0, &requests.pipeline(0)).err()
        })
        .expect("a difference");
    assert!(difference.to_string().contains("-ERR unknown command"), "{difference}");
}
