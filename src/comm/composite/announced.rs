//! Calls on buffers whose lengths only their owners know. The ranks first announce them.

use super::label::{Label, RootSet};
use crate::comm::buffer::sealed::Internal;
use crate::comm::buffer::{Buffer, BufferMut};
use crate::comm::communicator::Communicator;
use crate::runtime::buffers::{Buffers, View};
use crate::runtime::operation::Operation;
use crate::types::call::Composite;
use crate::types::element::Element;
use crate::types::error::{Error, Result};

/// A buffer that a call can give the length it needs: a `Vec`, or cudarc's `CudaSlice`.
pub trait Resizable: BufferMut {
    /// Makes it `len` elements long. What they hold is unspecified.
    #[doc(hidden)]
    fn refit(&mut self, len: usize) -> Result<()>;
}

impl<T: Element> Resizable for Vec<T> {
    fn refit(&mut self, len: usize) -> Result<()> {
        crate::runtime::buffers::resize(self, len).map_err(|error| {
            Error::System(format!("could not allocate {len} × {}: {error}", T::FORMAT).into())
        })
    }
}

impl Communicator {
    /// Sets `output` to all ranks' inputs, end to end in rank order, and returns their lengths. No rank
    /// needs to know another's length; together they may be up to [`Config::message_limit`](crate::Config) bytes.
    ///
    /// ```
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let ours = vec![0.5_f32; 3 + comm.rank()];
    /// let mut all = Vec::new();
    /// let lengths = comm.all_concatenate(&ours, &mut all)?;
    /// assert_eq!(all.len(), lengths.iter().sum::<usize>());
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn all_concatenate<A: Buffer + ?Sized>(
        &mut self,
        input: &A,
        output: &mut impl Resizable<Element = A::Element>,
    ) -> Result<Vec<usize>> {
        self.concatenate(input, output, self.everyone().ranks())
    }

    /// [`all_concatenate`](Self::all_concatenate), but only the outputs of `roots` change. Every rank
    /// gets the lengths.
    pub fn concatenate<A: Buffer + ?Sized>(
        &mut self,
        input: &A,
        output: &mut impl Resizable<Element = A::Element>,
        roots: &[usize],
    ) -> Result<Vec<usize>> {
        let composite = Composite::Concatenate;
        let root_set = self.root_set(composite, roots)?;
        let view = input.view(Internal);
        let len = view.len;
        let format = view.format;
        let memory = view.memory;
        if root_set.has(self.rank()) {
            self.check_output(composite, &view, output)?;
        }
        self.check_reach(input)?;
        let label = Label::of(composite).agreeing_on((format, memory, &root_set));
        let lengths = self.announce_parts(label, Some(len), format.size())?;
        self.gather_announced(composite, input, output, &lengths, &root_set)?;
        Ok(lengths)
    }

    /// [`broadcast`](Self::broadcast) in place, where only the root knows the length: the other ranks'
    /// buffers take it on. It may be up to [`Config::message_limit`](crate::Config) bytes.
    pub fn broadcast_resizing(&mut self, buffer: &mut impl Resizable, root: usize) -> Result<()> {
        let composite = Composite::BroadcastResizing;
        let root_only = self.root_set(composite, &[root])?;
        let view = buffer.view(Internal);
        let len = if self.rank() == root { view.len } else { 0 };
        let format = view.format;
        self.check_reach(buffer)?;
        let label = Label::of(composite).agreeing_on((format, view.memory, root_only));
        let len = self.announce(label, Some(len), format.size())?.lengths[root];
        self.broadcast_announced(composite, buffer, len, root)
    }

    /// An [uneven all-to-all](Self::all_to_all_uneven) in which a rank knows only what it sends: `sent[r]` elements
    /// to rank `r`. It sets `output` to all that it receives, in rank order, and returns those parts' lengths.
    /// Each rank may receive up to [`Config::message_limit`](crate::Config) bytes.
    ///
    /// ```
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let sent = Vec::from_iter(1..=comm.size()); // Rank r is sent r + 1 elements.
    /// let input = vec![7_u8; sent.iter().sum()];
    /// let mut output = Vec::new();
    /// let received = comm.all_to_all_resizing(&input, &sent, &mut output)?;
    /// assert_eq!(received, vec![comm.rank() + 1; comm.size()]);
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn all_to_all_resizing<A: Buffer + ?Sized>(
        &mut self,
        input: &A,
        sent: &[usize],
        output: &mut impl Resizable<Element = A::Element>,
    ) -> Result<Vec<usize>> {
        let composite = Composite::AllToAllResizing;
        let view = input.view(Internal);
        let lengths = [
            ("list of counts", self.size(), sent.len()),
            ("input", total(sent), view.len),
        ];
        if let Some((name, expected, actual)) = lengths.into_iter().find(|it| it.1 != it.2) {
            let what = format!("{composite}: the {name}");
            return Err(Error::Length {
                what,
                expected,
                actual,
            });
        }
        self.check_output(composite, &view, output)?;
        self.check_reach(input)?;

        let label = Label::of(composite).agreeing_on((view.format, view.memory));
        let counts = Vec::from_iter(sent.iter().map(|&count| count as u64));
        let mut received = vec![0_u64; self.size()];
        self.run_within(label, Operation::all_to_all((&counts, &mut received)))?;
        let received = Vec::from_iter(
            received
                .into_iter()
                .map(|it| it.try_into().unwrap_or(usize::MAX)),
        );
        let len = total(&received).min(isize::MAX as usize);
        self.announce(label, Some(len), view.format.size())?;
        self.refit(output, len)?;
        let exchange = Operation::all_to_all_uneven((input, output), sent, &received);
        self.continue_within(Label::of(composite), exchange)?;
        Ok(received)
    }

    /// Refuses an output that is not in the same memory as the input.
    fn check_output(&self, composite: Composite, input: &View, output: &impl Buffer) -> Result<()> {
        if output.view(Internal).memory != input.memory {
            return Err(Error::Invalid(format!(
                "{composite}: the input is in {} memory, but the output is not",
                input.memory
            )));
        }
        self.check_reach(output)
    }

    /// Refuses a buffer on a GPU that is not this communicator's, before anything is announced.
    fn check_reach(&self, buffer: &(impl Buffer + ?Sized)) -> Result<()> {
        // SAFETY: the scope is dropped at once, while the buffer is borrowed.
        unsafe {
            self.runtime
                .gpu
                .scope(&[Buffers::new(Some(buffer.view(Internal)), None)])
        }
        .map(drop)
    }

    /// Tells every rank how many elements of `size` bytes each has; `None` stands for a value that could not
    /// be serialised. All ranks judge the same announcements, so an error leaves them in step.
    pub(crate) fn announce(
        &mut self,
        label: Label,
        len: Option<usize>,
        size: usize,
    ) -> Result<Announced> {
        let ours = [
            len.map_or(UNSERIALISABLE, |len| len as u64),
            self.config().message_limit as u64,
        ];
        let mut all = vec![[0_u64; 2]; self.size()];
        self.run_within(
            label,
            Operation::all_gather((&ours, all.as_flattened_mut())),
        )?;
        let limits = all
            .iter()
            .enumerate()
            .map(|(rank, &[_, bytes])| Limit { bytes, rank });
        let limit = limits.min().expect("a communicator has a rank");
        let admit =
            |(rank, &[len, _]): (usize, &[u64; 2])| limit.admit(label.composite, rank, len, size);
        Ok(Announced {
            lengths: all.iter().enumerate().map(admit).collect::<Result<_>>()?,
            limit,
        })
    }

    /// [`announce`](Self::announce) for parts that one buffer will hold, so that their total must be within the limit.
    pub(crate) fn announce_parts(
        &mut self,
        label: Label,
        len: Option<usize>,
        size: usize,
    ) -> Result<Vec<usize>> {
        let Announced { lengths, limit } = self.announce(label, len, size)?;
        let bytes = total(&lengths).saturating_mul(size) as u64;
        if bytes > limit.bytes {
            return Err(limit.refusal(label.composite, "the ranks together announce", bytes));
        }
        Ok(lengths)
    }

    pub(crate) fn gather_announced<A: Buffer + ?Sized>(
        &mut self,
        composite: Composite,
        input: &A,
        output: &mut impl Resizable<Element = A::Element>,
        lengths: &[usize],
        root_set: &RootSet,
    ) -> Result<()> {
        let label = Label::of(composite);
        if root_set.has(self.rank()) {
            self.refit(output, total(lengths))?;
        }
        if root_set.ranks().len() == self.size() {
            return self.continue_within(
                label,
                Operation::all_gather_uneven((input, output), lengths),
            );
        }
        root_set.ranks().iter().try_for_each(|&root| {
            let output = (root == self.rank()).then_some(&mut *output);
            self.continue_within(
                label,
                Operation::gather_uneven((input, output), lengths, root),
            )
        })
    }

    pub(crate) fn broadcast_announced(
        &mut self,
        composite: Composite,
        buffer: &mut impl Resizable,
        len: usize,
        root: usize,
    ) -> Result<()> {
        if self.rank() != root {
            self.refit(buffer, len)?;
        }
        self.continue_within(Label::of(composite), Operation::broadcast(buffer, root))
    }

    /// A rank that is out of memory cannot do its part, so that ends the communicator.
    pub(crate) fn refit(&self, buffer: &mut impl Resizable, len: usize) -> Result<()> {
        buffer
            .refit(len)
            .map_err(|error| self.runtime.world.fail(error))
    }
}

/// Announced in place of a length.
pub(crate) const UNSERIALISABLE: u64 = u64::MAX;

pub(crate) struct Announced {
    pub lengths: Vec<usize>,
    pub limit: Limit,
}

/// The lowest of the ranks' message limits, and whose it is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Limit {
    bytes: u64,
    rank: usize,
}

impl Limit {
    /// The `len` elements of `size` bytes that `rank` announces, if there may be that many.
    pub fn admit(self, composite: Composite, rank: usize, len: u64, size: usize) -> Result<usize> {
        let bytes = len.saturating_mul(size as u64);
        match len {
            UNSERIALISABLE => Err(Error::Invalid(format!(
                "{composite}: rank {rank} could not serialise its value"
            ))),
            _ if bytes > self.bytes => {
                Err(self.refusal(composite, &format!("rank {rank} announces"), bytes))
            }
            _ => Ok(len as usize),
        }
    }

    fn refusal(self, composite: Composite, who_announces: &str, bytes: u64) -> Error {
        Error::Invalid(format!(
            "{composite}: {who_announces} {bytes} bytes, but rank {} accepts at most {}; raise \
             RINGFOLD_MESSAGE_LIMIT on every rank",
            self.rank, self.bytes
        ))
    }
}

fn total(lengths: &[usize]) -> usize {
    lengths
        .iter()
        .fold(0, |total, &len| len.saturating_add(total))
}
