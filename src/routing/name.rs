//! The name of a channel or a pattern.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::num::NonZeroU8;
use std::ops::Deref;
use std::sync::Arc;

/// The most that fits beside a length in the space of three pointers.
const INLINE_BYTES_MAX: usize = 23;

/// Any bytes, cheap to clone. Short names are held inline, so that copying a part of the routes
/// touches no reference count.
#[derive(Clone)]
pub struct Name(Storage);

#[derive(Clone)]
enum Storage {
    Inline(Inline),
    Shared(Arc<[u8]>),
}

/// It is three whole words, so that a clone is three moves. The length is never zero, which leaves
/// that value to tell the two kinds of storage apart.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Inline {
    len_plus_one: NonZeroU8,
    bytes: [u8; INLINE_BYTES_MAX],
}

const _: () = assert!(size_of::<Name>() == size_of::<Inline>());

impl Name {
    /// Whether a name of this length needs an allocation of its own.
    pub fn is_allocated(len: usize) -> bool {
        len > INLINE_BYTES_MAX
    }

    /// The bytes that no other name keeps alive.
    pub fn unshared_bytes(&self) -> usize {
        match &self.0 {
            Storage::Shared(bytes) if Arc::strong_count(bytes) == 1 => bytes.len(),
            Storage::Shared(_) | Storage::Inline(_) => 0,
        }
    }
}

impl From<&[u8]> for Name {
    fn from(name: &[u8]) -> Self {
        if Self::is_allocated(name.len()) {
            return Self(Storage::Shared(name.into()));
        }
        let mut bytes = [0; INLINE_BYTES_MAX];
        bytes[..name.len()].copy_from_slice(name);
        Self(Storage::Inline(Inline { len_plus_one: NonZeroU8::MIN.saturating_add(name.len() as u8), bytes }))
    }
}

impl Default for Name {
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl Deref for Name {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Inline(Inline { len_plus_one, bytes }) => &bytes[..usize::from(len_plus_one.get() - 1)],
            Storage::Shared(bytes) => bytes,
        }
    }
}

impl Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Name {}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (**self).cmp(other)
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{}\"", self.escape_ascii())
    }
}
