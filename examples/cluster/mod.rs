//! Starts the nodes of an example in one process. In real use each is a service on its own machine.

use fanwire::{Broker, Error};

/// What joins the nodes: the URL on the command line, or else a broker that is started here.
pub struct Backbone {
    url: String,
    _own: Option<Broker>,
}

impl Backbone {
    pub fn from_command_line() -> Result<Self, Error> {
        if let Some(url) = std::env::args().nth(1) {
            return Ok(Self { url, _own: None });
        }
        let broker = Broker::builder().workers(1).listen(([127, 0, 0, 1], 0).into()).start()?;
        let address = broker.local_addr().expect("it was told to listen");
        Ok(Self { url: format!("redis://{address}"), _own: Some(broker) })
    }

    pub async fn join(&self) -> Result<Broker, Error> {
        let node = Broker::builder().workers(1).upstream(&self.url).start()?;
        node.ready().await?;
        Ok(node)
    }
}
