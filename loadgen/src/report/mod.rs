//! Turns results into tables on the terminal and a Markdown report with plots.

pub mod diff;
mod plots;
mod table;
mod tables;
mod targets;

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;

use self::table::{markdown_text, printable};
#[cfg(test)]
pub use self::targets::TARGETS;
use crate::Verdict;
use crate::results::{Group, Results};

#[derive(Args)]
pub struct ReportArgs {
    /// A results.json, beside which the report is written
    results: PathBuf,
}

pub fn report(args: &ReportArgs) -> Result<Verdict> {
    publish(&Results::load(&args.results)?, args.results.parent().unwrap_or(Path::new("")))?;
    Ok(Verdict::Passed)
}

/// Writes the report into `directory`, and prints its main tables.
pub fn publish(results: &Results, directory: &Path) -> Result<()> {
    let write = |name: &str, content: &str| {
        let path = directory.join(name);
        std::fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
    };
    let group = |group| tables::group(results, group);
    let plot = |name, svg: Option<String>| svg.map(|svg| (name, svg));
    let sections = [
        ("Servers", tables::servers(results), None),
        ("Scenarios", group(Group::Scenarios), plot("scenarios.svg", plots::scenarios(results)?)),
        ("Variants", group(Group::Variants), None),
        ("The relay's hop", tables::relay_hop(results), None),
        ("Sweep of the rate", group(Group::Rate), plot("rate.svg", plots::rate(results)?)),
        ("Open loop", tables::open_loop(results), None),
        ("Sweep of the fan-out", group(Group::Fanout), plot("fanout.svg", plots::fan_out(results)?)),
        ("Sweep of the payload", group(Group::Payload), plot("payload.svg", plots::payload(results)?)),
        ("Costs", group(Group::Costs), None),
        ("Targets", targets::table(results), None),
        ("Failures", tables::failures(results), None),
    ];

    let setting = setting(results);
    let mut text = format!("\n{}\n{}\n", printable(&setting), tables::LEGEND);
    let mut markdown = format!("# Benchmark report\n\n{}\n\n{}\n", markdown_text(&setting), tables::LEGEND);
    for (title, table, plot) in sections.into_iter().filter(|(_, table, _)| !table.is_empty()) {
        write!(text, "\n{title}\n{}", table.text())?;
        write!(markdown, "\n## {title}\n\n{}", table.markdown())?;
        if let Some((name, svg)) = plot {
            write(name, &svg)?;
            write!(markdown, "\n![{title}]({name})\n")?;
        }
    }
    let details = tables::details(results);
    if !details.is_empty() {
        write!(markdown, "\n## Details\n\n{}", details.markdown())?;
    }
    write("report.md", &markdown)?;
    Ok(writeln!(std::io::stdout(), "{text}\nThe report is in {}", directory.join("report.md").display())?)
}

/// The machine and the method, in a few sentences.
fn setting(results: &Results) -> String {
    let Results { machine, settings, started, .. } = results;
    let mut text = format!(
        "Run at {started} by fanwire-loadgen {} on {} ({} cores, {}). {} round(s) of {} s, each after {} s of \
         warm-up. The client has {} thread(s), on cores: {}.",
        settings.loadgen_version,
        machine.cpu.as_deref().unwrap_or("an unknown CPU"),
        machine.cores,
        machine.system,
        settings.rounds,
        settings.seconds,
        settings.warmup_seconds,
        settings.client_threads,
        tables::core_list(&settings.client_cores),
    );
    if !results.complete {
        text += " The run was interrupted.";
    }
    if settings.debug_build {
        text += " This was a debug build, whose figures mean nothing.";
    }
    text
}
