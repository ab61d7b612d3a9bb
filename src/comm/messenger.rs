//! Sends and receives of host buffers, with tags, any source, and lengths that only the sender knows.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::buffer::{Buffer, BufferMut, IntoBuffers, WithOutput};
use super::filter::Filter;
use super::pending::Pending;
use super::value::{self, Value};
use crate::runtime::anchored::Anchored;
use crate::runtime::messages::{Engine, Limits, Pattern, Started, Status, Transfer};
use crate::runtime::operation::Operation;
use crate::runtime::transfers;
use crate::types::element::Element;
use crate::types::error::{Error, Result};

/// A communicator's sends and receives of host buffers.
///
/// All these methods can be called on the [`Communicator`](crate::Communicator) itself. A messenger from
/// [`messenger`](crate::Communicator::messenger) can be cloned and used on any thread, even while the
/// communicator is in a collective.
///
/// A receive names a source or [`Any`](crate::Any), and a tag or `Any`. It gets the oldest message of that source with that
/// tag, and where several sources have one they take turns. A message that nobody has asked for holds up no other.
///
/// A send of up to 256 KiB does not wait for its receive, unless the receiver already buffers 4 MiB from this
/// rank. A longer one waits, and then goes straight to the receive's buffer.
///
/// ```
/// use ringfold::Any;
/// # let comm = ringfold::Communicator::from_env()?;
/// comm.send_message(&[1.0_f32, 2.0, 3.0], 0, 42)?;
/// if comm.rank() == 0 {
///     let mut room = [0.0_f32; 8];
///     for _ in 0..comm.size() {
///         let status = comm.receive_message(&mut room, Any, Any)?;
///         assert_eq!((status.tag, &room[..status.len]), (42, &[1.0, 2.0, 3.0][..]));
///     }
/// }
/// # Ok::<(), ringfold::Error>(())
/// ```
#[derive(Clone)]
pub struct Messenger(pub(super) Arc<Engine>);

impl Messenger {
    /// Runs one send or receive of a host buffer.
    #[inline(always)]
    pub fn transfer(&self, operation: Operation) -> Result<()> {
        let transfer = self.transfer_of(&operation)?;
        // SAFETY: `operation` borrows the buffer and the status until this returns, and its rank exists.
        unsafe { self.block_on(&transfer) }
    }

    /// Runs a group that holds only sends and receives of host buffers.
    pub(super) fn transfer_all(&self, operations: &[Operation]) -> Result<()> {
        let transfers = self.transfers_of(operations)?;
        // SAFETY: the operations borrow their buffers until this returns, and their ranks exist.
        unsafe { self.0.run(&transfers) }
    }

    /// # Safety
    /// As for [`Engine::start`], until this returns.
    #[inline(always)]
    unsafe fn block_on(&self, transfer: &Transfer) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match transfer {
                Transfer::Send(send) => self.0.send(send),
                Transfer::Receive(receive) => self.0.receive(receive),
            }
        }
    }

    /// Sends a buffer with a tag. [`send`](crate::Communicator::send) uses tag 0.
    #[inline]
    pub fn send_message<'a>(
        &self,
        buffer: impl IntoBuffers<'a>,
        to: usize,
        tag: u64,
    ) -> Result<()> {
        self.transfer(Operation::send(buffer, to).tagged(tag))
    }

    /// Receives a message into the start of `room`, and returns its source, tag and length.
    ///
    /// If the message is longer than `room`, that is an [`Error::Length`], and the message stays for another
    /// receive. If its elements have another type, the communicator ends with an [`Error::Mismatch`].
    #[inline]
    pub fn receive_message<'a>(
        &self,
        room: impl WithOutput<'a>,
        from: impl Filter<usize>,
        tag: impl Filter<u64>,
    ) -> Result<Status> {
        let mut status = Status::default();
        self.transfer(Operation::receive_message(
            room.into_buffers(),
            from,
            tag,
            &mut status,
        ))?;
        Ok(status)
    }

    /// [`receive_message`](Self::receive_message) into a vector, which takes on the message's length. That may be up
    /// to [`Config::message_limit`](crate::Config) bytes.
    pub fn receive_resizing<T: Element>(
        &self,
        vector: &mut Vec<T>,
        from: impl Filter<usize>,
        tag: impl Filter<u64>,
    ) -> Result<Status> {
        let mut status = Status::default();
        let transfer = transfers::resizing(vector, self.pattern(from, tag)?, &mut status);
        // SAFETY: the vector and the status are borrowed until this returns.
        unsafe { self.block_on(&transfer) }?;
        Ok(status)
    }

    /// Sends anything that serde can serialise.
    ///
    /// ```
    /// # let comm = ringfold::Communicator::from_env()?;
    /// # let peer = comm.rank();
    /// comm.send_value(&vec!["to".to_owned(), "do".to_owned()], peer, 1)?;
    /// let (words, status) = comm.receive_value::<Vec<String>>(ringfold::Any, 1)?;
    /// assert_eq!((words.concat(), status.source), ("todo".to_owned(), peer));
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn send_value<T: Value>(&self, value: &T, to: usize, tag: u64) -> Result<()> {
        let bytes = value::encode_with_type(value).map_err(|error| {
            Error::Invalid(format!(
                "send_value: could not serialise the value: {error}"
            ))
        })?;
        self.send_message(&bytes, to, tag)
    }

    /// Receives what [`send_value`](Self::send_value) sent. A value of another type is an error that leaves the
    /// communicator usable; its message is used up.
    pub fn receive_value<T: Value>(
        &self,
        from: impl Filter<usize>,
        tag: impl Filter<u64>,
    ) -> Result<(T, Status)> {
        let mut bytes = Vec::new();
        let status = self.receive_resizing(&mut bytes, from, tag)?;
        let value = value::decode_with_type(&bytes).ok_or_else(|| {
            Error::Invalid(format!(
                "receive_value: the message from rank {} with tag {} is not a value of type {}; the type must have \
                 the same name on both ranks, and must not need a self-describing format",
                status.source,
                status.tag,
                std::any::type_name::<T>()
            ))
        })?;
        Ok((value, status))
    }

    /// Waits until a matching message has come, and describes it without receiving it. A receive with the
    /// source and the tag of the result gets that message.
    pub fn probe(&self, from: impl Filter<usize>, tag: impl Filter<u64>) -> Result<Status> {
        let status = self.0.probe(self.pattern(from, tag)?, Limits::default())?;
        Ok(status.expect("a probe without limits ends with a message or an error"))
    }

    /// [`probe`](Self::probe), which returns `None` once `timeout` has passed. With zero it only looks.
    pub fn probe_within(
        &self,
        from: impl Filter<usize>,
        tag: impl Filter<u64>,
        timeout: Duration,
    ) -> Result<Option<Status>> {
        self.0
            .probe(self.pattern(from, tag)?, Limits::within(timeout))
    }

    /// [`send`](crate::Communicator::send) in the background. The handle gives the buffer back.
    ///
    /// Started sends and receives progress together, with each other and with whatever is called later. They are
    /// matched in the order in which they were called, started or not.
    pub fn start_send<B: Buffer + Send + 'static>(&self, buffer: B, to: usize) -> Pending<B> {
        self.start_send_message(buffer, to, 0)
    }

    /// [`receive`](crate::Communicator::receive) in the background, like [`start_send`](Self::start_send).
    pub fn start_receive<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        from: usize,
    ) -> Pending<B> {
        self.start_owning(buffer, |buffer| {
            Ok([self.transfer_of(&Operation::receive(buffer, from))?])
        })
    }

    /// [`send_message`](Self::send_message) in the background.
    pub fn start_send_message<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        to: usize,
        tag: u64,
    ) -> Pending<B> {
        self.start_owning(buffer, |buffer| {
            Ok([self.transfer_of(&Operation::send(&*buffer, to).tagged(tag))?])
        })
    }

    /// [`receive_message`](Self::receive_message) in the background.
    pub fn start_receive_message<B: BufferMut + Send + 'static>(
        &self,
        room: B,
        from: impl Filter<usize>,
        tag: impl Filter<u64>,
    ) -> Pending<(B, Status)> {
        self.start_owning((room, Status::default()), |(room, status)| {
            let operation = Operation::receive_message(room, from, tag, status);
            Ok([self.transfer_of(&operation)?])
        })
    }

    /// [`receive_resizing`](Self::receive_resizing) in the background.
    pub fn start_receive_resizing<T: Element>(
        &self,
        vector: Vec<T>,
        from: impl Filter<usize>,
        tag: impl Filter<u64>,
    ) -> Pending<(Vec<T>, Status)> {
        self.start_owning((vector, Status::default()), |(vector, status)| {
            let pattern = self.pattern(from, tag)?;
            Ok([transfers::resizing(vector, pattern, status)])
        })
    }

    /// A [group](crate::Communicator::group) of sends and receives in the background, like
    /// [`start_send`](Self::start_send). `buffers` is anything that owns their memory, and `transfers` lists them.
    ///
    /// ```
    /// # use ringfold::Operation;
    /// # let comm = ringfold::Communicator::from_env()?;
    /// let peer = comm.size() - 1 - comm.rank();
    /// let pending = comm.start_transfers((vec![7_u8; 100], vec![0_u8; 100]), |(ours, theirs)| {
    ///     vec![Operation::send(&*ours, peer), Operation::receive(theirs, peer)]
    /// });
    /// assert_eq!(pending.wait()?.1, [7; 100]);
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn start_transfers<B: Send + 'static>(
        &self,
        buffers: B,
        transfers: impl FnOnce(&mut B) -> Vec<Operation<'_>>,
    ) -> Pending<B> {
        self.start_owning(buffers, |buffers| self.transfers_of(transfers(buffers)))
    }

    /// Ends every started receive that has no message yet, with [`Error::Cancelled`]. Dropping the communicator
    /// does the same.
    pub fn cancel_receives(&self) {
        self.0.cancel_receives();
    }

    /// Starts the transfers that `list` gives. Their memory must be borrowed from `buffers`, or for ever.
    #[inline(always)]
    fn start_owning<B: Send + 'static, L: AsRef<[Transfer]>>(
        &self,
        buffers: B,
        list: impl FnOnce(&mut B) -> Result<L>,
    ) -> Pending<B> {
        let buffers = Anchored::new(buffers);
        // SAFETY: the handle touches `buffers` only when the engine has let go of the transfers, and keeps it or
        // gives it to the engine until then. `list` has checked the ranks.
        let started = unsafe {
            match &list(buffers.borrow()) {
                Ok(list) => self.0.start(list.as_ref()),
                Err(error) => Err(error.clone()),
            }
        };
        match started {
            Ok(started) => Pending::owning(started, buffers),
            Err(error) => Pending::refused(error),
        }
    }

    #[inline(always)]
    fn transfers_of<'a>(
        &self,
        operations: impl IntoIterator<Item = impl Borrow<Operation<'a>>>,
    ) -> Result<Transfers> {
        let mut transfers = Transfers::new();
        for operation in operations {
            transfers.push(self.transfer_of(operation.borrow())?);
        }
        Ok(transfers)
    }

    /// Checks an operation. If it is refused, a peer that waits for it is told why.
    #[inline(always)]
    fn transfer_of(&self, operation: &Operation) -> Result<Transfer> {
        let world = self.0.world();
        transfers::of(operation, world).map_err(|error| world.refused(error))
    }

    /// Starts operations on memory that the caller keeps borrowed.
    ///
    /// # Safety
    /// The operations' borrows last until the result's outcome has been taken, or the communicator has ended.
    pub(super) unsafe fn start_borrowing<'a>(
        &self,
        operations: impl IntoIterator<Item = Operation<'a>>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise, and the ranks have been checked.
        unsafe { self.0.start(&self.transfers_of(operations)?) }
    }

    fn pattern(&self, from: impl Filter<usize>, tag: impl Filter<u64>) -> Result<Pattern> {
        let pattern = Pattern {
            source: from.only(),
            tag: tag.only(),
        };
        transfers::check_rank(pattern.source, self.0.world())?;
        Ok(pattern)
    }
}

type Transfers = SmallVec<[Transfer; 4]>;

impl fmt::Debug for Messenger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messenger")
            .field("rank", &self.0.world().rank())
            .finish_non_exhaustive()
    }
}
