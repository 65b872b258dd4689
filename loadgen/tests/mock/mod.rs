//! A server for one channel, in RESP2 or NATS, that wrongs one subscriber once.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    Drop,
    Repeat,
    /// Sends the message after the next one.
    Delay,
    /// Sends the message before it in its place, so that the count stays right.
    Replace,
    Garble,
    Close,
    RefusePublish,
}

#[derive(Clone, Copy)]
pub struct Mock {
    pub nats: bool,
    pub fault: Fault,
    /// Counted in the order of connecting.
    pub subscriber: usize,
    pub message: usize,
}

#[derive(Default)]
struct State {
    subscribers: Vec<(usize, TcpStream)>,
    messages: usize,
    previous: Vec<u8>,
}

impl Mock {
    pub fn start(self) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let state = Arc::new(Mutex::new(State::default()));
        thread::spawn(move || {
            for (number, socket) in listener.incoming().enumerate() {
                let state = state.clone();
                thread::spawn(move || self.serve(number, socket?, &state));
            }
        });
        address
    }

    fn serve(self, number: usize, mut socket: TcpStream, state: &Mutex<State>) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let mut input = BufReader::new(socket.try_clone()?);
        if self.nats {
            socket.write_all(b"INFO {}\r\n")?;
        }
        loop {
            let request = if self.nats { nats_request(&mut input)? } else { resp_request(&mut input)? };
            let mut state = state.lock().unwrap();
            let reply: &[u8] = match &request[0][..] {
                b"SUBSCRIBE" | b"SUB" => {
                    state.subscribers.push((number, socket.try_clone()?));
                    b"*3\r\n$9\r\nsubscribe\r\n$12\r\nroom.00000.x\r\n:1\r\n"
                }
                b"PUBLISH" if self.fault == Fault::RefusePublish => b"-NOPERM not \x1b here\r\n",
                b"PUBLISH" | b"PUB" => {
                    self.deliver(&mut state, request.last().unwrap());
                    b":1\r\n"
                }
                b"PING" if self.nats => b"PONG\r\n",
                b"PING" => b"*2\r\n$4\r\npong\r\n$0\r\n\r\n",
                _ => b"-WRONGPASS invalid password\r\n",
            };
            if !self.nats || request[0] == b"PING" {
                socket.write_all(reply)?;
            }
        }
    }

    fn deliver(self, state: &mut State, payload: &[u8]) {
        // NATS may ping between any two messages.
        let head = match self.nats {
            true => format!("PING\r\nMSG room.00000.x 00000 {}\r\n", payload.len()),
            false => format!("*3\r\n$7\r\nmessage\r\n$12\r\nroom.00000.x\r\n${}\r\n", payload.len()),
        };
        let frame = [head.as_bytes(), payload, b"\r\n"].concat();
        for (number, socket) in &mut state.subscribers {
            let since = state.messages.checked_sub(self.message).filter(|_| *number == self.subscriber);
            let bytes = match (self.fault, since) {
                (Fault::Drop | Fault::Delay, Some(0)) => Vec::new(),
                (Fault::Delay, Some(1)) => [&frame[..], &state.previous].concat(),
                (Fault::Repeat, Some(0)) => frame.repeat(2),
                (Fault::Replace, Some(0)) => state.previous.clone(),
                (Fault::Garble, Some(0)) => [&frame[..], b"?"].concat(),
                (Fault::Close, Some(0)) => socket.shutdown(Shutdown::Both).map(|()| Vec::new()).unwrap(),
                _ => frame.clone(),
            };
            // The closed subscriber cannot be written to.
            let _ = socket.write_all(&bytes);
        }
        state.messages += 1;
        state.previous = frame;
    }
}

fn line(input: &mut impl BufRead) -> io::Result<String> {
    input.lines().next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
}

fn block(input: &mut impl Read, length: &str) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length.parse().unwrap()];
    input.read_exact(&mut bytes)?;
    input.read_exact(&mut [0; 2]).map(|()| bytes)
}

fn resp_request(input: &mut impl BufRead) -> io::Result<Vec<Vec<u8>>> {
    let count: usize = line(input)?[1..].parse().unwrap();
    (0..count).map(|_| line(input).and_then(|length| block(input, &length[1..]))).collect()
}

fn nats_request(input: &mut impl BufRead) -> io::Result<Vec<Vec<u8>>> {
    let line = line(input)?;
    Ok(match line.split(' ').collect::<Vec<_>>()[..] {
        ["PUB", _, length] => vec![b"PUB".to_vec(), block(input, length)?],
        ref words => vec![words[0].into()],
    })
}
