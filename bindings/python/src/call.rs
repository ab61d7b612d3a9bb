//! A collective call that owns its arrays, so that it can run on this thread or on another.

use std::ops::Range;
use std::time::Duration;

use pyo3::prelude::*;
use ringfold::raw::{Buffers, Reduction};
use ringfold::{Communicator, Memory, Operation, Operator, Result, Stream};

use crate::array::{Array, Class};
use crate::errors::{Translate, refusal};

/// The lengths of the ranks' parts, if they are uneven.
pub type Counts = Option<Vec<usize>>;

pub enum Kind {
    Barrier,
    AllReduce(Reduction),
    Reduce(Reduction, usize),
    Scan(Reduction),
    ExclusiveScan(Reduction),
    Broadcast(usize),
    ReduceScatter(Reduction, Counts),
    AllGather(Counts),
    Gather(usize, Counts),
    Scatter(usize, Counts),
    AllToAll,
    AllToAllUneven {
        sent: Vec<usize>,
        received: Vec<usize>,
    },
}

/// The input or the output of a call.
pub enum Side {
    /// This rank has no use for it.
    Absent,
    Whole(Array),
    /// An array for each rank's part.
    Parts(Vec<Array>),
}

impl Side {
    #[inline]
    fn arrays(&self) -> &[Array] {
        match self {
            Self::Absent => &[],
            Self::Whole(array) => std::slice::from_ref(array),
            Self::Parts(arrays) => arrays,
        }
    }

    fn arrays_mut(&mut self) -> &mut [Array] {
        match self {
            Self::Absent => &mut [],
            Self::Whole(array) => std::slice::from_mut(array),
            Self::Parts(arrays) => arrays,
        }
    }
}

impl From<Array> for Side {
    #[inline]
    fn from(array: Array) -> Self {
        Self::Whole(array)
    }
}

impl From<Option<Array>> for Side {
    #[inline]
    fn from(array: Option<Array>) -> Self {
        array.map_or(Self::Absent, Self::Whole)
    }
}

impl From<Vec<Array>> for Side {
    fn from(parts: Vec<Array>) -> Self {
        Self::Parts(parts)
    }
}

pub enum Arrays {
    InPlace(Array),
    /// The root's array in a broadcast in place, which is not written.
    Source(Array),
    Apart {
        input: Side,
        output: Side,
    },
    /// Arrays that an all-reduce reduces in place, each by itself.
    List(Vec<Array>),
}

impl Arrays {
    pub const NONE: Self = Self::Apart {
        input: Side::Absent,
        output: Side::Absent,
    };

    #[inline]
    pub fn apart(input: impl Into<Side>, output: impl Into<Side>) -> Self {
        Self::Apart {
            input: input.into(),
            output: output.into(),
        }
    }

    #[inline]
    fn inputs(&self) -> &[Array] {
        match self {
            Self::InPlace(array) | Self::Source(array) => std::slice::from_ref(array),
            Self::Apart { input, .. } => input.arrays(),
            Self::List(arrays) => arrays,
        }
    }

    #[inline]
    fn outputs(&self) -> &[Array] {
        match self {
            Self::Apart { output, .. } => output.arrays(),
            Self::Source(_) => &[],
            _ => self.inputs(),
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Array> + Clone {
        self.inputs().iter().chain(self.outputs())
    }

    #[inline]
    fn buffers(&self) -> Buffers<'_> {
        if let Self::InPlace(array) | Self::Source(array) = self {
            return Buffers::in_place(array.view());
        }
        let mut buffers = Buffers::new(
            self.inputs().first().map(Array::view),
            self.outputs().first().map(Array::view),
        );
        if let Self::Apart { input, output } = self {
            if let Side::Parts(parts) = input {
                buffers = buffers.with_input_parts(parts.iter().map(Array::view).collect());
            }
            if let Side::Parts(parts) = output {
                buffers = buffers.with_output_parts(parts.iter().map(Array::view).collect());
            }
        }
        buffers
    }
}

pub struct Call {
    kind: Kind,
    pub arrays: Arrays,
}

impl Call {
    /// Converts what the library would refuse: element types that it lacks, and outputs that overlap.
    #[inline]
    pub fn new(mut kind: Kind, mut arrays: Arrays, rank: usize) -> PyResult<Self> {
        if arrays.iter().any(|it| it.element.class != Class::Number) {
            kind.convert(&arrays)?;
        }
        if let Arrays::Apart { input, output } = &mut arrays
            && output.arrays().iter().all(|it| it.memory == Memory::Host)
            && kind.has_conflict(input, output, rank)
        {
            // Staged outputs are written last, in order, when the inputs have been read.
            output.arrays_mut().iter_mut().try_for_each(Array::stage)?;
        }
        Ok(Self { kind, arrays })
    }

    /// Carries `calls` out in order. They may wait for `timeout`, if given, in place of the communicator's.
    #[inline]
    pub fn run_all(
        calls: &[Self],
        comm: &mut Communicator,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let run = |comm: &mut Communicator| calls.iter().try_for_each(|call| call.run(comm));
        match timeout {
            Some(timeout) => comm.with_timeout(timeout, run),
            None => run(comm),
        }
    }

    /// Carries the call out. It needs no GIL.
    #[inline]
    pub fn run(&self, comm: &mut Communicator) -> Result<()> {
        self.arrays.inputs().iter().for_each(Array::pack);
        if let Kind::ExclusiveScan(_) = self.kind {
            // Rank 0's output is left as it is, so a staged one starts with its values.
            self.arrays.outputs().iter().for_each(Array::pack);
        }
        match (&self.arrays, &self.kind) {
            (Arrays::List(arrays), Kind::AllReduce(reduction)) => {
                let buffers = arrays.iter().map(|array| Buffers::in_place(array.view()));
                comm.all_reduce_list(buffers, reduction)?;
            }
            _ => comm.run(self.operation())?,
        }
        for output in self.arrays.outputs() {
            output.unpack(usize::MAX);
        }
        Ok(())
    }

    #[inline]
    fn operation(&self) -> Operation<'_> {
        let buffers = self.arrays.buffers();
        match &self.kind {
            Kind::Barrier => Operation::barrier(),
            Kind::AllReduce(op) => Operation::all_reduce(buffers, op),
            Kind::Reduce(op, root) => Operation::reduce(buffers, op, *root),
            Kind::Scan(op) => Operation::scan(buffers, op),
            Kind::ExclusiveScan(op) => Operation::exclusive_scan(buffers, op),
            Kind::Broadcast(root) => Operation::broadcast(buffers, *root),
            Kind::ReduceScatter(op, None) => Operation::reduce_scatter(buffers, op),
            Kind::ReduceScatter(op, Some(counts)) => {
                Operation::reduce_scatter_uneven(buffers, counts, op)
            }
            Kind::AllGather(None) => Operation::all_gather(buffers),
            Kind::AllGather(Some(counts)) => Operation::all_gather_uneven(buffers, counts),
            Kind::Gather(root, None) => Operation::gather(buffers, *root),
            Kind::Gather(root, Some(counts)) => Operation::gather_uneven(buffers, counts, *root),
            Kind::Scatter(root, None) => Operation::scatter(buffers, *root),
            Kind::Scatter(root, Some(counts)) => Operation::scatter_uneven(buffers, counts, *root),
            Kind::AllToAll => Operation::all_to_all(buffers),
            Kind::AllToAllUneven { sent, received } => {
                Operation::all_to_all_uneven(buffers, sent, received)
            }
        }
    }
}

impl Kind {
    /// Turns a call on indexed values into the library's, and a call on unknown types into one on bytes.
    #[cold]
    fn convert(&mut self, arrays: &Arrays) -> PyResult<()> {
        let elements = arrays.iter().map(|array| array.element);
        if elements
            .clone()
            .zip(elements.skip(1))
            .any(|(one, next)| one != next)
        {
            return Err(refusal("the arrays of the call differ in their types"));
        }
        if let Self::AllReduce(op)
        | Self::Reduce(op, _)
        | Self::ReduceScatter(op, _)
        | Self::Scan(op)
        | Self::ExclusiveScan(op) = self
            && let Some(Class::Indexed(indexed)) = arrays.iter().next().map(|it| it.element.class)
        {
            let reduction = indexed.reduction(op.operator());
            *op = reduction
                .ok_or_else(|| refusal("records of a value and an index take only min and max"))?;
        }
        let width = arrays.iter().next().map_or(1, |it| it.element.width);
        let widen = |counts: &mut Vec<usize>| {
            counts.iter_mut().for_each(|n| *n = n.saturating_mul(width));
        };
        match self {
            Self::ReduceScatter(_, counts)
            | Self::AllGather(counts)
            | Self::Gather(_, counts)
            | Self::Scatter(_, counts) => counts.iter_mut().for_each(widen),
            Self::AllToAllUneven { sent, received } => [sent, received].into_iter().for_each(widen),
            _ => {}
        }
        Ok(())
    }

    /// Whether an output overlaps another array, other than as the collective's form in place has it.
    #[inline]
    fn has_conflict(&self, input: &Side, output: &Side, rank: usize) -> bool {
        if let (Side::Whole(input), Side::Whole(output)) = (input, output) {
            return overlap(&input.range(), &output.range())
                && !self.is_in_place(input, output, rank);
        }
        if input.arrays().len() + output.arrays().len() < 2 {
            return false;
        }
        let in_place = match (input, output) {
            (Side::Whole(own), Side::Parts(parts)) => parts
                .get(rank)
                .filter(|it| it.range() == own.range())
                .and(Some(own)),
            (Side::Parts(parts), Side::Whole(own)) => {
                parts.get(rank).filter(|it| it.range() == own.range())
            }
            _ => None,
        };
        let mut written = Vec::from_iter(
            output
                .arrays()
                .iter()
                .map(Array::range)
                .filter(|it| !it.is_empty()),
        );
        written.sort_unstable_by_key(|range| range.start);
        let is_written = |read: Range<usize>| {
            let next = written.partition_point(|range| range.end <= read.start);
            written.get(next).is_some_and(|range| overlap(range, &read))
        };
        let mut read = input
            .arrays()
            .iter()
            .filter(|&it| !in_place.is_some_and(|own| std::ptr::eq(own, it)));
        written.windows(2).any(|pair| overlap(&pair[0], &pair[1]))
            || read.any(|it| is_written(it.range()))
    }

    /// Whether two arrays overlap just as the collective's form in place has it, which needs no copy.
    fn is_in_place(&self, input: &Array, output: &Array, rank: usize) -> bool {
        let (part, whole, counts) = match self {
            Self::AllGather(counts) | Self::Gather(_, counts) => (input, output, counts),
            Self::ReduceScatter(_, counts) | Self::Scatter(_, counts) => (output, input, counts),
            Self::AllToAllUneven { .. } => return false,
            _ => return input.range() == output.range(),
        };
        let offset = match counts {
            None => part.range().len().saturating_mul(rank),
            Some(counts) => {
                let before = counts.iter().take(rank).copied();
                let before = before.fold(0, usize::saturating_add);
                before.saturating_mul(part.element.format.size())
            }
        };
        part.range().start.checked_sub(whole.range().start) == Some(offset)
    }
}

#[inline]
fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// The stream to order a call on, if any of its `arrays` is on a GPU.
#[inline]
pub fn stream_of<'a>(arrays: impl Iterator<Item = &'a Array> + Clone) -> PyResult<Option<Stream>> {
    if arrays.clone().all(|array| array.memory == Memory::Host) {
        return Ok(None);
    }
    let mut named = arrays.filter_map(|array| array.stream.map(|handle| handle.max(LEGACY_STREAM)));
    let first = named.next().unwrap_or(LEGACY_STREAM);
    if let Some(other) = named.find(|&other| other != first) {
        return Err(refusal(format!(
            "the arrays are in use on two CUDA streams, {first:#x} and {other:#x}"
        )));
    }
    Ok(Some(stream(first)))
}

/// The handle of CUDA's legacy default stream, which 0 names too.
const LEGACY_STREAM: usize = 1;

/// The stream whose handle Python has passed for one call.
pub fn stream(handle: usize) -> Stream {
    if handle <= LEGACY_STREAM {
        return Stream::NULL;
    }
    // SAFETY: the arrays' owners, or the caller, gave the handle as that of a live stream on their device,
    // which is the communicator's. It is used only during this call.
    unsafe { Stream::from_raw(handle) }
}

/// The built-in reduction of this name. The common spellings are matched without allocating.
#[inline]
pub fn reduction(name: &str) -> PyResult<Reduction> {
    let exact = Operator::ALL.iter().find(|it| it.name() == name);
    let operator = exact.map_or_else(|| name.parse().translate(), |&it| Ok(it))?;
    Ok(Reduction::Builtin(operator))
}
