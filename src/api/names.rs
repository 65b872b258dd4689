//! Several channels and patterns, for one call.

use crate::routing::{Kind, Name};

/// Channels and patterns to subscribe to, or to unsubscribe from, in one call. The default is none.
///
/// ```
/// use fanwire::Names;
///
/// let rooms = (0..100).map(|number| format!("room.{number}"));
/// let names = Names::channels(rooms).and(Names::patterns(["alerts.*"]));
/// ```
#[must_use]
#[derive(Clone, Debug, Default)]
pub struct Names(pub(super) Vec<(Kind, Name)>);

impl Names {
    /// These channels.
    pub fn channels(channels: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Self::of(Kind::Channel, channels)
    }

    /// These Redis glob patterns, such as `news.*`.
    pub fn patterns(patterns: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Self::of(Kind::Pattern, patterns)
    }

    /// These names and the others.
    pub fn and(mut self, others: Self) -> Self {
        self.0.extend(others.0);
        self
    }

    fn of(kind: Kind, names: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Self(names.into_iter().map(|name| (kind, name.as_ref().into())).collect())
    }
}
