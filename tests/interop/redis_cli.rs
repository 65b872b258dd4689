//! redis-cli, as a person or a shell script would use it.

use std::io::{Seek, Write};
use std::process::Command;

use crate::secured::{PASSWORD, Secured};
use crate::support::{Process, Server, encode, eventually, peers};

struct Cli {
    options: Vec<String>,
}

impl Cli {
    fn new(port: u16, options: &[&str]) -> Self {
        let address = ["-h", "127.0.0.1", "-p", &port.to_string()];
        Self { options: address.iter().chain(options).map(|&option| option.to_owned()).collect() }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(peers::redis_cli());
        command.args(&self.options).args(words.split_whitespace()).env_remove("REDISCLI_AUTH");
        command
    }

    /// Runs to the end, and returns all that it printed.
    fn run(&self, words: &str) -> String {
        let mut process = Process::spawn(self.command(words));
        assert!(process.wait_for_exit().success());
        process.log()
    }

    fn run_with_input(&self, words: &str, input: &[u8]) -> String {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input).unwrap();
        file.rewind().unwrap();
        let output = self.command(words).stdin(file).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Starts a subscriber that prints one line for each frame.
    fn listen(&self, words: &str) -> Process {
        Process::spawn(self.command(&format!("--csv {words}")))
    }
}

/// Waits for the last of `lines`, and asserts that they are all the frames that were printed.
#[track_caller]
fn expect_frames(listener: &Process, lines: &[&str]) {
    listener.wait_for_log(lines.last().unwrap());
    let log = listener.log();
    assert_eq!(log.lines().filter(|line| line.starts_with('"')).collect::<Vec<_>>(), lines);
}

fn readme_example(cli: &Cli) {
    let by_name = cli.listen("subscribe c1 c2 c3");
    let by_pattern = cli.listen("psubscribe c*");
    by_name.wait_for_log(r#""subscribe","c3",3"#);
    by_pattern.wait_for_log(r#""psubscribe","c*",1"#);

    assert_eq!(cli.run("--no-raw publish c1 helloc1"), "(integer) 2\n");

    let confirmations = [r#""subscribe","c1",1"#, r#""subscribe","c2",2"#, r#""subscribe","c3",3"#];
    expect_frames(&by_name, &[&confirmations[..], &[r#""message","c1","helloc1""#]].concat());
    expect_frames(&by_pattern, &[r#""psubscribe","c*",1"#, r#""pmessage","c*","c1","helloc1""#]);

    drop((by_name, by_pattern));
    eventually("nobody listens", || cli.run("publish c1 again") == "0\n");
}

#[test]
#[ignore = "needs redis-cli: run scripts/test"]
fn the_readme_example_works_in_both_protocols() {
    let server = Server::start(&[]);
    readme_example(&Cli::new(server.port(), &[]));
    readme_example(&Cli::new(server.port(), &["-3"]));
}

#[test]
#[ignore = "needs redis-cli: run scripts/test"]
fn the_readme_example_works_with_a_password_over_tls() {
    let secured = Secured::start();
    let (port, files) = (secured.server.tls_address().port(), &secured.client);
    let tls =
        ["--tls", "--cacert", &files.ca_cert_file, "--cert", &files.cert_file, "--key", &files.key_file];
    assert_eq!(Cli::new(port, &tls).run("--no-raw ping"), "(error) NOAUTH Authentication required.\n");
    readme_example(&Cli::new(port, &[&tls[..], &["--no-auth-warning", "-a", PASSWORD]].concat()));
}

#[test]
#[ignore = "needs redis-cli: run scripts/test"]
fn pipe_mode_publishes_arrays_and_inline_commands() {
    const MESSAGES: usize = 5000;
    let server = Server::start(&[]);
    let mut subscriber = server.client();
    subscriber.subscribe("bulk");
    let input = (0..MESSAGES).flat_map(|number| match number % 2 {
        0 => encode(["PUBLISH", "bulk", &number.to_string()]),
        _ => format!("PUBLISH bulk {number}\n").into_bytes(),
    });

    let report = Cli::new(server.port(), &[]).run_with_input("--pipe", &input.collect::<Vec<_>>());

    assert!(report.ends_with(&format!("errors: 0, replies: {MESSAGES}\n")), "{report}");
    (0..MESSAGES).for_each(|number| subscriber.expect(&format!("message bulk {number}")));
    subscriber.expect_quiet();
}

#[test]
#[ignore = "needs redis-cli: run scripts/test"]
fn a_script_on_standard_input_runs_a_transaction() {
    let server = Server::start(&[]);
    let mut subscriber = server.client();
    subscriber.subscribe("news");
    let script = b"multi\npublish news \"two words\"\npubsub numsub news\nexec\n";

    let output = Cli::new(server.port(), &["-n", "3"]).run_with_input("", script);

    assert_eq!(output, "OK\nQUEUED\nQUEUED\n1\nnews\n1\n");
    subscriber.expect("message news two words");
}

#[test]
#[ignore = "needs redis-cli: run scripts/test"]
fn help_comes_from_the_servers_command_table() {
    let server = Server::start(&[]);
    // redis-cli has built-in help for Redis's commands, so only MPUBLISH proves that it asked.
    let help = Cli::new(server.port(), &[]).run_with_input("", b"help mpublish\n");
    assert!(help.contains("MPUBLISH") && help.contains("channel message [message ...]"), "{help}");
}
