//! A call that owns its arrays, so that it can be made here or on another thread.

use pyo3::prelude::*;
use ringfold::raw::Buffers;
use ringfold::{Operation, Operator, Stream};

use crate::array::Array;
use crate::errors::{Translate, refusal};

/// The lengths of the ranks' parts, if they are uneven.
pub type Counts = Option<Vec<usize>>;

pub enum Kind {
    Barrier,
    AllReduce(Operator),
    Reduce(Operator, usize),
    Broadcast(usize),
    ReduceScatter(Operator, Counts),
    AllGather(Counts),
    Gather(usize, Counts),
    Scatter(usize, Counts),
    AllToAll(Option<(Vec<usize>, Vec<usize>)>),
    Send { to: usize, tag: u16 },
    Receive { from: usize, tag: u16 },
}

pub enum Arrays {
    InPlace(Array),
    Apart(Option<Array>, Option<Array>),
}

impl Arrays {
    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Array> {
        let both = match self {
            Self::InPlace(array) => [Some(array), None],
            Self::Apart(input, output) => [input.as_ref(), output.as_ref()],
        };
        both.into_iter().flatten()
    }

    #[inline]
    pub fn buffers(&self) -> Buffers<'_> {
        match self {
            Self::InPlace(array) => Buffers::in_place(array.view()),
            Self::Apart(input, output) => Buffers::new(
                input.as_ref().map(Array::view),
                output.as_ref().map(Array::view),
            ),
        }
    }
}

pub struct Call {
    kind: Kind,
    pub arrays: Arrays,
}

impl Call {
    /// Checks and converts what the library cannot know: that some elements are complex.
    #[inline]
    pub fn new(mut kind: Kind, arrays: Arrays) -> PyResult<Self> {
        if arrays.iter().any(|array| array.span.element.lanes == 2) {
            if arrays.iter().any(|array| array.span.element.lanes == 1) {
                return Err(refusal("one array is complex, but the other is not"));
            }
            kind.count_halves()?;
        }
        Ok(Self { kind, arrays })
    }

    #[inline]
    pub fn operation(&self) -> Operation<'_> {
        let buffers = self.arrays.buffers();
        match self.kind {
            Kind::Barrier => Operation::barrier(),
            Kind::AllReduce(op) => Operation::all_reduce(buffers, op),
            Kind::Reduce(op, root) => Operation::reduce(buffers, op, root),
            Kind::Broadcast(root) => Operation::broadcast(buffers, root),
            Kind::ReduceScatter(op, None) => Operation::reduce_scatter(buffers, op),
            Kind::ReduceScatter(op, Some(ref counts)) => {
                Operation::reduce_scatter_uneven(buffers, counts, op)
            }
            Kind::AllGather(None) => Operation::all_gather(buffers),
            Kind::AllGather(Some(ref counts)) => Operation::all_gather_uneven(buffers, counts),
            Kind::Gather(root, None) => Operation::gather(buffers, root),
            Kind::Gather(root, Some(ref counts)) => Operation::gather_uneven(buffers, counts, root),
            Kind::Scatter(root, None) => Operation::scatter(buffers, root),
            Kind::Scatter(root, Some(ref counts)) => {
                Operation::scatter_uneven(buffers, counts, root)
            }
            Kind::AllToAll(None) => Operation::all_to_all(buffers),
            Kind::AllToAll(Some((ref sent, ref received))) => {
                Operation::all_to_all_uneven(buffers, sent, received)
            }
            Kind::Send { to, tag } => Operation::send(buffers, to).tagged(tag),
            Kind::Receive { from, tag } => Operation::receive(buffers, from).tagged(tag),
        }
    }
}

impl Kind {
    /// Turns a call on complex numbers into one on their real and imaginary parts.
    fn count_halves(&mut self) -> PyResult<()> {
        if let Self::AllReduce(op) | Self::Reduce(op, _) | Self::ReduceScatter(op, _) = self
            && !matches!(op, Operator::Sum | Operator::Mean)
        {
            return Err(refusal(format!(
                "operator \"{op}\" cannot reduce complex numbers; sum and mean can"
            )));
        }
        let double =
            |counts: &mut Vec<usize>| counts.iter_mut().for_each(|n| *n = n.saturating_mul(2));
        match self {
            Self::ReduceScatter(_, counts)
            | Self::AllGather(counts)
            | Self::Gather(_, counts)
            | Self::Scatter(_, counts) => counts.iter_mut().for_each(double),
            Self::AllToAll(Some((sent, received))) => [sent, received].into_iter().for_each(double),
            _ => {}
        }
        Ok(())
    }
}

/// The stream to order `calls` on, if they use a GPU. Every array that is on one names a stream, or none.
#[inline]
pub fn stream_of(calls: &[Call]) -> PyResult<Option<Stream>> {
    let arrays = || calls.iter().flat_map(|call| call.arrays.iter());
    if arrays().all(|array| array.span.memory == ringfold::Memory::Host) {
        return Ok(None);
    }
    // 0 and 1 both name the legacy default stream.
    let mut named = arrays()
        .filter_map(|array| array.span.stream)
        .map(|handle| handle.max(1));
    let first = named.next().unwrap_or(1);
    if let Some(other) = named.find(|&other| other != first) {
        return Err(refusal(format!(
            "the arrays are in use on two CUDA streams, {first:#x} and {other:#x}"
        )));
    }
    // SAFETY: the arrays' owners, or the caller, gave the handle as that of a live stream on their device,
    // which is the communicator's. It is used only during this call.
    Ok(Some(if first == 1 {
        Stream::NULL
    } else {
        unsafe { Stream::from_raw(first) }
    }))
}

/// The operator of this name. The common ones are matched without allocating.
#[inline]
pub fn operator(name: &str) -> PyResult<Operator> {
    match Operator::ALL
        .iter()
        .find(|operator| operator.name() == name)
    {
        Some(&operator) => Ok(operator),
        None => name.parse().translate(),
    }
}
