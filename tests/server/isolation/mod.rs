//! Whatever one client sends, the others are served and memory stays near its cap.

mod back_pressure;
mod control_plane;
mod memory;
mod work;

use crate::support::{Client, Server, encode, eventually};
use crate::traffic::expect_numbers;

const TOO_COSTLY: &str = "needs more work than the server does in one step";

fn assert_others_are_served(server: &Server) {
    let (mut listener, mut publisher) = (server.client(), server.client());
    for turn in 0..20 {
        listener.subscribe("c");
        assert_eq!(publisher.publish("c", turn.to_string()), 1);
        expect_numbers(&mut listener, turn..turn + 1);
        listener.check("UNSUBSCRIBE", "unsubscribe c 0");
    }
}

/// Returns once `request` runs on a spare thread.
fn start_costly(server: &Server, request: &[u8]) -> Client {
    let (mut client, mut admin) = (server.client(), server.client());
    let before = admin.info("total_costly_turns");
    client.send_raw(request);
    eventually("the request is running", || admin.info("total_costly_turns") > before);
    client
}

/// How often a command has run to its end.
fn calls(server: &Server, command: &str) -> u64 {
    let info = server.client().call("INFO commandstats");
    let line = info.text().lines().find_map(|line| line.strip_prefix(&format!("cmdstat_{command}:calls=")));
    line.map_or(0, |line| line.split(',').next().unwrap().parse().unwrap())
}

fn threads(server: &Server) -> usize {
    std::fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().count()
}

/// Matching it against a name of nothing but `a` takes about six steps for each token and each byte.
fn costly_pattern(tokens: usize) -> String {
    format!("*{}b*", "[a]?".repeat(tokens))
}

fn transaction(commands: &[u8]) -> Vec<u8> {
    [&encode(["MULTI"]), commands, &encode(["EXEC"])].concat()
}

/// Subscribes to all of `names` with one command, and reads the confirmations.
fn subscribe_all(client: &mut Client, command: &str, names: impl ExactSizeIterator<Item = String>) {
    let count = names.len();
    client.send_args(std::iter::once(command.to_owned()).chain(names));
    (0..count).for_each(|_| assert!(client.read_raw().starts_with(b"*3")));
}
