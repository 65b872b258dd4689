//! Checks a broker that has none of the Cargo features. `scripts/check-features` builds it alone,
//! since any other package of the workspace would turn them on.

use std::io::{Read, Write};
use std::net::TcpStream;

use fanwire::{Broker, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let broker = Broker::builder().workers(2).listen(([127, 0, 0, 1], 0).into()).start()?;
    let mut news = broker.psubscribe("news.*").await?;
    assert_eq!(broker.publish("news.rust", "from the host").await?, 1);

    let mut client = TcpStream::connect(broker.local_addr().unwrap()).unwrap();
    client.write_all(b"PUBLISH news.redis from-a-client\r\nACL GENPASS 16\r\nQUIT\r\n").unwrap();
    let mut replies = String::new();
    client.read_to_string(&mut replies).unwrap();
    assert!(replies.starts_with(":1\r\n$4\r\n"), "{replies}");
    for payload in ["from the host", "from-a-client"] {
        assert_eq!(news.recv().await.unwrap()?.payload(), payload);
    }
    broker.shutdown().await?;

    for (settings, feature) in NEEDS {
        let builder =
            settings.iter().fold(Broker::builder(), |builder, (name, value)| builder.setting(name, value));
        let error = builder.start().unwrap_err().to_string();
        assert!(error.contains(&format!("{} needs the Cargo feature `{feature}`", settings[0].0)), "{error}");
    }
    println!("a broker with no features delivers, and refuses the settings that need one");
    Ok(())
}

/// Settings that would be valid with a feature. The first is the one that asks for it.
const NEEDS: &[(&[(&str, &str)], &str)] = &[
    (&[("upstream", "redis://127.0.0.1:1")], "relay"),
    (&[("http-port", "1")], "web"),
    (&[("tls-port", "1"), ("tls-cert-file", "a"), ("tls-key-file", "b"), ("tls-auth-clients", "no")], "tls"),
];
