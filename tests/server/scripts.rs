//! `EVAL` runs the script with which Laravel broadcasts, and no other.

use crate::support::{Client, Server, Value};
use crate::traffic::{Background, subscriber};

const SCRIPT: &str = "for i = 2, #ARGV do\n  redis.call('publish', ARGV[i], ARGV[1])\nend";

fn eval(client: &mut Client, script: &str, rest: &str) -> Value {
    client.call_args(["EVAL", script].into_iter().chain(rest.split(' ')))
}

#[test]
fn the_script_publishes_to_each_channel_whatever_its_white_space() {
    let server = Server::start(&[]);
    let (mut listener, mut publisher) = (subscriber(&server, "a"), server.client());
    listener.subscribe("b");
    let squeezed = "for i=2,#ARGV do redis.call('publish',ARGV[i],ARGV[1])end";
    let spread =
        "\r\n\tfor i = 2 , # ARGV do\r\n\t\tredis . call ( 'publish' , ARGV [ i ] , ARGV [ 1 ] )\r\nend\r\n";
    for (script, rest) in [(SCRIPT, "0 x b nobody a"), (squeezed, "0 x b a"), (spread, "2 key key x b a")] {
        assert_eq!(eval(&mut publisher, script, rest), Value::Null);
        listener.expect("message b x");
        listener.expect("message a x");
    }
    for rest in ["0", "0 a", "1 x a"] {
        assert_eq!(eval(&mut publisher, SCRIPT, rest), Value::Null);
    }
    listener.expect_quiet();

    publisher.check("MULTI", "OK");
    assert_eq!(eval(&mut publisher, SCRIPT, "0 queued a").text(), "QUEUED");
    publisher.check("PUBLISH b after", "QUEUED");
    assert_eq!(publisher.call("EXEC").items(), [Value::Null, Value::Integer(1)]);
    listener.expect("message a queued");
    listener.expect("message b after");
}

#[test]
fn other_scripts_and_wrong_counts_of_keys_are_refused() {
    let server = Server::start(&[]);
    let (mut listener, mut client) = (subscriber(&server, "a"), server.client());
    let changes =
        [("2", "1"), ("'publish'", "'pub lish'"), ("for i", "fori"), ("ARGV do", "ARGVdo"), ("end", "end x")];
    for script in changes.map(|(from, to)| SCRIPT.replace(from, to)).into_iter().chain([String::new()]) {
        assert!(eval(&mut client, &script, "0 x a").error().contains("cannot run 'EVAL'"), "{script}");
    }
    for (keys, error) in [
        ("3", "ERR Number of keys can't be greater than number of args"),
        ("-1", "ERR Number of keys can't be negative"),
        ("one", "ERR value is not an integer or out of range"),
    ] {
        assert_eq!(eval(&mut client, SCRIPT, &format!("{keys} x a")).error(), error);
    }
    listener.expect_quiet();
}

#[test]
fn the_script_needs_both_commands_and_every_channel() {
    let server =
        Server::with(&["--max-name-length", "20", "--user", "both on nopass &a &_* &n* +eval +publish"])
            .args(&[
                "--user",
                "evaluator on nopass &* +@all -publish",
                "--user",
                "publisher on nopass &* +publish",
            ])
            .start();
    let mut listener = subscriber(&server, "a");
    for (user, channels, error) in [
        ("evaluator", "a", "the 'publish' command"),
        ("publisher", "a", "the 'eval' command"),
        ("both", "a b", "No permissions to access a channel"),
        ("both", "a __fanwire__:lost", "reserved"),
        ("both", "a nnnnnnnnnnnnnnnnnnnnnnnnnn", "max-name-length"),
    ] {
        let mut client = server.client();
        client.check(&format!("AUTH {user} x"), "OK");
        let reply = eval(&mut client, SCRIPT, &format!("0 x {channels}"));
        assert!(reply.error().contains(error), "{user} on {channels}: {reply:?}");
    }
    listener.expect_quiet();
    let mut client = server.client();
    client.check("AUTH both x", "OK");
    assert_eq!(eval(&mut client, SCRIPT, "0 allowed a"), Value::Null);
    listener.expect("message a allowed");
}

#[test]
fn no_other_message_comes_between_those_of_a_script() {
    let server = Server::start(&[]);
    let (mut listener, mut client, mut rival) = (subscriber(&server, "c"), server.client(), server.client());
    let noise = Background::repeat(move || rival.publish("c", "noise"));
    // Larger than a batch that may be divided.
    let (payload, copies) = ("p".repeat(10_000), 100);
    for _ in 0..5 {
        assert_eq!(eval(&mut client, SCRIPT, &format!("0 {payload}{}", " c".repeat(copies))), Value::Null);
        let is_noise = std::iter::repeat_with(|| listener.read().items()[2].text() == "noise");
        assert!(!is_noise.skip_while(|&is_noise| is_noise).take(copies).any(|is_noise| is_noise));
        listener.expect("message c noise");
    }
    noise.finish();
}
