//! Commands and answers that Redis does not have, so that no transcript covers them.

use crate::support::{Server, encode};
use crate::traffic::subscriber;

#[test]
fn key_commands_say_that_there_are_no_keys() {
    let server = Server::start(&[]);
    let mut client = server.client();
    for command in ["GET k", "set k v", "DEL k", "EVAL return 0", "HSET h f v", "LPUSH l v", "XADD s * f v"] {
        let reply = client.call(command);
        assert!(
            reply.error().starts_with("ERR ") && reply.error().contains("no keys"),
            "{command}: {reply:?}"
        );
    }
    assert_eq!(client.publish("c", "still usable"), 0);
}

#[test]
fn a_key_command_aborts_its_transaction() {
    let server = Server::start(&[]);
    let (mut listener, mut client) = (subscriber(&server, "c"), server.client());
    client.check("MULTI", "OK");
    client.check("PUBLISH c x", "QUEUED");
    assert!(client.call("SET k v").error().contains("no keys"));
    assert!(client.call("EXEC").error().starts_with("EXECABORT"));
    listener.expect_quiet();
}

#[test]
fn mpublish_sends_ordinary_messages_and_counts_them_all() {
    let server = Server::start(&[]);
    let (mut by_name, mut by_pattern) = (subscriber(&server, "c"), server.client().resp3());
    by_pattern.check("PSUBSCRIBE c*", "psubscribe c* 1");
    let mut publisher = server.client();
    let payloads: [&[u8]; 3] = [b"one", b"", b"\r\n\0\xff"];
    assert_eq!(publisher.call_args([&[&b"MPUBLISH"[..], b"c"][..], &payloads].concat()).integer(), 6);
    for payload in payloads {
        assert_eq!(by_name.read_raw(), encode([b"message", &b"c"[..], payload]));
        assert_eq!(by_pattern.read_raw()[1..], encode([b"pmessage", &b"c*"[..], b"c", payload])[1..]);
    }
    publisher.check("MPUBLISH nobody a b", "0");
    publisher.check("MPUBLISH c", "-ERR wrong number of arguments for 'mpublish' command");
    assert!(by_name.call("MPUBLISH c x").error().starts_with("ERR Can't execute 'mpublish'"));
    by_pattern.expect_quiet();
}

#[test]
fn mpublish_obeys_channel_permissions() {
    let server = Server::start(&["--user", "u", "on", ">p", "&open", "+@pubsub"]);
    let mut client = server.client();
    client.check("AUTH u p", "OK");
    client.check("MPUBLISH open a b", "0");
    assert!(client.call("MPUBLISH closed a b").error().starts_with("NOPERM"));
}

#[test]
fn each_publish_of_a_pipeline_passes_the_checks() {
    let server = Server::start(&["--max-name-length", "20", "--user", "u on nopass &o* &_* +publish"]);
    let (mut listener, mut client) = (subscriber(&server, "open"), server.client());
    client.check("AUTH u any", "OK");
    let others = [
        ("PUBLISH closed x", "-NOPERM"),
        ("PUBLISH __fanwire__:lost x", "-ERR names that start"),
        ("PUBLISH one-name-that-is-too-long x", "-ERR channel name"),
        ("PUBLISH open x y", "-ERR wrong number"),
        ("SPUBLISH open x", "-NOPERM"),
        ("publish other x", "0"),
    ];
    let requests = others.iter().flat_map(|(other, _)| ["PUBLISH open a", "PUBLISH open b", other]);
    client.send_raw(&requests.flat_map(|request| encode(request.split(' '))).collect::<Vec<_>>());
    for (other, start) in others {
        let replies = [(); 3].map(|()| client.read().to_string());
        assert!(replies[..2] == ["1", "1"] && replies[2].starts_with(start), "{other}: {replies:?}");
        assert_eq!([(); 2].map(|()| listener.read().to_string()), ["message open a", "message open b"]);
    }
    listener.expect_quiet();
}

#[test]
fn clients_cannot_publish_to_reserved_names() {
    let server = Server::start(&[]);
    let (mut listener, mut client) = (subscriber(&server, "__fanwire__:lost"), server.client());
    listener.check("PSUBSCRIBE __fanwire__:*", "psubscribe __fanwire__:* 2");
    for verb in ["PUBLISH", "SPUBLISH", "MPUBLISH"] {
        for channel in ["__fanwire__:lost", "__fanwire__:", "__fanwire__:other"] {
            let command = format!("{verb} {channel} 1");
            assert!(client.call(&command).error().contains("__fanwire__:"), "{command}");
            client.check("MULTI", "OK");
            let replies = [client.call(&command), client.call("EXEC")].map(|reply| reply.to_string());
            assert!(replies.iter().any(|reply| reply.starts_with("-ERR")), "{command} in MULTI: {replies:?}");
        }
    }
    listener.expect_quiet();
    client.check("PUBLISH __fanwire__ 1", "0");
}

#[test]
fn info_gives_both_versions_and_true_counts() {
    let server = Server::start(&[]);
    let (mut listener, mut client) = (subscriber(&server, "c"), server.client());
    listener.check("PSUBSCRIBE p*", "psubscribe p* 2");
    listener.check("SSUBSCRIBE s", "ssubscribe s 1");
    let info = client.call("INFO");
    assert!(info.text().contains(concat!("\r\nfanwire_version:", env!("CARGO_PKG_VERSION"), "\r\n")));
    assert!(info.text().contains("\r\nredis_version:8."));
    for (field, value) in [
        ("process_id", server.pid().into()),
        ("tcp_port", server.port().into()),
        ("connected_clients", 2),
        ("total_connections_received", 2),
        ("pubsub_clients", 1),
        ("pubsub_channels", 1),
        ("pubsub_patterns", 1),
        ("pubsubshard_channels", 1),
    ] {
        assert_eq!(client.info(field), value, "{field}");
    }
}

#[test]
fn client_list_describes_each_connection() {
    let server = Server::start(&[]);
    let mut client = server.client().resp3();
    let id = client.call("CLIENT ID");
    for command in [
        "CLIENT SETNAME me",
        "CLIENT SETINFO LIB-NAME lib",
        "SELECT 3",
        "SUBSCRIBE a",
        "SUBSCRIBE b",
        "PSUBSCRIBE p",
    ] {
        client.call(command);
    }
    let address = client.socket().local_addr().unwrap().as_socket().unwrap();
    let list = server.client().call("CLIENT LIST TYPE pubsub");
    assert_eq!(list.text().lines().count(), 1);
    let expected = format!(
        "id={id} addr={address} name=me lib-name=lib db=3 sub=2 psub=1 ssub=0 flags=P resp=3 user=default"
    );
    for field in expected.split(' ') {
        assert!(list.text().split_whitespace().any(|found| found == field), "no {field} in {list}");
    }
}

#[test]
fn a_key_command_is_checked_for_login_and_subscribed_mode_first() {
    let server = Server::start(&["--requirepass", "secret"]);
    let mut client = server.client();
    for command in ["GET k", "CLUSTER INFO", "SCRIPT LOAD x", "FLUSHALL"] {
        client.check(command, "-NOAUTH Authentication required.");
    }
    client.check("AUTH secret", "OK");
    client.subscribe("c");
    assert!(client.call("GET k").error().starts_with("ERR Can't execute 'get': only"));
}

#[test]
fn flushing_succeeds_and_leaves_subscriptions_alone() {
    let server = Server::start(&[]);
    let (_listener, mut client) = (subscriber(&server, "c"), server.client());
    for command in ["FLUSHALL", "flushdb async", "FUNCTION FLUSH SYNC", "SCRIPT FLUSH"] {
        client.check(command, "OK");
    }
    client.check("FLUSHALL now", "-ERR syntax error");
    assert!(client.call("SCRIPT LOAD x").error().contains("no keys"));
    assert_eq!(client.numsub("c"), 1);
}

#[test]
fn denials_are_counted_by_cause() {
    let server = Server::start(&["--user", "app", "on", "nopass", "&mine", "+publish"]);
    let mut client = server.client();
    client.check("AUTH app any", "OK");
    for command in ["PUBLISH other x", "PUBLISH another x", "TIME"] {
        assert!(client.call(command).error().starts_with("NOPERM"));
    }
    let counts =
        ["acl_access_denied_channel", "acl_access_denied_cmd"].map(|field| server.client().info(field));
    assert_eq!(counts, [2, 1]);
}

#[test]
fn no_message_comes_between_a_subscription_and_its_reply_when_a_kill_follows() {
    let server = Server::start(&[]);
    let flood = crate::traffic::Flood::start(&server, "c");
    for _ in 0..5 {
        let mut victim = server.client();
        let id = victim.call("CLIENT ID").integer();
        victim.call_args(["SUBSCRIBE".to_owned()].into_iter().chain((0..3000).map(|name| name.to_string())));
        let mut client = server.client().resp3();
        client.send(&format!("SUBSCRIBE c ; CLIENT KILL ID {id}"));
        client.expect("subscribe c 1");
        assert_eq!(crate::traffic::read_to_reply(&mut client).1.integer(), 1);
        assert!(crate::traffic::number(&client.read()).is_some(), "the flood reaches the subscriber");
    }
    flood.finish();
}
