//! Reducing a list of tensors, with the small ones packed together.
//!
//! An element's result depends on neither its position nor the size of its message, so packing changes
//! no bit.

use std::ops::Range;

use super::label::{Label, RootSet};
use crate::comm::buffer::IntoBuffers;
use crate::comm::communicator::Communicator;
use crate::runtime::buffers::{Buffers, View};
use crate::runtime::buffers::{Use, find_conflict};
use crate::runtime::gpu::DeviceScope;
use crate::runtime::operation::Operation;
use crate::types::call::{Algorithm, Collective, Composite, Memory};
use crate::types::element::{Format, Reducer, Reduction};
use crate::types::error::{Error, Result};

/// The most bytes that are packed into one message: few enough to stay in a core's cache.
const BUCKET_BYTES: usize = 512 << 10;

impl Communicator {
    /// [`all_reduce`](Self::all_reduce) on each of `tensors`, with the same bits as separate calls, and in
    /// far fewer messages: those of up to [`Config::pack_threshold`](crate::Config::pack_threshold) bytes
    /// are packed together.
    ///
    /// Every rank's list must have the same types, lengths and kinds of memory, in the same order. To mix
    /// types or memories, or forms in place and not, erase the types:
    ///
    /// ```
    /// # use ringfold::{IntoBuffers, Operator, Sum};
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let mut gradients = vec![vec![0.5_f32; 64], vec![0.5_f32; 100_000]];
    /// comm.all_reduce_list(&mut gradients, Sum)?;
    ///
    /// let samples = [32_u64];
    /// let mut total = [0_u64];
    /// let mixed = [(&mut gradients[0]).into_buffers(), (&samples, &mut total).into_buffers()];
    /// comm.all_reduce_list(mixed, Operator::Sum)?;
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn all_reduce_list<'a, B: IntoBuffers<'a>>(
        &mut self,
        tensors: impl IntoIterator<Item = B>,
        reducer: impl Reducer<B::Element>,
    ) -> Result<()> {
        let tensors = tensors.into_iter().map(B::into_buffers).collect();
        self.reduce_tensors(tensors, reducer.reduction(), self.everyone())
    }

    /// [`all_reduce_list`](Self::all_reduce_list), but only `roots` get the results. The other ranks need
    /// no outputs, and nothing of theirs is written.
    pub fn reduce_list<'a, B: IntoBuffers<'a>>(
        &mut self,
        tensors: impl IntoIterator<Item = B>,
        reducer: impl Reducer<B::Element>,
        roots: &[usize],
    ) -> Result<()> {
        let tensors = tensors.into_iter().map(B::into_buffers).collect();
        self.reduce_tensors(
            tensors,
            reducer.reduction(),
            self.root_set(Composite::ReduceList, roots)?,
        )
    }

    fn reduce_tensors(
        &mut self,
        buffers: Vec<Buffers>,
        reduction: Reduction,
        root_set: RootSet,
    ) -> Result<()> {
        self.runtime.world.check()?;
        // SAFETY: the buffers are borrowed for this call, which the scope does not outlive.
        let scope = unsafe { self.runtime.gpu.scope(&buffers) }?;
        // A rank that is not a root checks its arguments as it would in a reduce to one that is.
        let receives = root_set.has(self.rank());
        let root = if receives {
            self.rank()
        } else {
            root_set.ranks()[0]
        };
        let check = |(at, buffers)| self.tensor(at, buffers, &reduction, root);
        let mut tensors = buffers
            .into_iter()
            .enumerate()
            .map(check)
            .collect::<Result<Vec<_>>>()?;
        check_apart(&tensors)?;

        let shapes = Vec::from_iter(tensors.iter().map(|tensor| (tensor.kind, tensor.len)));
        let label = Label::of(Composite::ReduceList).agreeing_on((shapes, &root_set));
        tensors.retain(|tensor| tensor.len > 0);
        if tensors.is_empty() {
            // Nothing else would show that another rank's list is different.
            return self.run_within(label, Operation::barrier());
        }
        let mut list = List {
            comm: self,
            label,
            reduction,
            root_set,
            scope,
            has_begun: false,
        };
        list.comm.runtime.gpu.line_up(&list.scope)?;
        let (mut small, large): (Vec<_>, Vec<_>) =
            tensors.into_iter().partition(|tensor| list.packs(tensor));
        small.sort_by_key(|tensor| {
            (
                tensor.kind.0 as u8,
                tensor.kind.1.kind as u8,
                tensor.kind.1.size,
            )
        });
        let outcome = small
            .chunk_by(|a, b| a.kind == b.kind)
            .try_for_each(|alike| list.reduce_small(alike));
        let outcome = outcome.and_then(|()| {
            large
                .iter()
                .try_for_each(|tensor| list.reduce_large(tensor))
        });
        outcome.and(list.comm.runtime.gpu.line_up(&list.scope))
    }

    /// Checks the entry at position `at` of a list.
    fn tensor(
        &self,
        at: usize,
        buffers: Buffers,
        reduction: &Reduction,
        root: usize,
    ) -> Result<Tensor> {
        let operation = Operation::reduce(buffers, reduction, root);
        let name = format_args!("tensor {at} of the list");
        let job = self.runtime.planner.job_called(&name, &operation)?;
        let view = operation
            .buffers
            .input()
            .expect("the planner has checked the input");
        Ok(Tensor {
            kind: (view.memory, view.format),
            len: view.len,
            input: job.input,
            output: (root == self.rank()).then_some(job.output),
        })
    }

    fn bucket(&mut self, memory: Memory) -> Result<usize> {
        match memory {
            Memory::Host => {
                self.runtime
                    .bucket
                    .resize(BUCKET_BYTES / size_of::<u128>(), 0);
                Ok(self.runtime.bucket.as_mut_ptr() as usize)
            }
            Memory::Device => self.runtime.gpu.bucket(BUCKET_BYTES),
        }
    }

    /// Makes copies of `(from, to, bytes)`, in order with the calls before and after.
    ///
    /// # Safety
    /// Each is between two separate places in `memory`, of which the second is ours to write.
    unsafe fn copy(
        &mut self,
        memory: Memory,
        scope: &DeviceScope,
        copies: impl Iterator<Item = (usize, usize, usize)>,
    ) -> Result<()> {
        match memory {
            Memory::Host => copies.for_each(|(from, to, bytes)| {
                // SAFETY: the caller guarantees that both addresses are valid.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) }
            }),
            // SAFETY: as above.
            Memory::Device => unsafe { self.runtime.gpu.copy(scope, copies) }?,
        }
        Ok(())
    }
}

/// One entry of a list, once checked. Its memory is borrowed until the call returns.
#[derive(Clone, Copy)]
struct Tensor {
    kind: (Memory, Format),
    len: usize,
    input: usize,
    /// `None` on a rank that gets no result.
    output: Option<usize>,
}

impl Tensor {
    fn bytes(&self) -> usize {
        self.len * self.kind.1.size()
    }

    fn slice(&self, elements: Range<usize>) -> Self {
        let offset = elements.start * self.kind.1.size();
        let input = self.input + offset;
        let output = self.output.map(|output| output + offset);
        Self {
            len: elements.len(),
            input,
            output,
            ..*self
        }
    }
}

/// A list that is being reduced.
struct List<'c> {
    comm: &'c mut Communicator,
    label: Label,
    reduction: Reduction,
    root_set: RootSet,
    scope: DeviceScope,
    has_begun: bool,
}

impl List<'_> {
    fn packs(&self, tensor: &Tensor) -> bool {
        let config = self.comm.config();
        // Some algorithms, which run only when forced, reduce an element in an order that depends on its position.
        let position_shows = config
            .forced(Collective::AllReduce)
            .is_some_and(Algorithm::has_its_own_order)
            && self.reduction.order_shows(tensor.kind.1);
        tensor.bytes() <= config.pack_threshold.min(BUCKET_BYTES) && !position_shows
    }

    /// Reduces tensors of one kind, a bucketful at a time.
    fn reduce_small(&mut self, mut tensors: &[Tensor]) -> Result<()> {
        while !tensors.is_empty() {
            let fitting =
                placed(tensors, 0).take_while(|(tensor, at)| at + tensor.bytes() <= BUCKET_BYTES);
            let (now, later) = tensors.split_at(fitting.count());
            match now {
                [only] => self.reduce(*only)?,
                _ => self.reduce_packed(now)?,
            }
            tensors = later;
        }
        Ok(())
    }

    fn reduce_packed(&mut self, tensors: &[Tensor]) -> Result<()> {
        let kind @ (memory, _) = tensors[0].kind;
        let bucket = self.comm.bucket(memory)?;
        let inputs = placed(tensors, bucket).map(|(tensor, at)| (tensor.input, at, tensor.bytes()));
        // SAFETY: the tensors are borrowed for this call, and together they fit the bucket, which is ours.
        unsafe { self.comm.copy(memory, &self.scope, inputs) }?;
        let len = tensors.iter().map(|tensor| tensor.len).sum();
        self.reduce(Tensor {
            kind,
            len,
            input: bucket,
            output: Some(bucket),
        })?;
        let outputs = placed(tensors, bucket)
            .filter_map(|(tensor, at)| Some((at, tensor.output?, tensor.bytes())));
        // SAFETY: as above, and the outputs are borrowed for writing.
        unsafe { self.comm.copy(memory, &self.scope, outputs) }
    }

    fn reduce_large(&mut self, tensor: &Tensor) -> Result<()> {
        // With several roots but not all, the other ranks discard their results in the bucket.
        let discards = (2..self.comm.size()).contains(&self.root_set.ranks().len());
        let piece = if discards {
            BUCKET_BYTES / tensor.kind.1.size()
        } else {
            tensor.len
        };
        let mut starts = (0..tensor.len).step_by(piece);
        starts.try_for_each(|start| self.reduce(tensor.slice(start..tensor.len.min(start + piece))))
    }

    fn reduce(
        &mut self,
        Tensor {
            kind: (memory, format),
            len,
            input,
            output,
        }: Tensor,
    ) -> Result<()> {
        // SAFETY: each address is that of `len` elements of a tensor that is borrowed for this call, or
        // of the bucket, where `len` elements fit.
        let view = |address| unsafe { View::from_raw(address, len, format, memory) };
        let operation = if let &[root] = self.root_set.ranks() {
            Operation::reduce(
                Buffers::new(Some(view(input)), output.map(view)),
                &self.reduction,
                root,
            )
        } else {
            let output = output.map_or_else(|| self.comm.bucket(memory), Ok)?;
            Operation::all_reduce(
                Buffers::new(Some(view(input)), Some(view(output))),
                &self.reduction,
            )
        };
        match std::mem::replace(&mut self.has_begun, true) {
            false => self
                .comm
                .run_within(self.label, self.scope.include(operation)),
            true => self
                .comm
                .continue_within(self.label, self.scope.include(operation)),
        }
    }
}

/// Each tensor with its address, when they are laid end to end from `start`.
fn placed(tensors: &[Tensor], start: usize) -> impl Iterator<Item = (&Tensor, usize)> {
    tensors.iter().scan(start, |at, tensor| {
        Some((tensor, std::mem::replace(at, *at + tensor.bytes())))
    })
}

/// Refuses an output that overlaps another tensor: the result would depend on how they are packed.
fn check_apart(tensors: &[Tensor]) -> Result<()> {
    let mut uses = Vec::with_capacity(tensors.len());
    let mut owners = Vec::with_capacity(tensors.len());
    for (at, tensor) in tensors.iter().enumerate() {
        let input = Some(tensor.input).filter(|&input| Some(input) != tensor.output);
        for (start, is_written) in [(tensor.output, true), (input, false)] {
            uses.extend(start.map(|start| Use {
                memory: tensor.kind.0,
                bytes: start..start + tensor.bytes(),
                is_written,
            }));
        }
        owners.resize(uses.len(), at);
    }
    match find_conflict(&uses) {
        None => Ok(()),
        Some((earlier, later)) => Err(Error::Invalid(format!(
            "tensor {} of the list: it overlaps tensor {}",
            owners[later], owners[earlier]
        ))),
    }
}
