//! The account of work. Whatever takes time in proportion to a client's input spends from it.

/// Copying, comparing or hashing this many bytes takes about one step, with fresh pages included.
const BYTES_PER_STEP: usize = 16;

/// The steps that a task may take before it lets others run. A step is about 3 ns.
#[derive(Clone, Debug)]
pub struct Budget {
    limit: u64,
    spent: u64,
}

/// The [`Budget`] ran out before the work was done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exhausted;

impl Budget {
    /// For work whose size no client chooses.
    pub const UNLIMITED: Self = Self::steps(u64::MAX);

    pub const fn steps(limit: u64) -> Self {
        Self { limit, spent: 0 }
    }

    /// The steps that going over `len` bytes takes.
    #[inline]
    pub const fn steps_for_bytes(len: usize) -> usize {
        len / BYTES_PER_STEP
    }

    /// Pays for work that has yet to be done. Pays nothing if too little is left.
    #[inline]
    pub fn spend(&mut self, steps: usize) -> Result<(), Exhausted> {
        let spent = self.spent.saturating_add(steps as u64);
        if spent > self.limit {
            return Err(Exhausted);
        }
        self.spent = spent;
        Ok(())
    }

    #[inline]
    pub fn spend_bytes(&mut self, len: usize) -> Result<(), Exhausted> {
        self.spend(Self::steps_for_bytes(len))
    }

    /// Pays for a small piece of work that is done whatever is left.
    #[inline]
    pub fn charge(&mut self, steps: usize) {
        self.spent = self.spent.saturating_add(steps as u64);
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.spent >= self.limit
    }

    pub fn raise_limit(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
    }

    pub fn lower_limit(&mut self, limit: u64) {
        self.limit = self.limit.min(limit);
    }

    #[inline]
    pub fn spent(&self) -> u64 {
        self.spent
    }

    #[inline]
    pub fn left(&self) -> usize {
        usize::try_from(self.limit.saturating_sub(self.spent)).unwrap_or(usize::MAX)
    }
}
