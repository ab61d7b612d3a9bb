//! Calls on values that serde can serialise. They travel in postcard's format.

use std::sync::Arc;

use super::announced::{Limit, UNSERIALISABLE};
use super::label::{Label, RootSet};
use crate::algo::{self, Edge};
use crate::comm::communicator::Communicator;
use crate::comm::value::{self, Value};
use crate::control::World;
use crate::plan::job::{Job, OrderingQueue};
use crate::runtime::operation::Operation;
use crate::types::call::{Composite, Extent};
use crate::types::error::{Error, Result};

impl Communicator {
    /// Sets every rank's `value` to the root's: a string, a model, a table of settings.
    ///
    /// ```
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let mut name = if comm.rank() == 0 { "run 7".to_owned() } else { String::new() };
    /// comm.broadcast_value(&mut name, 0)?;
    /// assert_eq!(name, "run 7");
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn broadcast_value<T: Value>(&mut self, value: &mut T, root: usize) -> Result<()> {
        let composite = Composite::BroadcastValue;
        let _panic_guard = self.panic_guard();
        let label = label::<T>(composite, &self.root_set(composite, &[root])?);
        let bytes = if self.rank() == root {
            encode(value)
        } else {
            Some(Vec::new())
        };
        let len = self
            .announce(label, bytes.as_ref().map(Vec::len), 1)?
            .lengths[root];
        let mut bytes = bytes.unwrap_or_default();
        self.broadcast_announced(composite, &mut bytes, len, root)?;
        if self.rank() != root {
            *value = decode(composite, root, &bytes)?;
        }
        Ok(())
    }

    /// Every rank's value, in rank order.
    pub fn all_gather_values<T: Value>(&mut self, value: &T) -> Result<Vec<T>> {
        self.gather_values(value, self.everyone().ranks())
            .map(Option::unwrap_or_default)
    }

    /// [`all_gather_values`](Self::all_gather_values) on `roots`, and `None` on the other ranks.
    pub fn gather_values<T: Value>(
        &mut self,
        value: &T,
        roots: &[usize],
    ) -> Result<Option<Vec<T>>> {
        let composite = Composite::GatherValues;
        let _panic_guard = self.panic_guard();
        let root_set = self.root_set(composite, roots)?;
        let ours = encode(value);
        let mut all = Vec::new();
        let label = label::<T>(composite, &root_set);
        let lengths = self.announce_parts(label, ours.as_ref().map(Vec::len), 1)?;
        self.gather_announced(
            composite,
            &ours.unwrap_or_default(),
            &mut all,
            &lengths,
            &root_set,
        )?;
        let mut rest = &all[..];
        let next = |(rank, &len): (usize, &usize)| {
            decode(composite, rank, rest.split_off(..len).unwrap_or_default())
        };
        root_set
            .has(self.rank())
            .then(|| lengths.iter().enumerate().map(next).collect())
            .transpose()
    }

    /// The reduction of all ranks' values, which need have no fixed size: quantile sketches, vocabularies.
    ///
    /// `combine` must be associative. Its left operand always comes from lower ranks than its right, in
    /// the grouping of every other reduction: `((0+1)+(2+3))+((4+5)+6)`. The values meet in a binomial tree,
    /// so no rank takes in more than log₂ p of them.
    ///
    /// ```
    /// # use std::collections::BTreeSet;
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let seen = BTreeSet::from([format!("word {}", comm.rank())]);
    /// let vocabulary = comm.all_reduce_value(seen, |a, b| &a | &b)?;
    /// assert_eq!(vocabulary.len(), comm.size());
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn all_reduce_value<T: Value>(
        &mut self,
        value: T,
        combine: impl FnMut(T, T) -> T,
    ) -> Result<T> {
        let result = self.reduce_value(value, combine, self.everyone().ranks())?;
        Ok(result.expect("every rank is a root"))
    }

    /// [`all_reduce_value`](Self::all_reduce_value) on `roots`, and `None` on the other ranks.
    pub fn reduce_value<T: Value>(
        &mut self,
        value: T,
        mut combine: impl FnMut(T, T) -> T,
        roots: &[usize],
    ) -> Result<Option<T>> {
        let rank = self.rank();
        let _panic_guard = self.panic_guard();
        let root_set = self.root_set(REDUCE, roots)?;
        let limit = self
            .announce(label::<T>(REDUCE, &root_set), Some(0), 1)?
            .limit;

        // Up the tree. A failure travels in place of the value, so that it reaches every rank.
        let mut held = Some(Ok(value));
        for edge in algo::edges(rank, self.size()) {
            held = match (edge, held) {
                (Some(Edge::Parent(parent)), Some(ours)) => {
                    self.send_up(Message::of(ours, rank, limit), parent)?;
                    None
                }
                (Some(Edge::Child(child)), Some(ours)) => {
                    let theirs = self.receive_from_child(child, limit)?.open();
                    Some(ours.and_then(|ours| Ok(combine(ours, theirs?))))
                }
                (_, held) => {
                    self.send_up(Message::default(), rank)?;
                    held
                }
            };
        }

        // And back. Rank 0 reads the result from the same bytes as the others do.
        let mut message =
            held.map_or_else(Message::default, |result| Message::of(result, rank, limit));
        let label = Label::of(REDUCE);
        self.continue_within(label, Operation::broadcast(&mut message.header, 0))?;
        self.make_room(&mut message, limit)?;
        if root_set.ranks() != [0] {
            self.continue_within(label, Operation::broadcast(&mut message.bytes, 0))?;
        }
        message.admitted_len(limit)?;
        root_set
            .has(rank)
            .then(|| decode(REDUCE, 0, &message.bytes))
            .transpose()
    }

    /// This rank's part in a round of the tree, as a sender. A rank with no edge in the round passes itself as `to`,
    /// so that all ranks count the same collectives.
    fn send_up(&mut self, message: Message, to: usize) -> Result<()> {
        let (header, bytes) = if to == self.rank() {
            (&[][..], &[][..])
        } else {
            (&message.header[..], &message.bytes[..])
        };
        self.runtime
            .run_adjusted(Operation::send(header, to), among_collectives)?;
        self.runtime
            .run_adjusted(Operation::send(bytes, to), among_collectives)
    }

    fn receive_from_child(&mut self, from: usize, limit: Limit) -> Result<Message> {
        let mut message = Message::default();
        self.runtime.run_adjusted(
            Operation::receive(&mut message.header, from),
            among_collectives,
        )?;
        self.make_room(&mut message, limit)?;
        self.runtime.run_adjusted(
            Operation::receive(&mut message.bytes, from),
            among_collectives,
        )?;
        Ok(message)
    }

    fn make_room(&self, message: &mut Message, limit: Limit) -> Result<()> {
        let len = message.admitted_len(limit).unwrap_or(0);
        self.refit(&mut message.bytes, len)
    }

    fn panic_guard(&self) -> PanicGuard {
        PanicGuard((!std::thread::panicking()).then(|| Arc::clone(&self.runtime.world)))
    }
}

const REDUCE: Composite = Composite::ReduceValue;

/// Makes a send or receive this rank's part in a collective, in which several pairs transfer at once. It
/// then uses the collectives' queues, and cannot meet the caller's own sends.
fn among_collectives(job: &mut Job) {
    job.ordering_queue = OrderingQueue::Collective;
    job.call.extent = Extent::Pairwise;
    job.call.within = Some(REDUCE);
}

/// The rank that is to blame for a failure, and what it announces in place of a length that will do.
type Header = [u64; 2];

/// A partial result on its way. If its header is not admitted it has no bytes, and stands for that error.
#[derive(Default)]
struct Message {
    /// The rank that made it, and its length.
    header: Header,
    bytes: Vec<u8>,
}

impl Message {
    fn of<T: Value>(value: Result<T, Header>, rank: usize, limit: Limit) -> Self {
        let bytes = match value {
            Ok(value) => encode(&value),
            Err(header) => {
                return Self {
                    header,
                    bytes: Vec::new(),
                };
            }
        };
        let header = [
            rank as u64,
            bytes
                .as_ref()
                .map_or(UNSERIALISABLE, |bytes| bytes.len() as u64),
        ];
        let mut message = Self {
            header,
            bytes: Vec::new(),
        };
        if message.admitted_len(limit).is_ok() {
            message.bytes = bytes.unwrap_or_default();
        }
        message
    }

    /// Its length, or the error that it stands for.
    fn admitted_len(&self, limit: Limit) -> Result<usize> {
        match self.header {
            [rank, UNREADABLE] => Err(unreadable(REDUCE, rank as usize)),
            [rank, len] => limit.admit(REDUCE, rank as usize, len, 1),
        }
    }

    fn open<T: Value>(self) -> Result<T, Header> {
        match self.header {
            [rank, len] if len == self.bytes.len() as u64 => {
                decode(REDUCE, rank as usize, &self.bytes).map_err(|_| [rank, UNREADABLE])
            }
            failure => Err(failure),
        }
    }
}

/// Stands in a header in place of the length of a value that could not be deserialised.
const UNREADABLE: u64 = UNSERIALISABLE - 1;

/// Ends the world if the caller's code panics in the middle of a call, so that no rank waits for the rest.
struct PanicGuard(Option<Arc<World>>);

impl Drop for PanicGuard {
    fn drop(&mut self) {
        if let Some(world) = self.0.as_ref().filter(|_| std::thread::panicking()) {
            world.fail(Error::Lost {
                rank: world.rank(),
                cause: "it panicked during a call".into(),
            });
        }
    }
}

/// The bytes do not say what type they are, so the signature does.
fn label<T>(composite: Composite, ranks: &RootSet) -> Label {
    Label::of(composite).agreeing_on((String::from_iter(value::type_name::<T>()), ranks))
}

fn encode(value: &impl Value) -> Option<Vec<u8>> {
    postcard::to_stdvec(value)
        .inspect_err(|error| tracing::warn!(%error, "could not serialise a value"))
        .ok()
}

fn decode<T: Value>(composite: Composite, from: usize, bytes: &[u8]) -> Result<T> {
    value::decode(bytes).ok_or_else(|| unreadable(composite, from))
}

fn unreadable(composite: Composite, from: usize) -> Error {
    Error::Invalid(format!(
        "{composite}: the value from rank {from} could not be deserialised; its type must be the same on every \
         rank, and must not need a self-describing format"
    ))
}
