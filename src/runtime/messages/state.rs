//! All that the engine's lock protects: the started transfers, the queues of matching, and the peers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;

use slab::Slab;

use super::frame::credit_bound;
use super::matching::{Message, Posted, Unexpected};
use super::peer::Peer;
use super::ranges::Ranges;
use super::transfer::{Transfer, TransferId};
use crate::control::World;
use crate::plan::job::{Job, OrderingQueue};
use crate::timeline::Span;
use crate::types::error::{Error, Result};

/// Keeps the buffers of a transfer alive after its handle has been dropped.
pub(crate) type Owner = Arc<dyn Send + Sync>;

/// The next number in the order in which work finishes in this process. `wait_any` prefers the lowest.
pub(crate) fn next_finish_order() -> u64 {
    static FINISHED: AtomicU64 = AtomicU64::new(0);
    FINISHED.fetch_add(1, Relaxed)
}

/// A transfer that has been started, and whose outcome has not been taken.
pub(super) struct Entry {
    pub serial: u64,
    pub transfer: Transfer,
    /// For a receive, the message that it has matched and the address to which the payload goes.
    pub matched: Option<(Message, usize)>,
    /// For a send, whether it waits for an `Accept`.
    pub is_announced: bool,
    pub outcome: Option<Outcome>,
    pub finish_order: u64,
    extras: Option<Box<Extras>>,
}

/// What few transfers need. It is kept apart, so that the others are cheap to start and to end.
#[derive(Default)]
pub(super) struct Extras {
    /// For a send whose buffer a receive overwrites, the copy that is sent instead.
    pub copy: Option<Vec<u8>>,
    /// Set when the handle is gone. The entry is then removed as soon as the transfer ends.
    pub owner: Option<Owner>,
    waker: Option<Waker>,
    span: Option<Box<Span>>,
}

impl Entry {
    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn copy(&self) -> Option<&[u8]> {
        self.extras.as_ref()?.copy.as_deref()
    }
}

pub(super) enum Outcome {
    Done,
    Failed(Box<Error>),
    /// The receive's message can no longer come, because this rank is gone. That ends the communicator
    /// only if the caller asks for the outcome.
    SourceGone(usize),
}

pub(super) struct State {
    pub world: Arc<World>,
    pub slot_bytes: usize,
    pub is_traced: bool,
    /// Whether this machine has a core for each rank, so that spinning delays nobody.
    pub has_own_core: bool,
    /// The credit that each sender has with each receiver.
    pub credit_bound: u32,
    /// Empty until the first message call.
    pub peers: Vec<Peer>,
    /// The ranks that may have something to read or write, in order. This rank is one of them.
    pub active: Vec<usize>,
    /// How many other ranks are gone.
    pub gone: usize,
    pub entries: Slab<Entry>,
    started: u64,
    pub unfinished: usize,
    /// Counts what a thread must not sleep past: transfers that finish, and links that open or close.
    pub changes: u64,
    pub posted: Posted,
    pub unexpected: Unexpected,
    /// Where a receive from any source begins to look: after the source that was served last.
    pub next_source: usize,
    /// The buffers that came as raw addresses: of unfinished sends, and of receives not known to be done.
    pub send_ranges: Ranges,
    pub receive_ranges: Ranges,
    /// How many entries have a waker.
    pub awaited: usize,
    /// Wakers to call and owners to drop. That may run the user's code, so it waits until the lock is free.
    pub to_wake: Vec<Waker>,
    pub to_drop: Vec<Owner>,
    /// Whether anything has happened that a sleeping thread should look at.
    pub needs_wakeup: bool,
    /// The error that ended all transfers, once one has.
    pub ending: Option<Error>,
    /// Whether the failure of a send without a handle has been warned of.
    pub has_warned: bool,
}

impl State {
    pub fn new(world: Arc<World>, slot_bytes: usize) -> Self {
        Self {
            slot_bytes,
            is_traced: world.config().trace.is_some(),
            has_own_core: world.occupancy().cores() > 0,
            credit_bound: credit_bound(world.size()),
            peers: Vec::new(),
            active: vec![world.rank()],
            gone: 0,
            entries: Slab::new(),
            started: 0,
            unfinished: 0,
            changes: 0,
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            next_source: 0,
            send_ranges: Ranges::default(),
            receive_ranges: Ranges::default(),
            awaited: 0,
            to_wake: Vec::new(),
            to_drop: Vec::new(),
            needs_wakeup: false,
            ending: None,
            has_warned: false,
            world,
        }
    }

    /// Makes the peers, unless an earlier call has.
    pub fn make_peers(&mut self) {
        self.peers.resize_with(self.world.size(), Peer::default);
    }

    #[inline(always)]
    pub fn insert(&mut self, transfer: &Transfer) -> TransferId {
        self.started += 1;
        self.unfinished += 1;
        let serial = self.started;
        let index = self.entries.insert(Entry {
            serial,
            transfer: *transfer,
            matched: None,
            is_announced: false,
            outcome: None,
            finish_order: 0,
            extras: None,
        });
        let id = TransferId { serial, index };
        if let Some(range) = transfer.shared_range() {
            self.ranges_of(transfer).insert(range, id);
        }
        id
    }

    /// The entry of a transfer that is unfinished, or whose outcome has not been taken.
    #[inline]
    pub fn get(&mut self, id: TransferId) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(id.index)?;
        (entry.serial == id.serial).then_some(entry)
    }

    /// The entry of a transfer that is in one of the engine's queues.
    #[inline]
    pub fn entry(&mut self, id: TransferId) -> &mut Entry {
        &mut self.entries[id.index]
    }

    #[inline]
    pub fn is_finished(&mut self, id: TransferId) -> bool {
        self.get(id).is_none_or(|entry| entry.outcome.is_some())
    }

    fn ranges_of(&mut self, transfer: &Transfer) -> &mut Ranges {
        match transfer {
            Transfer::Send(_) => &mut self.send_ranges,
            Transfer::Receive(_) => &mut self.receive_ranges,
        }
    }

    /// Lets other transfers use this one's buffer.
    #[inline(always)]
    pub fn release_range(&mut self, id: TransferId) {
        if !(self.send_ranges.is_empty() && self.receive_ranges.is_empty()) {
            self.remove_range(id);
        }
    }

    fn remove_range(&mut self, id: TransferId) {
        if let Some(&mut Entry { transfer, .. }) = self.get(id)
            && let Some(range) = transfer.shared_range()
        {
            self.ranges_of(&transfer).remove(range, id);
        }
    }

    /// Ends a transfer that is in none of the engine's queues any more.
    #[inline(always)]
    pub fn finish(&mut self, id: TransferId, outcome: Outcome) {
        self.unfinished -= 1;
        self.changes += 1;
        self.needs_wakeup = true;
        let entry = self.entry(id);
        entry.outcome = Some(outcome);
        entry.finish_order = next_finish_order();
        let extras = entry.extras.take();
        if matches!(entry.transfer, Transfer::Send(_)) {
            self.release_range(id);
        }
        if let Some(extras) = extras {
            self.finish_extras(id, *extras);
        }
    }

    #[inline(never)]
    fn finish_extras(&mut self, id: TransferId, extras: Extras) {
        if let Some(waker) = extras.waker {
            self.awaited -= 1;
            self.to_wake.push(waker);
        }
        if let Some(owner) = extras.owner {
            self.remove_detached(id);
            self.to_drop.push(owner);
        }
    }

    /// [`finish`](Self::finish) with an error.
    #[cold]
    pub fn finish_with(&mut self, id: TransferId, error: Error) {
        self.finish(id, Outcome::Failed(Box::new(error)));
    }

    /// Forgets a finished transfer.
    #[inline(always)]
    pub fn remove(&mut self, id: TransferId) -> Option<Outcome> {
        let outcome = self.get(id)?.outcome.take();
        self.release_range(id);
        self.entries.remove(id.index);
        outcome
    }

    /// Forgets finished transfers, and returns the first error among them.
    #[inline(always)]
    pub fn take_outcomes(&mut self, ids: &[TransferId]) -> Result<()> {
        let mut first_error = None;
        for &id in ids {
            match self.remove(id) {
                Some(Outcome::Failed(error)) => first_error = first_error.or(Some(error)),
                Some(Outcome::SourceGone(source)) => first_error = Some(self.lose(source).into()),
                Some(Outcome::Done) | None => {}
            }
        }
        first_error.map_or(Ok(()), |error| Err(*error))
    }

    /// Has `waker` called when an unfinished transfer ends, and returns the one that it replaces.
    pub fn set_waker(&mut self, id: TransferId, waker: Option<Waker>) -> Option<Waker> {
        self.awaited += usize::from(waker.is_some());
        let old = std::mem::replace(&mut self.entry(id).extras().waker, waker);
        self.awaited -= usize::from(old.is_some());
        old
    }

    /// Ends the communicator, and with it every transfer. Returns the communicator's first error.
    #[cold]
    pub fn fail(&mut self, error: Error) -> Error {
        let error = self.world.fail(error);
        self.end_all(&error);
        error
    }

    /// Ends every transfer if the communicator has ended, and returns its error.
    #[inline]
    pub fn check(&mut self) -> Result<()> {
        self.world
            .check()
            .inspect_err(|error| self.end_all(error))?;
        if self.has_ended() {
            return Err(closed());
        }
        Ok(())
    }

    /// Ends every transfer with `error`. No link is polled afterwards.
    #[cold]
    pub fn end_all(&mut self, error: &Error) {
        self.active.clear();
        self.ending.get_or_insert_with(|| error.clone());
        self.posted = Posted::default();
        self.peers.iter_mut().for_each(|peer| peer.filling.clear());
        for id in self.unfinished_ids() {
            // What a departed rank has sent stays readable, so a message that has partly arrived is kept.
            let matched = self.entry(id).matched.take();
            if let (Some((message, address)), Error::Lost { .. }) = (matched, error) {
                // SAFETY: the room of an unfinished receive is the engine's, and holds the whole message.
                unsafe { self.give_back(message, address) };
            }
            self.finish_with(id, error.clone());
        }
    }

    pub fn unfinished_ids(&self) -> Vec<TransferId> {
        let entries = self.entries.iter();
        let unfinished = entries.filter(|(_, entry)| entry.outcome.is_none());
        let id = |(index, entry): (usize, &Entry)| TransferId {
            serial: entry.serial,
            index,
        };
        unfinished.map(id).collect()
    }

    /// Whether [`end_all`](Self::end_all) has been called. The peers' queues are stale then.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.active.is_empty()
    }

    /// Shows a transfer on the timeline from now until it ends.
    #[cold]
    pub fn trace(&mut self, id: TransferId, peer: usize) {
        let transfer = self.entry(id).transfer;
        let mut job = Job::blank();
        job.call = transfer.envelope().call();
        let link = &self.peers[peer];
        if let Transfer::Send(_) = transfer {
            job.ordering_queue = OrderingQueue::Send(peer);
            job.number.sequence = link.sent + link.queued.len() as u64;
        } else {
            job.ordering_queue = OrderingQueue::Receive(peer);
            job.number.sequence = link.received;
        }
        self.entry(id).extras().span = self.world.trace(&job);
    }
}

#[cold]
pub(super) fn closed() -> Error {
    Error::Invalid("the communicator is closed".into())
}

#[cold]
pub(super) fn nothing_from_itself(rank: usize) -> Error {
    Error::Invalid(format!(
        "rank {rank} would wait for a message from itself that it has not sent; send first, or put the send and \
         its receive in the same group"
    ))
}
