//! A load generator and benchmark suite for fanwire, Redis, Valkey and NATS.

#![deny(unsafe_code)]
#![allow(dead_code, unused_imports)]

mod client;
mod engine;
mod host;
mod run;
mod server;
mod target;
mod units;
mod workload;

use std::process::ExitCode;

use clap::Parser;

/// The version of every JSON document. Fields may be added within a version, but none changes or goes.
const FORMAT_VERSION: u32 = 1;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures and checks a pub/sub server that speaks RESP or NATS.
///
/// Exits with 1 if a check fails, and with 2 if the run could not be made.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(flatten)]
    run: run::RunArgs,
}

/// What a command that ran to its end found.
enum Verdict {
    Passed,
    Failed,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    host::raise_file_limit();
    let verdict = host::stop_children_on_signal().and_then(|()| run::run(&cli.run));
    match verdict {
        Ok(Verdict::Passed) => ExitCode::SUCCESS,
        Ok(Verdict::Failed) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}
