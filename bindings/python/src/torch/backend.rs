//! The methods of a `c10d` backend, with the names and arguments that PyTorch calls them by.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfold::Memory;
use ringfold::raw::ElementType;

use super::dispatch::{is_called_from_python, returning, untraced};
use super::options::Options;
use super::tensors::Access::{Read, Update, Write};
use super::tensors::{Tensor, Tensors};
use crate::array::Array;
use crate::call::{Arrays, Call, Kind, stream};
use crate::communicator::Communicator;
use crate::errors::refusal;
use crate::pending::Pending;
use crate::transfer::{Direction, Transfer};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;
type List<'py> = Vec<Tensor<'py>>;
type Work<'py> = PyResult<Bound<'py, PyAny>>;

/// The calls of one process group.
#[pyclass(frozen, module = "ringfold._native")]
pub struct BackendCalls {
    comm: Py<Communicator>,
    /// The same ranks, for sends and receives. They must not wait for another thread's collective.
    messages: Py<Communicator>,
    /// The `Gpu` of `ringfold._torch.gpu`, which takes the calls on CUDA tensors.
    gpu: Py<PyAny>,
    /// Makes the `Work` of a call in the background.
    new_work: Py<PyAny>,
    /// The `Work` that all blocking calls return.
    finished: Py<PyAny>,
    /// Sums a sparse tensor.
    sum_sparse: Py<PyAny>,
    /// The calls made so far.
    count: AtomicU64,
    /// The `Work` of each call in the present coalescing block, if one is open.
    batch: Mutex<Option<Vec<Py<PyAny>>>>,
}

#[pymethods]
impl BackendCalls {
    #[new]
    fn new(
        comm: Py<Communicator>,
        messages: Py<Communicator>,
        gpu: Py<PyAny>,
        new_work: Py<PyAny>,
        finished: Py<PyAny>,
        sum_sparse: Py<PyAny>,
    ) -> Self {
        Self {
            comm,
            messages,
            gpu,
            new_work,
            finished,
            sum_sparse,
            count: AtomicU64::new(0),
            batch: Mutex::new(None),
        }
    }

    fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// Returns `work`, which Python has made for a coalescing block, as a call would.
    fn returning<'py>(&self, work: Bound<'py, PyAny>) -> Bound<'py, PyAny> {
        returning(work)
    }

    fn start_batch(&self) {
        self.batch.lock().get_or_insert_default();
    }

    /// The `Work` of each call since `start_batch`.
    fn end_batch(&self) -> Vec<Py<PyAny>> {
        self.batch.lock().take().unwrap_or_default()
    }

    fn allreduce<'py>(
        this: &Bound<'py, Self>,
        tensors: List<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let py = this.py();
        let tensor = only(&tensors)?;
        let calls = this.get();
        if tensor.getattr(intern!(py, "is_sparse"))?.is_truthy()? {
            let work = untraced(py, || calls.sum_sparse.bind(py).call1((this, tensor, opts)));
            return work.and_then(|work| calls.noted(work));
        }
        let mut found = Tensors::beside(tensor)?;
        let array = found.reducible(tensor, Update)?;
        let is_half = array.element.format.kind() == ElementType::F16;
        let kind = Kind::AllReduce(Options(opts).reduction(tensor, array.element)?);
        let call = calls.call(kind, Arrays::InPlace(array))?;
        let work = calls.run([call], found, &tensors, opts)?;
        if is_half && !is_called_from_python() && !work.is(&calls.finished) {
            work.setattr(intern!(py, "needs_typed_future"), true)?;
        }
        Ok(work)
    }

    fn allreduce_coalesced<'py>(&self, tensors: List<'py>, opts: Object<'_, 'py>) -> Work<'py> {
        let mut found = Tensors::beside(first(&tensors)?)?;
        let arrays = tensors.iter().map(|tensor| found.reducible(tensor, Update));
        let arrays: Vec<Array> = arrays.collect::<PyResult<_>>()?;
        let kind = Kind::AllReduce(Options(opts).reduction(&tensors[0], arrays[0].element)?);
        self.run(
            [self.call(kind, Arrays::List(arrays))?],
            found,
            &tensors,
            opts,
        )
    }

    fn reduce<'py>(&self, tensors: List<'py>, opts: Object<'_, 'py>) -> Work<'py> {
        let tensor = only(&tensors)?;
        let root = Options(opts).root(self.size())?;
        let is_root = root == self.rank();
        let mut found = Tensors::beside(tensor)?;
        let array = found.reducible(tensor, if is_root { Update } else { Read })?;
        let kind = Kind::Reduce(Options(opts).reduction(tensor, array.element)?, root);
        let arrays = match is_root {
            true => Arrays::InPlace(array),
            false => Arrays::apart(array, None),
        };
        self.run([self.call(kind, arrays)?], found, &tensors, opts)
    }

    fn broadcast<'py>(&self, tensors: List<'py>, opts: Object<'_, 'py>) -> Work<'py> {
        let tensor = only(&tensors)?;
        let root = Options(opts).root(self.size())?;
        let mut found = Tensors::beside(tensor)?;
        let array = found.array(tensor, if root == self.rank() { Read } else { Write })?;
        let arrays = match root == self.rank() {
            true => Arrays::Source(array),
            false => Arrays::apart(None, array),
        };
        self.run(
            [self.call(Kind::Broadcast(root), arrays)?],
            found,
            &tensors,
            opts,
        )
    }

    fn all_gather_single<'py>(
        &self,
        output: Tensor<'py>,
        input: Tensor<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(&input)?;
        let call = self.all_gather_call(&mut found, &output, &input)?;
        self.run([call], found, &[output], opts)
    }

    fn all_gather_single_coalesced<'py>(
        &self,
        outputs: List<'py>,
        inputs: List<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(first(&inputs)?)?;
        let calls = pairs(&outputs, &inputs)?
            .map(|(output, input)| self.all_gather_call(&mut found, output, input));
        let calls: Vec<Call> = calls.collect::<PyResult<_>>()?;
        self.run(calls, found, &outputs, opts)
    }

    fn allgather<'py>(
        &self,
        outputs: Vec<List<'py>>,
        inputs: List<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let outputs = only(&outputs)?;
        let input = only(&inputs)?;
        let mut found = Tensors::beside(input)?;
        let call = self.all_gather_parts_call(&mut found, outputs, input)?;
        self.run([call], found, outputs, opts)
    }

    /// `outputs` has a list for each rank, with a tensor for each input.
    fn allgather_coalesced<'py>(
        &self,
        outputs: Vec<List<'py>>,
        inputs: List<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(first(&inputs)?)?;
        if outputs.iter().any(|of_rank| of_rank.len() != inputs.len()) {
            return Err(refusal(format!(
                "invalid output size: each rank's list of outputs needs {} tensors, like the inputs",
                inputs.len()
            )));
        }
        let calls = inputs.iter().enumerate().map(|(index, input)| {
            let parts = Vec::from_iter(outputs.iter().map(|of_rank| of_rank[index].clone()));
            self.all_gather_parts_call(&mut found, &parts, input)
        });
        let calls: Vec<Call> = calls.collect::<PyResult<_>>()?;
        self.run(calls, found, &outputs.concat(), opts)
    }

    fn reduce_scatter_single<'py>(
        &self,
        output: Tensor<'py>,
        input: Tensor<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(&input)?;
        let call = self.reduce_scatter_call(&mut found, &output, &input, opts)?;
        self.run([call], found, &[output], opts)
    }

    fn reduce_scatter_single_coalesced<'py>(
        &self,
        outputs: List<'py>,
        inputs: List<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(first(&inputs)?)?;
        let calls = pairs(&outputs, &inputs)?
            .map(|(output, input)| self.reduce_scatter_call(&mut found, output, input, opts));
        let calls: Vec<Call> = calls.collect::<PyResult<_>>()?;
        self.run(calls, found, &outputs, opts)
    }

    fn reduce_scatter<'py>(
        &self,
        outputs: List<'py>,
        inputs: Vec<List<'py>>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(first(&outputs)?)?;
        let calls = pairs(&outputs, &inputs)?.map(|(output, parts)| {
            let (whole, counts) = found.parts(self.one_for_each_rank(parts)?, Read)?;
            let ours = found.reducible(output, Write)?;
            self.check_own_part(&ours, &whole, &counts)?;
            let kind = Kind::ReduceScatter(
                Options(opts).reduction(output, ours.element)?,
                if_uneven(counts),
            );
            self.call(kind, Arrays::apart(whole, ours))
        });
        let calls: Vec<Call> = calls.collect::<PyResult<_>>()?;
        self.run(calls, found, &outputs, opts)
    }

    fn gather_single<'py>(
        &self,
        output: Tensor<'py>,
        input: Tensor<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let root = Options(opts).root(self.size())?;
        let mut found = Tensors::beside(&input)?;
        let ours = found.array(&input, Read)?;
        let whole = (root == self.rank())
            .then(|| found.array(&output, Write))
            .transpose()?;
        whole
            .iter()
            .try_for_each(|whole| self.check_equal_parts(&ours, whole))?;
        let call = self.call(Kind::Gather(root, None), Arrays::apart(ours, whole))?;
        self.run([call], found, &[output], opts)
    }

    /// Only the root knows whether the parts are equal, so all ranks make the uneven call.
    fn gather<'py>(
        &self,
        outputs: Vec<List<'py>>,
        inputs: List<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let input = only(&inputs)?;
        let root = Options(opts).root(self.size())?;
        let mut found = Tensors::beside(input)?;
        let ours = found.array(input, Read)?;
        if root != self.rank() {
            let call = self.call(
                Kind::Gather(root, Some(Vec::new())),
                Arrays::apart(ours, None),
            )?;
            return self.run([call], found, &[], opts);
        }
        let outputs = self.one_for_each_rank(only(&outputs)?)?;
        let (whole, counts) = found.parts(outputs, Write)?;
        self.check_own_part(&ours, &whole, &counts)?;
        let call = self.call(Kind::Gather(root, Some(counts)), Arrays::apart(ours, whole))?;
        self.run([call], found, outputs, opts)
    }

    /// Only the root knows whether the parts are equal, so all ranks make the uneven call.
    fn scatter<'py>(
        &self,
        outputs: List<'py>,
        inputs: Vec<List<'py>>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let output = only(&outputs)?;
        let root = Options(opts).root(self.size())?;
        let mut found = Tensors::beside(output)?;
        let ours = found.array(output, Write)?;
        if root != self.rank() {
            let call = self.call(
                Kind::Scatter(root, Some(Vec::new())),
                Arrays::apart(None, ours),
            )?;
            return self.run([call], found, &outputs, opts);
        }
        let (whole, counts) = found.parts(self.one_for_each_rank(only(&inputs)?)?, Read)?;
        self.check_own_part(&ours, &whole, &counts)?;
        let call = self.call(
            Kind::Scatter(root, Some(counts)),
            Arrays::apart(whole, ours),
        )?;
        self.run([call], found, &outputs, opts)
    }

    /// One rank's splits may be equal while another's are not, so all ranks make the uneven call.
    fn all_to_all_single<'py>(
        &self,
        output: Tensor<'py>,
        input: Tensor<'py>,
        output_rows: Vec<i64>,
        input_rows: Vec<i64>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(&input)?;
        let ours = found.array(&input, Read)?;
        let theirs = found.array(&output, Write)?;
        check_same_type(&ours, &theirs)?;
        let kind = Kind::AllToAllUneven {
            sent: self.split(&input, ours.len(), &input_rows)?,
            received: self.split(&output, theirs.len(), &output_rows)?,
        };
        self.run(
            [self.call(kind, Arrays::apart(ours, theirs))?],
            found,
            &[output],
            opts,
        )
    }

    fn alltoall<'py>(
        &self,
        outputs: List<'py>,
        inputs: List<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(first(&inputs)?)?;
        let (ours, sent) = found.parts(self.one_for_each_rank(&inputs)?, Read)?;
        let (theirs, received) = found.parts(self.one_for_each_rank(&outputs)?, Write)?;
        check_same_type(&ours, &theirs)?;
        let kind = Kind::AllToAllUneven { sent, received };
        self.run(
            [self.call(kind, Arrays::apart(ours, theirs))?],
            found,
            &outputs,
            opts,
        )
    }

    /// Like NCCL's, it first waits for the group's collectives on the GPU, and raises their errors.
    fn barrier<'py>(&self, opts: Object<'_, 'py>) -> Work<'py> {
        let py = opts.py();
        self.gpu.call_method0(py, intern!(py, "synchronize"))?;
        self.run(
            [self.call(Kind::Barrier, Arrays::NONE)?],
            Tensors::none(py)?,
            &[],
            opts,
        )
    }

    fn send<'py>(&self, tensors: List<'py>, to: i64, tag: i64) -> Work<'py> {
        self.transfer(&tensors, Direction::To(self.peer(to)?), tag)
    }

    fn recv<'py>(&self, tensors: List<'py>, source: i64, tag: i64) -> Work<'py> {
        self.transfer(&tensors, Direction::From(self.peer(source)?), tag)
    }

    fn recv_anysource<'py>(&self, _tensors: List<'py>, _tag: i64) -> Work<'py> {
        Err(refusal(
            "Ringfold cannot receive from any source; name the rank with `src`",
        ))
    }
}

impl BackendCalls {
    #[inline]
    fn rank(&self) -> usize {
        self.comm.get().rank
    }

    #[inline]
    fn size(&self) -> usize {
        self.comm.get().size
    }

    #[inline]
    fn call(&self, kind: Kind, arrays: Arrays) -> PyResult<Call> {
        Call::new(kind, arrays, self.rank())
    }

    fn all_gather_call<'py>(
        &self,
        found: &mut Tensors<'py>,
        output: &Tensor<'py>,
        input: &Tensor<'py>,
    ) -> PyResult<Call> {
        let ours = found.array(input, Read)?;
        let whole = found.array(output, Write)?;
        self.check_equal_parts(&ours, &whole)?;
        self.call(Kind::AllGather(None), Arrays::apart(ours, whole))
    }

    fn all_gather_parts_call<'py>(
        &self,
        found: &mut Tensors<'py>,
        outputs: &[Tensor<'py>],
        input: &Tensor<'py>,
    ) -> PyResult<Call> {
        let ours = found.array(input, Read)?;
        let (whole, counts) = found.parts(self.one_for_each_rank(outputs)?, Write)?;
        self.check_own_part(&ours, &whole, &counts)?;
        self.call(
            Kind::AllGather(if_uneven(counts)),
            Arrays::apart(ours, whole),
        )
    }

    fn reduce_scatter_call<'py>(
        &self,
        found: &mut Tensors<'py>,
        output: &Tensor<'py>,
        input: &Tensor<'py>,
        opts: Object<'_, 'py>,
    ) -> PyResult<Call> {
        let whole = found.reducible(input, Read)?;
        let ours = found.array(output, Write)?;
        self.check_equal_parts(&ours, &whole)?;
        let kind = Kind::ReduceScatter(Options(opts).reduction(input, whole.element)?, None);
        self.call(kind, Arrays::apart(whole, ours))
    }

    /// Makes `calls` in order: on a GPU's stream, in the background, or on this thread.
    #[inline]
    fn run<'py>(
        &self,
        calls: impl AsRef<[Call]> + Into<Vec<Call>> + Sync,
        found: Tensors<'py>,
        outputs: &[Tensor<'py>],
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let py = opts.py();
        let is_async = Options(opts).is_async()?;
        let timeout = Options(opts).timeout()?;
        let handle = &self.comm.get().handle;
        let work = if found.memory == Memory::Device {
            let arguments = (GpuCalls(calls.into()), found.staging, outputs, is_async);
            untraced(py, || {
                self.gpu
                    .bind(py)
                    .call_method1(intern!(py, "collective"), arguments)
            })?
        } else if is_async {
            let pending = handle.start(py, calls.into(), timeout)?;
            self.background_work(pending, found, outputs, py)?
        } else {
            handle.with(py, |comm| Call::run_all(calls.as_ref(), comm, timeout))?;
            if let Some(staging) = found.staging {
                untraced(py, || staging.call_method0("copy_back"))?;
            }
            self.finished.bind(py).clone()
        };
        self.noted(work)
    }

    fn transfer<'py>(&self, tensors: &[Tensor<'py>], direction: Direction, tag: i64) -> Work<'py> {
        let tensor = only(tensors)?;
        let py = tensor.py();
        let mut found = Tensors::beside(tensor)?;
        let (peer, access) = match direction {
            Direction::To(peer) => (peer, Read),
            Direction::From(peer) => (peer, Update),
        };
        if found.memory == Memory::Device {
            let arguments = (tensor, peer, access == Read);
            let work = untraced(py, || self.gpu.bind(py).call_method1("transfer", arguments));
            return work.and_then(|work| self.noted(work));
        }
        let transfer = Transfer {
            array: found.array(tensor, access)?,
            direction,
            tag: tag as u64,
        };
        let pending = self
            .messages
            .get()
            .handle
            .start_transfers(py, vec![transfer])?;
        let work = self.background_work(pending, found, tensors, py)?;
        work.setattr(intern!(py, "peer"), peer)?;
        self.noted(work)
    }

    /// Records a call that is about to return `work`.
    #[inline]
    fn noted<'py>(&self, work: Bound<'py, PyAny>) -> Work<'py> {
        let number = self.count.fetch_add(1, Relaxed) + 1;
        if !work.is(&self.finished) {
            work.setattr(intern!(work.py(), "number"), number)?;
        }
        if let Some(batch) = self.batch.lock().as_mut() {
            batch.push(work.clone().unbind());
        }
        Ok(returning(work))
    }

    fn background_work<'py>(
        &self,
        pending: Pending,
        found: Tensors<'py>,
        outputs: &[Tensor<'py>],
        py: Python<'py>,
    ) -> Work<'py> {
        let work = self.new_work.bind(py).call0()?;
        work.setattr(intern!(py, "pending"), pending)?;
        work.setattr(intern!(py, "outputs"), PyList::new(py, outputs)?)?;
        if let Some(staging) = found.staging {
            work.setattr(intern!(py, "staging"), staging)?;
        }
        Ok(work)
    }

    fn peer(&self, rank: i64) -> PyResult<usize> {
        let size = self.size();
        let valid = usize::try_from(rank).ok().filter(|&rank| rank < size);
        valid.ok_or_else(|| refusal(format!("there is no rank {rank} among {size} ranks")))
    }

    // The library checks lengths too, but for an async call only when it runs. PyTorch's users expect the
    // error from the call itself.

    fn one_for_each_rank<'a, 'py>(
        &self,
        tensors: &'a [Tensor<'py>],
    ) -> PyResult<&'a [Tensor<'py>]> {
        if tensors.len() != self.size() {
            return Err(refusal(format!(
                "the list has {} tensors, but there are {} ranks",
                tensors.len(),
                self.size()
            )));
        }
        Ok(tensors)
    }

    fn check_own_part(&self, part: &Array, whole: &Array, counts: &[usize]) -> PyResult<()> {
        check_same_type(part, whole)?;
        let listed = counts[self.rank()];
        if listed != part.len() {
            return Err(refusal(format!(
                "invalid tensor size: this rank's tensor has {} elements, but its place in the list has {listed}",
                part.len()
            )));
        }
        Ok(())
    }

    fn check_equal_parts(&self, part: &Array, whole: &Array) -> PyResult<()> {
        check_same_type(part, whole)?;
        if part.len().checked_mul(self.size()) != Some(whole.len()) {
            return Err(refusal(format!(
                "invalid tensor size: {} elements are not {} parts of {}",
                whole.len(),
                self.size(),
                part.len()
            )));
        }
        Ok(())
    }

    /// The elements for each rank, from the `rows` for each. No rows means equal parts.
    fn split(&self, tensor: &Tensor, len: usize, rows: &[i64]) -> PyResult<Vec<usize>> {
        let size = self.size();
        let shape: Vec<usize> = tensor.getattr(intern!(tensor.py(), "shape"))?.extract()?;
        let total = shape.first().copied().unwrap_or(1);
        if rows.is_empty() && total.is_multiple_of(size) {
            return Ok(vec![len / size; size]);
        }
        if rows.is_empty() {
            return Err(refusal(format!(
                "{total} rows do not divide equally among {size} ranks"
            )));
        }
        let is_valid = rows.len() == size
            && rows
                .iter()
                .all(|&count| (0..=total as i64).contains(&count))
            && rows.iter().sum::<i64>() == total as i64;
        if !is_valid {
            return Err(refusal(format!(
                "{rows:?} does not split {total} rows among {size} ranks"
            )));
        }
        let row = len / total.max(1);
        Ok(rows.iter().map(|&count| count as usize * row).collect())
    }
}

/// Collectives on CUDA tensors, for `ringfold._torch.gpu` to enqueue.
#[pyclass(frozen, module = "ringfold._native")]
pub struct GpuCalls(Vec<Call>);

#[pymethods]
impl GpuCalls {
    /// `handle` is that of a stream on the GPU of `comm`, where the tensors are too.
    fn enqueue(&self, py: Python, comm: &Communicator, handle: usize) -> PyResult<()> {
        comm.handle.with(py, |comm| {
            comm.set_stream(stream(handle));
            Call::run_all(&self.0, comm, None)
        })
    }
}

fn only<T>(items: &[T]) -> PyResult<&T> {
    match items {
        [only] => Ok(only),
        _ => Err(refusal(format!(
            "each rank passes one tensor, or one list of them, not {}",
            items.len()
        ))),
    }
}

fn first<T>(items: &[T]) -> PyResult<&T> {
    items
        .first()
        .ok_or_else(|| refusal("requires a non-empty tensor list"))
}

fn pairs<'a, A, B>(
    outputs: &'a [A],
    inputs: &'a [B],
) -> PyResult<impl Iterator<Item = (&'a A, &'a B)>> {
    if outputs.len() != inputs.len() {
        let problem = format!(
            "there are {} outputs for {} inputs",
            outputs.len(),
            inputs.len()
        );
        return Err(refusal(problem));
    }
    Ok(outputs.iter().zip(inputs))
}

fn check_same_type(one: &Array, other: &Array) -> PyResult<()> {
    match one.element == other.element {
        true => Ok(()),
        false => Err(refusal(
            "invalid tensor type: the input and the output differ in their types",
        )),
    }
}

/// Equal counts make the even call, which matches the `_single` form on another rank.
fn if_uneven(counts: Vec<usize>) -> Option<Vec<usize>> {
    counts
        .iter()
        .any(|&count| count != counts[0])
        .then_some(counts)
}
