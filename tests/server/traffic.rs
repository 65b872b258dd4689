//! Load that runs beside a test, and ways to read what it delivers.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use crate::support::{Client, Server, Value, encode};

/// Makes a module with a test of the function `$name` for each number of workers.
macro_rules! with_each_worker_count {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use crate::support::Server;

            #[test]
            fn one_worker() {
                super::$name(&Server::start(&["--workers", "1"]));
            }

            #[test]
            fn two_workers() {
                super::$name(&Server::start(&["--workers", "2"]));
            }

            #[test]
            fn eight_workers() {
                super::$name(&Server::start(&["--workers", "8"]));
            }
        }
    )+};
}
pub(crate) use with_each_worker_count;

/// Held by a test that opens thousands of sockets, so that together they stay within the file limit.
pub fn crowd_permit() -> MutexGuard<'static, ()> {
    static PERMIT: Mutex<()> = Mutex::new(());
    PERMIT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A new connection that is subscribed to `channel`.
pub fn subscriber(server: &Server, channel: &str) -> Client {
    let mut client = server.client();
    client.subscribe(channel);
    client
}

/// Like [`subscriber`], but what it leaves unread soon backs up into the server.
pub fn narrow_subscriber(server: &Server, channel: &str) -> Client {
    let mut client = Client::narrow(server.address());
    client.subscribe(channel);
    client
}

/// A payload of `size` bytes that starts with `number`.
pub fn numbered(number: u64, size: usize) -> String {
    let digits = number.to_string();
    let padding = ".".repeat(size.saturating_sub(digits.len()));
    digits + &padding
}

/// Publishes these numbered payloads in one pipeline, and returns the count for each.
pub fn publish_numbered(
    publisher: &mut Client,
    channel: &str,
    numbers: std::ops::Range<u64>,
    size: usize,
) -> Vec<i64> {
    let requests = numbers.clone().map(|number| encode(["PUBLISH", channel, &numbered(number, size)]));
    publisher.send_raw(&requests.collect::<Vec<_>>().concat());
    numbers.map(|_| publisher.read().integer()).collect()
}

/// The payload of `frame`, if it is a message of any kind.
pub fn payload(frame: &Value) -> Option<&str> {
    let (Value::Array(items) | Value::Push(items)) = frame else { return None };
    matches!(items.first()?, Value::Bulk(kind) if kind.ends_with(b"message"))
        .then(|| items[items.len() - 1].text())
}

/// The number in `frame`, if it is a message. Its payload must be [`numbered`].
pub fn number(frame: &Value) -> Option<u64> {
    let digits = |payload: &'_ str| payload.split('.').next().unwrap().parse().expect("a numbered payload");
    payload(frame).map(digits)
}

/// Reads numbered messages up to the first other frame, and returns both.
pub fn read_to_reply(client: &mut Client) -> (Vec<u64>, Value) {
    let mut numbers = Vec::new();
    loop {
        let frame = client.read();
        match number(&frame) {
            Some(number) => numbers.push(number),
            None => return (numbers, frame),
        }
    }
}

/// Asserts that the next frames are the messages with these numbers.
#[track_caller]
pub fn expect_numbers(client: &mut Client, numbers: std::ops::Range<u64>) {
    for expected in numbers {
        let frame = client.read();
        assert_eq!(number(&frame), Some(expected), "got {frame:?}");
    }
}

/// Runs `work` on `count` threads at once, and returns their results in order.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A thread that repeats one step, at least once, until it is finished or dropped.
pub struct Background<T> {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Vec<T>>>,
}

impl<T: Send + 'static> Background<T> {
    pub fn repeat(mut step: impl FnMut() -> T + Send + 'static) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = std::thread::spawn(move || {
            let mut results = vec![step()];
            while !stopped.load(SeqCst) {
                results.push(step());
            }
            results
        });
        Self { stop, thread: Some(thread) }
    }

    /// The result of every step. Fails if any step did.
    pub fn finish(mut self) -> Vec<T> {
        self.stop.store(true, SeqCst);
        self.thread.take().unwrap().join().expect("the background thread passes")
    }
}

/// A test must not pass with its load gone, so a step that failed fails the test here too.
impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        if let Some(thread) = self.thread.take().filter(|_| !std::thread::panicking()) {
            thread.join().expect("the background thread passes");
        }
    }
}

/// A client that keeps joining and leaving `channel` and `pattern`, so that routes change under publishers.
pub fn churn(server: &Server, channel: &str, pattern: &str) -> Background<()> {
    let mut client = server.client();
    let commands = format!("SUBSCRIBE {channel} ; PSUBSCRIBE {pattern} ; UNSUBSCRIBE ; PUNSUBSCRIBE");
    let last_reply = format!("punsubscribe {pattern} 0");
    Background::repeat(move || {
        client.send(&commands);
        while client.read().to_string() != last_reply {}
    })
}

/// A publisher of messages numbered from zero, as fast as the server answers.
pub struct Flood {
    sent: Arc<AtomicU64>,
    answered: Arc<AtomicU64>,
    publisher: Background<Vec<i64>>,
}

impl Flood {
    pub fn start(server: &Server, channel: &'static str) -> Self {
        let (sent, answered) = (Arc::<AtomicU64>::default(), Arc::<AtomicU64>::default());
        let (mut client, progress) = (server.client(), (Arc::clone(&sent), Arc::clone(&answered)));
        let mut batch_sizes = [1, 8, 2, 16].into_iter().cycle();
        let publisher = Background::repeat(move || {
            let (sent, answered) = &progress;
            let size = batch_sizes.next().unwrap();
            let first = sent.fetch_add(size, SeqCst);
            let counts = publish_numbered(&mut client, channel, first..first + size, 0);
            answered.store(first + size, SeqCst);
            counts
        });
        Self { sent, answered, publisher }
    }

    /// No message with this number or a higher one has been sent yet.
    pub fn sent(&self) -> u64 {
        self.sent.load(SeqCst)
    }

    /// Every message with a lower number has been answered.
    pub fn answered(&self) -> u64 {
        self.answered.load(SeqCst)
    }

    /// Stops, and returns the count that each message was answered with.
    pub fn finish(self) -> Vec<i64> {
        self.publisher.finish().concat()
    }
}
