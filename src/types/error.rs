//! The one error type.

use serde::{Deserialize, Serialize};

use super::call::{Call, Collective};
use super::cause::{CudaError, CudaErrorKind, SystemError};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and on which rank.
///
/// An error in a call's own arguments is found before anything is sent and leaves the communicator
/// usable. Any later error ends the communicator on every rank: each pending and later call returns it.
/// The one exception is that after [`Lost`](Self::Lost), the messages of departed ranks can still be received.
/// [`is_fatal`](Self::is_fatal) tells the two apart.
///
/// `Debug` prints the same message as `Display`, so a `main` that returns the error is readable.
#[derive(Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a setting makes no sense.
    #[error("{0}")]
    Invalid(String),

    /// A buffer or a list has the wrong length.
    #[error("{what} has {actual} elements, but {expected} are needed")]
    Length {
        /// The buffer or list.
        what: String,
        /// The length that the call needs.
        expected: usize,
        /// The length that it has.
        actual: usize,
    },

    /// Two ranks made different calls, or a receive does not fit the message that it matched.
    #[error("{}", describe_mismatch(*sequence, (*rank, ours), (*peer, theirs)))]
    Mismatch {
        /// The call's number, from 0: among collectives, or among the sends from one rank to another.
        sequence: u64,
        /// The rank that noticed. Of a send and a receive, it is the receiver.
        rank: usize,
        /// Its call.
        ours: Box<Call>,
        /// The other rank.
        peer: usize,
        /// The other rank's call.
        theirs: Box<Call>,
    },

    /// Two ranks disagree in some other way: on a length, a setting, or what comes next.
    #[error("rank {rank} and rank {peer} disagree: {detail}")]
    Disagreement {
        /// The rank that noticed.
        rank: usize,
        /// The other rank.
        peer: usize,
        /// What each holds.
        detail: String,
    },

    /// A rank died, left, or can no longer be reached.
    #[error("rank {rank} is lost: {cause}")]
    Lost {
        /// The rank that is gone.
        rank: usize,
        /// How that showed.
        cause: String,
    },

    /// Bytes were changed on their way between two ranks. No call has returned them as a result.
    #[error(
        "the link from rank {peer} to rank {rank} damaged its data: {detail}; suspect the network cards, \
         cables, switches and firewalls between them"
    )]
    Damaged {
        /// The rank that received the bytes.
        rank: usize,
        /// The rank that sent them.
        peer: usize,
        /// The addresses, and the check that failed.
        detail: String,
    },

    /// The connection between two ranks was reset or stopped carrying packets, though both are alive.
    #[error(
        "the link between rank {rank} and rank {peer} is broken, though both are alive: {detail}; suspect \
         a firewall or a route between them"
    )]
    Disconnected {
        /// The rank that noticed.
        rank: usize,
        /// The other rank.
        peer: usize,
        /// How it showed.
        detail: String,
    },

    /// A rank is alive but made no progress for the whole timeout.
    #[error("timed out waiting for rank {rank}: {detail}")]
    Timeout {
        /// The rank that holds the others up.
        rank: usize,
        /// What it was expected to do, and what it did last.
        detail: String,
    },

    /// A rank aborted the communicator.
    #[error("rank {rank} aborted the communicator")]
    Aborted {
        /// The rank that did.
        rank: usize,
    },

    /// The ranks could not form a world.
    #[error("could not join: {0}")]
    Join(String),

    /// The operating system refused something.
    #[error(transparent)]
    System(SystemError),

    /// CUDA is missing, or reported an error.
    #[error(transparent)]
    Cuda(CudaError),

    /// A rank found a wrong argument when a call was already under way, so the communicator has ended.
    #[error("on rank {rank}: {source}")]
    Failed {
        /// The rank that found it.
        rank: usize,
        /// What was wrong.
        source: Box<Error>,
    },

    /// A started receive was cancelled before it had a message, as when its communicator is dropped.
    #[error("the receive was cancelled before a message came")]
    Cancelled,

    /// A rank left without receiving messages that had been sent to it. Only
    /// [`close`](crate::Communicator::close) returns this.
    #[error("{}", describe_unreceived(*sender, *receiver, *count, *first_tag))]
    Unreceived {
        /// The rank that sent them.
        sender: usize,
        /// The rank that did not receive them.
        receiver: usize,
        /// How many there are.
        count: u64,
        /// The tag of the oldest. Only the receiver knows it.
        first_tag: Option<u64>,
    },
}

fn describe_unreceived(sender: usize, receiver: usize, count: u64, tag: Option<u64>) -> String {
    let messages = match count {
        1 => "a message".to_owned(),
        _ => format!("{count} messages"),
    };
    let which = if count == 1 { "" } else { ", the first" };
    let tag = tag.map_or(String::new(), |tag| format!("{which} with tag {tag}"));
    format!("rank {receiver} left without receiving {messages} from rank {sender}{tag}")
}

fn describe_mismatch(
    sequence: u64,
    (rank, ours): (usize, &Call),
    (peer, theirs): (usize, &Call),
) -> String {
    let is_transfer =
        |call: &Call| call.collective == Collective::SendReceive && call.within.is_none();
    let our_text = ours.beside(theirs);
    let their_text = theirs.beside(ours);
    if is_transfer(ours) && is_transfer(theirs) {
        return format!(
            "message #{sequence} from rank {peer} to rank {rank} does not fit its receive: rank {peer} sent it by \
             {their_text}, but rank {rank} received it by {our_text}"
        );
    }
    format!(
        "call #{sequence} differs between ranks: rank {rank} called {our_text}, but rank {peer} called \
         {their_text}; every rank must make the same calls in the same order"
    )
}

impl Error {
    /// Whether the communicator has ended. If not, the call was refused before anything was sent, and the
    /// communicator can still be used.
    pub fn is_fatal(&self) -> bool {
        match self {
            Self::Invalid(_) | Self::Length { .. } | Self::Cancelled => false,
            Self::System(error) => error.failed_rank.is_some(),
            Self::Cuda(error) => error.failed_rank.is_some(),
            _ => true,
        }
    }

    /// Whether the ranks made different calls: this is a [`Mismatch`](Self::Mismatch) or a
    /// [`Disagreement`](Self::Disagreement). Calls that have already returned may then have given wrong results.
    pub fn is_mismatch(&self) -> bool {
        matches!(self, Self::Mismatch { .. } | Self::Disagreement { .. })
    }

    /// The same error, marked as the one with which `rank` ends its communicator.
    pub(crate) fn into_fatal(mut self, rank: usize) -> Self {
        match &mut self {
            Self::Invalid(_) | Self::Length { .. } | Self::Cancelled => {
                let source = Box::new(self);
                return Self::Failed { rank, source };
            }
            Self::System(error) => _ = error.failed_rank.get_or_insert(rank),
            Self::Cuda(error) => _ = error.failed_rank.get_or_insert(rank),
            _ => {}
        }
        self
    }

    /// The error as a join returns it. No communicator exists yet, so a wrong setting is just `Invalid`.
    pub(crate) fn while_joining(self) -> Self {
        match self {
            Self::Failed { .. } => Self::Invalid(self.to_string()),
            other => other,
        }
    }

    /// For `map_err`: an operating system error, with what we were trying to do.
    pub(crate) fn system(doing: &str) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::System(SystemError::new(doing, error))
    }

    pub(crate) fn cuda(kind: CudaErrorKind, code: Option<u32>, message: impl Into<String>) -> Self {
        Self::Cuda(CudaError::new(kind, code, message))
    }

    /// Appends `note` to the message of a CUDA error, which keeps its kind and its code.
    #[cfg(feature = "cuda")]
    pub(crate) fn with_cuda_note(mut self, note: &str) -> Self {
        if let Self::Cuda(error) = &mut self {
            error.message += note;
        }
        self
    }
}

impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn an_error_is_fatal_once_it_has_ended_a_communicator() {
        let refused = Error::system("open a socket")(io::ErrorKind::OutOfMemory.into());
        let no_memory = Error::cuda(CudaErrorKind::Driver, Some(2), "out of memory");
        for error in [Error::Invalid("no such root".into()), refused, no_memory] {
            let fatal = error.clone().into_fatal(3);
            assert!(!error.is_fatal() && fatal.is_fatal(), "{error}");
            assert_eq!(format!("{fatal:?}"), format!("on rank 3: {error}"));
            assert_eq!(fatal.clone().into_fatal(5), fatal);
        }
    }

    #[test]
    fn a_system_error_keeps_its_source_and_its_message_travels() {
        let error = Error::system("open a socket")(io::ErrorKind::OutOfMemory.into());
        let source = error.source().and_then(|it| it.downcast_ref::<io::Error>());
        assert_eq!(
            source.map(io::Error::kind),
            Some(io::ErrorKind::OutOfMemory)
        );
        let sent = postcard::to_stdvec(&error).unwrap();
        assert_eq!(postcard::from_bytes::<Error>(&sent).unwrap(), error);
    }
}
