//! What worked on release 0390493 still works. `tests/data/0390493/README.md` says what was recorded.

mod program;
mod server;

use fanwire_test_support as support;
