//! Stands in for `web`.

use std::sync::Arc;

use crate::broker::Hub;
use crate::broker::upstream::Pending;
use crate::server::Listener;

pub fn serve(_: Arc<Hub>, _: Listener) -> Pending<()> {
    unreachable!("the stand-in for web_keys refuses the ports for browsers")
}
