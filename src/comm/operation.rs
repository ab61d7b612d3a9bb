//! Operations: calls as values, and the one list from which both they and the communicator's methods come.

use super::buffer::{Buffers, IntoBuffers, WithOutput};
use super::communicator::Communicator;
use super::filter::Filter;
use crate::plan::Proof;
use crate::runtime::messages::Status;
use crate::runtime::operation::{Counts, Operation, Partner};
use crate::types::call::Collective::{self, *};
use crate::types::element::Reducer;
use crate::types::error::Result;

impl<'a> Operation<'a> {
    /// Runs plans of your own in place of the selector's choice. Every rank must do so, with the same plans:
    /// ranks whose plans differ get an [`Error::Mismatch`](crate::Error::Mismatch).
    pub fn by(self, proof: &'a Proof) -> Self {
        Self {
            proof: Some(proof),
            ..self
        }
    }

    /// Gives it a tag; the default is 0.
    ///
    /// A receive of a host buffer takes only a message with its tag. For a collective, and for a send or a receive
    /// on a GPU, the tag is a part of the call: if another rank's differs, that is a
    /// [mismatch](crate::Error::Mismatch).
    #[inline]
    pub fn tagged(mut self, tag: u64) -> Self {
        if let Partner::Matching { any_tag, .. } = &mut self.partner {
            *any_tag = false;
        }
        self.tag = tag;
        self
    }

    /// See [`Messenger::receive_message`](crate::Messenger::receive_message). It fills in `status`.
    #[inline]
    pub fn receive_message(
        room: impl WithOutput<'a>,
        from: impl Filter<usize>,
        tag: impl Filter<u64>,
        status: &'a mut Status,
    ) -> Self {
        let tag = tag.only();
        let mut operation = Self::new(SendReceive, room.into_buffers());
        operation.tag = tag.unwrap_or(0);
        operation.partner = Partner::Matching {
            from: from.only(),
            any_tag: tag.is_none(),
            status: std::ptr::from_mut(status) as usize,
        };
        operation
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
    ($($(#[$doc:meta])* $name:ident<$form:ident>($($argument:ident: $type:ty),*) = $collective:ident { $($field:ident: $value:expr),* })*) => {
        impl<'a> Operation<'a> {$(
            #[doc = concat!("See [`Communicator::", stringify!($name), "`].")]
            #[inline]
            #[allow(clippy::needless_update)]
            pub fn $name<B: $form<'a>>(buffers: B, $($argument: $type),*) -> Self {
                Self { $($field: $value,)* ..Self::new($collective, buffers.into_buffers()) }
            }
        )*}

        impl Communicator {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<'a, B: $form<'a>>(&mut self, buffers: B, $($argument: $type),*) -> Result<()> {
                self.run(Operation::$name(buffers, $($argument),*))
            }
        )*}
    };
}

calls! {
    /// Every rank gets the element-wise reduction of all ranks' inputs.
    all_reduce<WithOutput>(reducer: impl Reducer<B::Element>) = AllReduce { reduction: Some(reducer.reduction()) }

    /// The root gets the element-wise reduction of all ranks' inputs. The other ranks need no output.
    reduce<IntoBuffers>(reducer: impl Reducer<B::Element>, root: usize) = Reduce {
        reduction: Some(reducer.reduction()), partner: Partner::Root(root)
    }

    /// Rank `r` gets the element-wise reduction of the inputs of ranks 0 to `r`, such as a running total. The bits
    /// are those of an all-reduce among these ranks on one host. There is no scan with [`Mean`](crate::Mean).
    scan<WithOutput>(reducer: impl Reducer<B::Element>) = Scan { reduction: Some(reducer.reduction()) }

    /// [`scan`](Self::scan) without the rank's own input, such as the offset of its part in a shared file. Rank 0's
    /// output is left as it is, so start it at 0 for a sum.
    exclusive_scan<WithOutput>(reducer: impl Reducer<B::Element>) = ExclusiveScan {
        reduction: Some(reducer.reduction())
    }

    /// Every rank gets the root's input. The other ranks need no input.
    broadcast<WithOutput>(root: usize) = Broadcast { partner: Partner::Root(root) }

    /// The input has an equal part for each rank. Rank `r` gets the reduction of all ranks' parts `r`.
    reduce_scatter<WithOutput>(reducer: impl Reducer<B::Element>) = ReduceScatter { reduction: Some(reducer.reduction()) }

    /// [`reduce_scatter`](Self::reduce_scatter) with `counts[r]` elements in part `r`. Every rank passes
    /// the same counts.
    reduce_scatter_uneven<WithOutput>(counts: &'a [usize], reducer: impl Reducer<B::Element>) = ReduceScatter {
        reduction: Some(reducer.reduction()), counts: Counts::Uneven(counts)
    }

    /// The output has an equal part for each rank. Part `r` gets the input of rank `r`.
    all_gather<WithOutput>() = AllGather {}

    /// [`all_gather`](Self::all_gather) with `counts[r]` elements in part `r`. Every rank passes the same
    /// counts.
    all_gather_uneven<WithOutput>(counts: &'a [usize]) = AllGather { counts: Counts::Uneven(counts) }

    /// The root's output has an equal part for each rank. Part `r` gets the input of rank `r`.
    gather<IntoBuffers>(root: usize) = Gather { partner: Partner::Root(root) }

    /// [`gather`](Self::gather) with `counts[r]` elements in part `r`. Only the root's counts are read.
    gather_uneven<IntoBuffers>(counts: &'a [usize], root: usize) = Gather {
        partner: Partner::Root(root), counts: Counts::Uneven(counts)
    }

    /// The root's input has an equal part for each rank. Rank `r` gets part `r`.
    scatter<WithOutput>(root: usize) = Scatter { partner: Partner::Root(root) }

    /// [`scatter`](Self::scatter) with `counts[r]` elements in part `r`. Only the root's counts are read.
    scatter_uneven<WithOutput>(counts: &'a [usize], root: usize) = Scatter {
        partner: Partner::Root(root), counts: Counts::Uneven(counts)
    }

    /// Both buffers have an equal part for each rank. Part `r` of the input goes to rank `r`, and part `r`
    /// of the output comes from it.
    all_to_all<WithOutput>() = AllToAll {}

    /// [`all_to_all`](Self::all_to_all) with `sent[r]` elements going to rank `r` and `received[r]` coming
    /// from it. It has no form in place.
    all_to_all_uneven<WithOutput>(sent: &'a [usize], received: &'a [usize]) = AllToAll {
        counts: Counts::Exchanged { sent, received }
    }

    /// Sends a buffer to the rank that [receives](Self::receive) it, with the same type and length.
    ///
    /// Sends from one rank to another arrive in order, apart from collectives. A long send waits for its
    /// receive, so ranks that both send and receive use a [group](Self::group). [`Messenger`](crate::Messenger)
    /// has the forms with tags, any source and unknown lengths.
    send<IntoBuffers>(to: usize) = SendReceive { partner: Partner::To(to) }

    /// Fills a buffer with the next [send](Self::send) from a rank, which must have the same type and length.
    receive<WithOutput>(from: usize) = SendReceive { partner: Partner::From(from) }
}
