//! A live price board. The prices are made up here, and the page gets them with a bare `EventSource`.
//!
//! `cargo run --example price_board`, and open the address that it prints.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use fanwire::Broker;

const OPENING_PRICES: [(&str, f64); 8] = [
    ("cocoa", 6120.0),
    ("coffee", 312.4),
    ("copper", 9480.0),
    ("cotton", 68.15),
    ("gold", 2650.0),
    ("silver", 31.2),
    ("sugar", 19.45),
    ("wheat", 548.25),
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    // The page comes from a server of its own, as an application's would.
    let pages = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let origin = format!("http://{}", pages.local_addr()?);
    let http_port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port().to_string();

    let broker = Broker::builder()
        .setting("http-port", &http_port)
        .setting("http-allowed-origins", &origin)
        .setting("http-public-channels", "prices.*")
        .setting("history", "prices.* 1000 60")
        .start()?;

    let script = include_str!("board.mjs").replace("HTTP_PORT", &http_port);
    let page = include_str!("board.html").replace("/* board.mjs */", &script);
    std::thread::spawn(move || {
        for stream in pages.incoming().flatten() {
            let page = page.clone();
            std::thread::spawn(move || send_page(&stream, &page));
        }
    });
    println!("Open {origin} and press Ctrl-C when you have seen enough.");

    let mut prices = OPENING_PRICES;
    for (name, price) in prices {
        broker.publish(format!("prices.{name}"), format!("{price:.2}")).await?;
    }
    loop {
        tokio::time::sleep(Duration::from_millis(120)).await;
        let (name, price) = &mut prices[fastrand::usize(..OPENING_PRICES.len())];
        *price *= 1.0 + (fastrand::f64() - 0.5) / 200.0;
        broker.publish(format!("prices.{name}"), format!("{price:.2}")).await?;
    }
}

/// Answers any request with the page.
fn send_page(mut stream: &TcpStream, page: &str) -> io::Result<()> {
    BufReader::new(stream).lines().map_while(Result::ok).find(String::is_empty);
    write!(stream, "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nConnection: close\r\n\r\n{page}")
}
