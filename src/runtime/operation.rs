//! A call as a value, before it has been checked. `comm` has its constructors.

use super::buffers::Buffers;
use crate::plan::Proof;
use crate::types::call::Collective;
use crate::types::element::Reduction;

/// A call that has not been made yet, for [`run`](crate::Communicator::run) or
/// [`group`](crate::Communicator::group).
///
/// Each constructor has the name, the arguments and the meaning of a method of [`Communicator`](crate::Communicator).
#[derive(Debug)]
#[must_use = "an operation does nothing until a communicator runs it"]
pub struct Operation<'a> {
    pub(crate) collective: Collective,
    pub(crate) buffers: Buffers<'a>,
    pub(crate) reduction: Option<Reduction>,
    pub(crate) partner: Partner,
    pub(crate) tag: u64,
    pub(crate) counts: Counts<'a>,
    pub(crate) proof: Option<&'a Proof>,
    #[cfg(feature = "cuda")]
    pub(crate) stream: Option<crate::cuda::Stream>,
}

/// The rank that a call names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Partner {
    Nobody,
    Root(usize),
    To(usize),
    From(usize),
    /// A receive of a message that may be shorter than its buffer.
    Matching {
        /// `None` for any.
        from: Option<usize>,
        any_tag: bool,
        /// The address of the `Status` to fill in, which the operation borrows.
        status: usize,
    },
}

impl Partner {
    #[inline(always)]
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Nobody => None,
            Self::Root(rank) | Self::To(rank) | Self::From(rank) => Some(rank),
            Self::Matching { from, .. } => from,
        }
    }
}

/// The lengths of the ranks' parts.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Counts<'a> {
    Even,
    Uneven(&'a [usize]),
    Exchanged {
        sent: &'a [usize],
        received: &'a [usize],
    },
}

impl Operation<'_> {
    /// Whether the message engine carries it out, and no plan: a send or a receive of one host buffer.
    #[inline(always)]
    pub(crate) fn is_message(&self) -> bool {
        self.collective == Collective::SendReceive
            && self.proof.is_none()
            && self.buffers.separate.is_none()
            && !self.buffers.touch_a_device()
    }
}
