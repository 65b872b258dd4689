//! The peers that other tests rely on behave as those tests assume.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::peers::Peer;

fn ping(peer: &Peer) -> TcpStream {
    let mut socket = TcpStream::connect(peer.addr()).unwrap();
    socket.write_all(b"PING\r\n").unwrap();
    socket
}

#[track_caller]
fn expect(mut socket: TcpStream, expected: &str) {
    let mut received = vec![0; expected.len()];
    socket.read_exact(&mut received).unwrap();
    assert_eq!(String::from_utf8_lossy(&received), expected);
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn redis_can_be_frozen_killed_and_restarted() {
    let mut redis = Peer::redis(&[]);
    redis.freeze();
    let socket = ping(&redis);
    socket.set_nonblocking(true).unwrap();
    assert!(socket.peek(&mut [0]).is_err());
    socket.set_nonblocking(false).unwrap();
    redis.thaw();
    expect(socket, "+PONG\r\n");

    redis.kill();
    assert!(TcpStream::connect(redis.addr()).is_err());
    redis.restart();
    expect(ping(&redis), "+PONG\r\n");
}

#[test]
#[ignore = "needs Redis and NATS: run scripts/test"]
fn sentinel_and_nats_answer_once_started() {
    let sentinel = Peer::sentinel("");
    expect(ping(&sentinel), "+PONG\r\n");
    let nats = Peer::nats(&[]);
    expect(ping(&nats), "INFO {");
}
