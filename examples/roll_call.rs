//! A coordinator asks every node for its load, and gathers the answers until a deadline. One node
//! is dead, and delays nothing past it.
//!
//! `cargo run --example roll_call [UPSTREAM_URL]`

mod cluster;

use std::collections::BTreeMap;
use std::time::Duration;

use fanwire::{Broker, Error, Subscription};
use tokio::time::{Instant, timeout_at};

const NODES: [(&str, u32); 4] = [("alpha", 12), ("beta", 71), ("gamma", 40), ("delta", 5)];
const DEAD_NODE: &str = "gamma";
const PATIENCE: Duration = Duration::from_secs(2);

/// A question's payload is the channel for its answers, so a late answer cannot join a later call.
const QUESTIONS: &str = "roll-call";

async fn answer_questions(node: Broker, mut questions: Subscription, name: &str, load: u32) {
    while let Some(question) = questions.recv().await {
        // A question that was lost, or an answer that is refused, shows as no answer.
        if let Ok(question) = question {
            let _ = node.publish(question.payload(), format!("{name} {load}")).await;
        }
    }
}

async fn call_roll(coordinator: &Broker) -> Result<BTreeMap<String, String>, Error> {
    let reply_channel = format!("{QUESTIONS}.answers.{}", std::process::id());
    let mut answers = coordinator.subscribe(&reply_channel).await?;
    let deadline = Instant::now() + PATIENCE;
    coordinator.publish(QUESTIONS, &reply_channel).await?;

    let mut loads = BTreeMap::new();
    while loads.len() < NODES.len()
        && let Ok(Some(answer)) = timeout_at(deadline, answers.recv()).await
    {
        if let Some((name, load)) = String::from_utf8_lossy(answer?.payload()).split_once(' ') {
            loads.insert(name.to_owned(), load.to_owned());
        }
    }
    Ok(loads)
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let backbone = cluster::Backbone::from_command_line()?;
    for (name, load) in NODES {
        let node = backbone.join().await?;
        let questions = node.subscribe(QUESTIONS).await?;
        tokio::spawn(answer_questions(node.clone(), questions, name, load));
        if name == DEAD_NODE {
            node.shutdown().await?;
        }
    }

    let loads = call_roll(&backbone.join().await?).await?;
    for (name, _) in NODES {
        match loads.get(name) {
            Some(load) => println!("{name}: load {load}"),
            None => println!("{name}: no answer"),
        }
    }
    Ok(())
}
