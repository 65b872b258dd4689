//! The control plane: every change to the routes, one at a time, under one mutex.
//!
//! A change works on its own copy of the routes and appends it to the log in one entry with its
//! replies. Publishers go on meanwhile, and need nothing from here.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ahash::HashMap;
use indexmap::IndexSet;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::publish::{Counts, Message, PublishError};
use super::{Hub, Output, is_reserved, off_worker, off_worker_if_many};
use crate::budget::Charge;
use crate::client::{Client, ClientId, CloseReason};
use crate::delivery::LOST_CHANNEL;
use crate::log::{Attachment, Entry, Instruction, Snapshot};
use crate::routing::{Kind, LaneSet, Name, Remaining, Routes, Slot, WARMED_LOOKUPS};
use crate::system::clock::Moment;

/// A long change is split into entries of this many joins and leaves, and others get the lock
/// between them. Within one entry, a part of the routes is copied only once.
const ENTRY_CHANGES_MAX: usize = 1024;

/// Roughly what a change copies, and so keeps alive in the old routes until the entry is freed.
const CHANGE_BYTES: usize = 512;

/// Roughly what a subscription takes beside its name, in the routes and in its client's set.
const SUBSCRIPTION_BYTES: usize = 128;

/// A worker that waits longer than this for the lock passes its other tasks on.
const LOCK_WAIT_ON_WORKER: Duration = Duration::from_millis(2);

type NameSet = IndexSet<Name, ahash::RandomState>;
type Taken = SmallVec<[Name; 1]>;

/// A connection that has a slot.
pub struct Member {
    pub client: Arc<Client>,
    pub slot: Slot,
    /// By [`Kind`].
    names: [NameSet; 3],
    charge: Charge,
}

impl Member {
    pub fn names(&self, kind: Kind) -> impl Iterator<Item = &Name> {
        self.names[kind as usize].iter()
    }

    fn account_for(&mut self, kind: Kind, bytes: usize) {
        self.client.subscriptions[kind as usize].set(self.names[kind as usize].len());
        self.client.subscription_bytes.set(bytes);
        self.charge.set(bytes);
    }
}

pub struct Control {
    /// The one in force. Only this copy is changed, so it is never out of date.
    snapshot: Arc<Snapshot>,
    members: HashMap<ClientId, Box<Member>>,
    /// For each lane: its members, and the slot indexes that it has ever been given.
    lane_members: Vec<usize>,
    lane_indexes: Vec<usize>,
}

impl Control {
    pub fn new(snapshot: Arc<Snapshot>, lanes: usize) -> Self {
        Self {
            snapshot,
            members: HashMap::default(),
            lane_members: vec![0; lanes],
            lane_indexes: vec![0; lanes],
        }
    }
}

/// The control lock, and an entry under construction. It must end with [`Change::finish`].
pub struct Change<'a> {
    hub: &'a Hub,
    control: MutexGuard<'a, Control>,
    entry: Entry,
    changes: usize,
    vacated: Vec<(Kind, Name)>,
    lanes: LaneSet,
    /// While set, the change stays one entry and keeps the lock.
    pub is_atomic: bool,
}

impl Hub {
    fn lock_control(&self) -> MutexGuard<'_, Control> {
        self.control.try_lock().unwrap_or_else(|| {
            self.control_waiters.fetch_add(1, Relaxed);
            let control = self
                .control
                .try_lock_for(LOCK_WAIT_ON_WORKER)
                .unwrap_or_else(|| off_worker(|| self.control.lock()));
            self.control_waiters.fetch_sub(1, Relaxed);
            control
        })
    }

    /// A publisher's last resort against a stream of changes.
    pub(super) fn lock_out_changes(&self) -> MutexGuard<'_, Control> {
        self.stats.local().publish_lock_fallbacks.add(1);
        self.lock_control()
    }

    pub fn begin_change(&self) -> Change<'_> {
        let (control, entry) = (self.lock_control(), Entry::new(Moment::now()));
        Change {
            hub: self,
            control,
            entry,
            changes: 0,
            vacated: Vec::new(),
            lanes: LaneSet::default(),
            is_atomic: false,
        }
    }
}

impl Change<'_> {
    /// The routes with everything done so far.
    pub fn routes(&self) -> &Routes {
        &self.control.snapshot.routes
    }

    pub(super) fn entry(&mut self) -> &mut Entry {
        &mut self.entry
    }

    pub fn is_subscribed(&self, client: &Client, kind: Kind, name: &[u8]) -> bool {
        self.control.members.get(&client.id).is_some_and(|member| member.names[kind as usize].contains(name))
    }

    /// Subscribes, unless the client already has this subscription or has been closed.
    pub fn join(&mut self, output: &mut Output, kind: Kind, name: &[u8]) {
        if output.client.closure().is_some() {
            return;
        }
        if !output.is_attached() {
            self.attach(output);
        }
        let control = &mut *self.control;
        let member = control.members.get_mut(&output.client.id).expect("an attached client is a member");
        let (names, name) = (&mut member.names[kind as usize], Name::from(name));
        if names.insert(name.clone()) {
            member
                .account_for(kind, member.client.subscription_bytes.get() + name.len() + SUBSCRIPTION_BYTES);
            self.hub.subscriptions[kind as usize].add(1);
            Arc::make_mut(&mut control.snapshot).routes.join(kind, &name, member.slot);
            output.hears_of_losses |= kind == Kind::Channel && *name == *LOST_CHANNEL;
            self.changes += 1;
        }
    }

    /// Gives the connection a slot in the lane with the fewest.
    fn attach(&mut self, output: &mut Output) {
        let control = &mut *self.control;
        let lane =
            (0..control.lane_members.len()).min_by_key(|&lane| control.lane_members[lane]).unwrap_or(0);
        control.lane_members[lane] += 1;
        let index =
            self.hub.lanes.mailbox(lane).free_indexes.pop().map(|index| index as usize).unwrap_or_else(
                || {
                    control.lane_indexes[lane] += 1;
                    control.lane_indexes[lane] - 1
                },
            );
        let (slot, client) = (Slot::new(lane, index), Arc::clone(&output.client));
        let attachment = Attachment { client: Arc::clone(&client), sink: Arc::clone(&output.sink) };
        self.entry.instruct(slot, Instruction::Attach(Mutex::new(Some(attachment))));
        control.members.insert(
            client.id,
            Box::new(Member { client, slot, names: Default::default(), charge: self.hub.meter.charge(0) }),
        );
        output.slot = Some(slot);
    }

    pub fn leave(&mut self, output: &mut Output, kind: Kind, name: &[u8]) {
        self.remove(output.client.id, kind, |names| names.swap_take(name).into_iter().collect());
        output.hears_of_losses &= kind != Kind::Channel || name != LOST_CHANNEL;
    }

    /// Ends any one subscription of this kind, and returns its name.
    pub fn leave_any(&mut self, output: &mut Output, kind: Kind) -> Option<Name> {
        let name = self.remove(output.client.id, kind, |names| names.pop().into_iter().collect()).pop()?;
        output.hears_of_losses &= kind != Kind::Channel || *name != *LOST_CHANNEL;
        Some(name)
    }

    /// Ends the subscriptions whose names `take` removes from the client's set, and returns those.
    fn remove(&mut self, id: ClientId, kind: Kind, take: impl FnOnce(&mut NameSet) -> Taken) -> Taken {
        let control = &mut *self.control;
        let Some(member) = control.members.get_mut(&id) else { return Taken::new() };
        let names = &mut member.names[kind as usize];
        let taken = take(names);
        if taken.is_empty() {
            return taken;
        }
        if names.len() < names.capacity() / 8 {
            names.shrink_to_fit();
        }
        let bytes: usize = taken.iter().map(|name| name.len() + SUBSCRIPTION_BYTES).sum();
        member.account_for(kind, member.client.subscription_bytes.get() - bytes);
        let total = &self.hub.subscriptions[kind as usize];
        total.set(total.get() - taken.len());
        let routes = &mut Arc::make_mut(&mut control.snapshot).routes;
        if taken.len() > 1 {
            routes.warm(taken.iter().map(|name| &**name));
        }
        for name in &taken {
            let remaining = routes.leave(kind, name, member.slot);
            if remaining == Remaining::Nobody && self.hub.upstream().is_some() && !is_reserved(name) {
                self.vacated.push((kind, name.clone()));
            }
        }
        self.changes += taken.len();
        taken
    }

    /// Ends up to `count` of a client's subscriptions, in silence.
    pub(super) fn drop_subscriptions(&mut self, id: ClientId, mut count: usize) {
        while count > 0 {
            // Several at a time, so that their waits for memory overlap.
            let step = count.min(WARMED_LOOKUPS);
            let last = |names: &mut NameSet| names.drain(names.len().saturating_sub(step)..).collect();
            let mut dropped = Kind::ALL.into_iter().map(|kind| self.remove(id, kind, last).len());
            let Some(dropped) = dropped.find(|&dropped| dropped > 0) else { return };
            count -= dropped;
            if self.is_due_for_a_break() {
                self.take_break();
            }
        }
    }

    /// Closes a client. Nothing that is published after this change counts or reaches it.
    pub fn close(&mut self, client: &Client, reason: CloseReason) {
        client.close(reason);
        off_worker_if_many(client.subscription_count(), || self.drop_subscriptions(client.id, usize::MAX));
    }

    /// Closes each client that has subscriptions and that `is_chosen` picks.
    pub fn close_subscribers(&mut self, reason: CloseReason, is_chosen: impl Fn(&Member) -> bool) {
        let members = self.control.members.values().filter(|member| member.client.subscription_count() > 0);
        let chosen: Vec<_> =
            members.filter(|member| is_chosen(member)).map(|member| Arc::clone(&member.client)).collect();
        // All are marked before the lock is first let go, so that none can act in between.
        chosen.iter().for_each(|client| client.close(reason));
        chosen.iter().for_each(|client| self.close(client, reason));
    }

    /// Gives up the slot of a connection that has no subscriptions left.
    pub(super) fn detach(&mut self, output: &Output) {
        let Some(member) = self.control.members.remove(&output.client.id) else { return };
        self.control.lane_members[member.slot.lane()] -= 1;
        self.entry.instruct(member.slot, Instruction::Detach);
    }

    /// Publishes as part of this change, as a mixed `EXEC` does.
    pub fn publish(&mut self, messages: &[Message<'_>]) -> Result<Counts, PublishError> {
        self.hub.publish_within(&self.control.snapshot, &mut self.entry, messages)
    }

    pub(super) fn seal(&mut self) {
        Arc::make_mut(&mut self.control.snapshot).is_sealed = true;
        self.changes += 1;
    }

    /// Puts the connection's replies into the entry, so that they take effect with it.
    pub fn add_replies(&mut self, output: &mut Output) {
        if let Some((slot, instruction)) = output.instruction() {
            self.entry.instruct(slot, instruction);
            output.handed_over();
        }
    }

    /// Call between the steps of a long change. Ends the entry if it is large enough.
    pub fn pace(&mut self, output: &mut Output) {
        if self.is_due_for_a_break() {
            self.add_replies(output);
            self.take_break();
        }
    }

    fn is_due_for_a_break(&self) -> bool {
        self.changes >= ENTRY_CHANGES_MAX && !self.is_atomic
    }

    fn take_break(&mut self) {
        self.append();
        self.hub.lanes.wake(std::mem::take(&mut self.lanes));
        if self.hub.control_waiters.load(Relaxed) > 0 {
            off_worker(|| MutexGuard::bump(&mut self.control));
        }
    }

    fn append(&mut self) {
        if self.entry.is_empty() && self.changes == 0 {
            return;
        }
        let created = self.entry.created;
        let mut entry = std::mem::replace(&mut self.entry, Entry::new(created));
        entry.add_bytes(std::mem::take(&mut self.changes) * CHANGE_BYTES);
        self.lanes.add(self.hub.log.append_change(Arc::clone(&self.control.snapshot), entry));
        if let Some(upstream) = self.hub.upstream() {
            self.vacated.drain(..).for_each(|(kind, name)| upstream.vacated(kind, &name));
        }
    }

    /// Appends the change and lets go of the lock. Returns the lanes to notify.
    #[must_use]
    pub fn finish(mut self) -> LaneSet {
        self.append();
        self.lanes
    }
}
