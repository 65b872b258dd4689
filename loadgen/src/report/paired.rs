//! Holds fanwire against the baseline binary, round by round, which cancels the machine's drift.

use super::table::Table;
use crate::results::{Metric, Results, Summary};
use crate::units;

/// Smaller differences are not worth a verdict, however steady.
const DIFFERENCE_MIN: f64 = 0.03;
const CHANCE_MAX: f64 = 0.05;

/// The chance that a fair coin wins at least `wins` of `rounds`.
fn chance(wins: usize, rounds: usize) -> f64 {
    // In logarithms, since a power of one half is too small for a float after a thousand rounds.
    let mut log_chance = -(rounds as f64) * 2f64.ln();
    let mut sum = 0.0;
    for losses in 0..=rounds - wins {
        sum += log_chance.exp();
        log_chance += ((rounds - losses) as f64 / (losses + 1) as f64).ln();
    }
    sum
}

/// The cells after the two medians. None if a round failed on one side, so that they do not pair.
fn judge(metric: Metric, new: &Summary, old: &Summary) -> Option<[String; 4]> {
    let rounds = new.rounds.len();
    if rounds == 0 || rounds != old.rounds.len() || old.min <= 0.0 {
        return None;
    }
    let mut ratios = Summary::default();
    new.rounds.iter().zip(&old.rounds).for_each(|(new, old)| ratios.add(new / old));
    let gain = |ratio: f64| if metric.more_is_better() { ratio - 1.0 } else { 1.0 - ratio };
    let wins = ratios.rounds.iter().filter(|&&ratio| gain(ratio) > 0.0).count();
    let losses = ratios.rounds.iter().filter(|&&ratio| gain(ratio) < 0.0).count();
    let verdict = match gain(ratios.median) {
        _ if chance(rounds, rounds) > CHANCE_MAX => "too few rounds",
        gain if gain > DIFFERENCE_MIN && chance(wins, rounds) <= CHANCE_MAX => "better",
        gain if gain < -DIFFERENCE_MIN && chance(losses, rounds) <= CHANCE_MAX => "WORSE",
        _ => "within the noise",
    };
    let range = format!("{} to {}", units::number(ratios.min), units::number(ratios.max));
    Some([units::ratio(ratios.median), range, format!("{wins} of {rounds}"), verdict.to_owned()])
}

pub fn table(results: &Results) -> Table {
    let figures = ["fanwire", "baseline", "median ratio", "range", "rounds won", "verdict"];
    let mut table = Table::new(&["case", "server", "metric"], figures);
    for baseline in results.servers.iter().filter(|server| server.baseline) {
        let Some(server) = results.fanwires().find(|server| server.threads == baseline.threads) else {
            continue;
        };
        for (case, &metric) in
            results.cases.iter().flat_map(|case| case.headline.iter().map(move |metric| (case, metric)))
        {
            let summary = |name: &str| case.servers.get(name)?.metrics.get(&metric);
            let Some((new, old)) = summary(&server.name).zip(summary(&baseline.name)) else { continue };
            let labels = [&case.name, &server.name, metric.label()].map(str::to_owned);
            let medians = [new.median, old.median].map(|median| metric.show(median));
            let judged =
                judge(metric, new, old).unwrap_or_else(|| ["-", "-", "-", "no pairs"].map(str::to_owned));
            table.push(labels.into_iter().chain(medians).chain(judged));
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(metric: Metric, ratios: &[f64]) -> String {
        let (mut new, mut old) = (Summary::default(), Summary::default());
        for (round, ratio) in ratios.iter().enumerate() {
            let drifting = 1.0 + round as f64;
            new.add(drifting * ratio);
            old.add(drifting);
        }
        judge(metric, &new, &old).unwrap()[3].clone()
    }

    #[test]
    fn only_a_steady_difference_gets_a_verdict() {
        let rate = |ratios| verdict(Metric::DeliveriesPerSecond, ratios);
        assert_eq!(rate(&[0.9; 5]), "WORSE");
        assert_eq!(rate(&[0.9; 4]), "too few rounds");
        assert_eq!(rate(&[0.99; 5]), "within the noise");
        assert_eq!(rate(&[0.8, 0.8, 0.8, 0.8, 1.1]), "within the noise");
        assert_eq!(verdict(Metric::P99Us, &[0.9; 5]), "better");
        assert!(chance(12, 15) < CHANCE_MAX && chance(11, 15) > CHANCE_MAX);
    }
}
