//! Operations: calls as values, and the one list from which both they and the communicator's methods come.

use super::{Buffers, Communicator, IntoBuffers};
use crate::plan::Proof;
use crate::types::call::Collective::{self, *};
use crate::types::element::{Reducer, Reduction};
use crate::types::error::Result;

/// A call that has not been made yet, for [`Communicator::run`] or [`Communicator::group`].
///
/// Each constructor has the name, the arguments and the meaning of a method of [`Communicator`].
#[derive(Debug)]
#[must_use = "an operation does nothing until a communicator runs it"]
pub struct Operation<'a> {
    pub(crate) collective: Collective,
    pub(crate) buffers: Buffers<'a>,
    pub(crate) reduction: Option<Reduction>,
    pub(crate) partner: Partner,
    pub(crate) tag: u16,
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

impl<'a> Operation<'a> {
    /// Runs plans of your own in place of the selector's choice. Every rank must do so, with the same plans:
    /// ranks whose plans differ get an [`Error::Mismatch`](crate::Error::Mismatch).
    pub fn by(self, proof: &'a Proof) -> Self {
        Self {
            proof: Some(proof),
            ..self
        }
    }

    /// Marks a send or a receive; the default is 0. A receive still takes the next send from its peer, and
    /// a different tag there is a [mismatch](crate::Error::Mismatch). Collectives have no tag.
    #[inline]
    pub fn tagged(self, tag: u16) -> Self {
        Self {
            tag: if self.collective == SendReceive {
                tag
            } else {
                0
            },
            ..self
        }
    }

    #[inline]
    fn new(collective: Collective, buffers: Buffers<'a>) -> Self {
        Self {
            collective,
            buffers,
            reduction: None,
            partner: Partner::Nobody,
            tag: 0,
            counts: Counts::Even,
            proof: None,
            #[cfg(feature = "cuda")]
            stream: None,
        }
    }

    /// See [`Communicator::barrier`].
    #[inline]
    pub fn barrier() -> Self {
        Self::new(Barrier, Buffers::new(None, None))
    }
}

impl Communicator {
    /// Returns once every rank has called it. It does not wait for work on a GPU's stream.
    pub fn barrier(&mut self) -> Result<()> {
        self.run(Operation::barrier())
    }
}

/// Declares each call twice: as a constructor of `Operation`, and as a method that runs it at once.
macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) = $collective:ident { $($field:ident: $value:expr),* })*) => {
        impl<'a> Operation<'a> {$(
            #[doc = concat!("See [`Communicator::", stringify!($name), "`].")]
            #[inline]
            #[allow(clippy::needless_update)]
            pub fn $name<B: IntoBuffers<'a>>(buffers: B, $($argument: $type),*) -> Self {
                Self { $($field: $value,)* ..Self::new($collective, buffers.into_buffers()) }
            }
        )*}

        impl Communicator {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<'a, B: IntoBuffers<'a>>(&mut self, buffers: B, $($argument: $type),*) -> Result<()> {
                self.run(Operation::$name(buffers, $($argument),*))
            }
        )*}
    };
}

calls! {
    /// Every rank gets the element-wise reduction of all ranks' inputs.
    all_reduce(reducer: impl Reducer<B::Element>) = AllReduce { reduction: Some(reducer.reduction()) }

    /// The root gets the element-wise reduction of all ranks' inputs. The other ranks need no output.
    reduce(reducer: impl Reducer<B::Element>, root: usize) = Reduce {
        reduction: Some(reducer.reduction()), partner: Partner::Root(root)
    }

    /// Every rank gets the root's input. The other ranks need no input.
    broadcast(root: usize) = Broadcast { partner: Partner::Root(root) }

    /// The input has an equal part for each rank. Rank `r` gets the reduction of all ranks' parts `r`.
    reduce_scatter(reducer: impl Reducer<B::Element>) = ReduceScatter { reduction: Some(reducer.reduction()) }

    /// [`reduce_scatter`](Self::reduce_scatter) with `counts[r]` elements in part `r`. Every rank passes
    /// the same counts.
    reduce_scatter_uneven(counts: &'a [usize], reducer: impl Reducer<B::Element>) = ReduceScatter {
        reduction: Some(reducer.reduction()), counts: Counts::Uneven(counts)
    }

    /// The output has an equal part for each rank. Part `r` gets the input of rank `r`.
    all_gather() = AllGather {}

    /// [`all_gather`](Self::all_gather) with `counts[r]` elements in part `r`. Every rank passes the same
    /// counts.
    all_gather_uneven(counts: &'a [usize]) = AllGather { counts: Counts::Uneven(counts) }

    /// The root's output has an equal part for each rank. Part `r` gets the input of rank `r`.
    gather(root: usize) = Gather { partner: Partner::Root(root) }

    /// [`gather`](Self::gather) with `counts[r]` elements in part `r`. Only the root's counts are read.
    gather_uneven(counts: &'a [usize], root: usize) = Gather {
        partner: Partner::Root(root), counts: Counts::Uneven(counts)
    }

    /// The root's input has an equal part for each rank. Rank `r` gets part `r`.
    scatter(root: usize) = Scatter { partner: Partner::Root(root) }

    /// [`scatter`](Self::scatter) with `counts[r]` elements in part `r`. Only the root's counts are read.
    scatter_uneven(counts: &'a [usize], root: usize) = Scatter {
        partner: Partner::Root(root), counts: Counts::Uneven(counts)
    }

    /// Both buffers have an equal part for each rank. Part `r` of the input goes to rank `r`, and part `r`
    /// of the output comes from it.
    all_to_all() = AllToAll {}

    /// [`all_to_all`](Self::all_to_all) with `sent[r]` elements going to rank `r` and `received[r]` coming
    /// from it. It has no form in place.
    all_to_all_uneven(sent: &'a [usize], received: &'a [usize]) = AllToAll {
        counts: Counts::Exchanged { sent, received }
    }

    /// Sends a buffer to the rank that [receives](Self::receive) it, with the same type and length.
    ///
    /// Sends from one rank to another arrive in order, apart from collectives. A long send waits for its
    /// receive, so ranks that both send and receive, and a rank that sends to itself, use a
    /// [group](Self::group).
    send(to: usize) = SendReceive { partner: Partner::To(to) }

    /// Fills a buffer with the next [send](Self::send) from a rank.
    receive(from: usize) = SendReceive { partner: Partner::From(from) }
}
