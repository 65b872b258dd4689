//! One loopback address in front of servers, as a balancer or a slow network would be.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

pub struct Proxy {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

struct State {
    ports: Vec<u16>,
    /// For each connection so far, whether its bytes are dropped.
    is_cut: Vec<Arc<AtomicBool>>,
}

impl Proxy {
    /// Leads to each of these loopback ports in turn.
    pub fn to(ports: &[u16]) -> Self {
        Self::start(ports, Duration::ZERO, Duration::ZERO)
    }

    /// Pauses before each piece of up to 64 KB, on its way to the server and back.
    pub fn slow(port: u16, there: Duration, back: Duration) -> Self {
        Self::start(&[port], there, back)
    }

    fn start(ports: &[u16], there: Duration, back: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { ports: ports.to_vec(), is_cut: Vec::new() }));
        let proxy = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = state.lock().unwrap();
                let port = state.ports[state.is_cut.len() % state.ports.len()];
                let is_cut = Arc::<AtomicBool>::default();
                state.is_cut.push(is_cut.clone());
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                for (from, to, pause) in [(&client, &server, there), (&server, &client, back)] {
                    let (from, to, is_cut) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), is_cut.clone());
                    thread::spawn(move || pass(from, to, pause, &is_cut));
                }
            }
        });
        proxy
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// For new connections only.
    pub fn lead_to(&self, ports: &[u16]) {
        self.state.lock().unwrap().ports = ports.to_vec();
    }

    /// Drops all further bytes of the connection with this number, and leaves it open.
    pub fn cut(&self, connection: usize) {
        self.state.lock().unwrap().is_cut[connection].store(true, SeqCst);
    }
}

fn pass(mut from: TcpStream, mut to: TcpStream, pause: Duration, is_cut: &AtomicBool) {
    let mut piece = vec![0; 64 * 1024];
    to.set_nodelay(true).unwrap();
    while let Ok(count @ 1..) = from.read(&mut piece) {
        thread::sleep(pause);
        if !is_cut.load(SeqCst) && to.write_all(&piece[..count]).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Both);
}
