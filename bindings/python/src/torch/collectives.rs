//! The backend's collectives, with the names and arguments that PyTorch calls them by.

use pyo3::intern;
use pyo3::prelude::*;
use ringfold::raw::ElementType;

use super::backend::{BackendCalls, List, Object, Work};
use super::checks::{check_equal_parts, check_parts, check_same_type, first, only, pairs, split};
use super::dispatch::{is_called_from_python, untraced};
use super::options::Options;
use super::tensors::Access::{self, Read, Update, Write};
use super::tensors::{Tensor, Tensors};
use crate::array::Array;
use crate::call::{Arrays, Call, Kind};
use crate::errors::refusal;

#[pymethods]
impl BackendCalls {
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
        let call = self.call(kind, Arrays::List(arrays))?;
        self.run([call], found, &tensors, opts)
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
        let call = self.call(Kind::Broadcast(root), arrays)?;
        self.run([call], found, &tensors, opts)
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
            let whole = found.parts(parts, self.size(), Read)?;
            let ours = found.reducible(output, Write)?;
            check_parts(&ours, &whole, self.rank())?;
            let reduction = Options(opts).reduction(output, ours.element)?;
            let kind = Kind::ReduceScatter(reduction, if_uneven(lengths(&whole)));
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
            .try_for_each(|whole| check_equal_parts(&ours, whole, self.size()))?;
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
            let kind = Kind::Gather(root, Some(Vec::new()));
            let call = self.call(kind, Arrays::apart(ours, None))?;
            return self.run([call], found, &[], opts);
        }
        let outputs = only(&outputs)?;
        let whole = self.parts_like(&ours, &mut found, outputs, Write)?;
        let kind = Kind::Gather(root, Some(lengths(&whole)));
        let call = self.call(kind, Arrays::apart(ours, whole))?;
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
            let kind = Kind::Scatter(root, Some(Vec::new()));
            let call = self.call(kind, Arrays::apart(None, ours))?;
            return self.run([call], found, &outputs, opts);
        }
        let whole = self.parts_like(&ours, &mut found, only(&inputs)?, Read)?;
        let kind = Kind::Scatter(root, Some(lengths(&whole)));
        let call = self.call(kind, Arrays::apart(whole, ours))?;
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
            sent: split(self.size(), &input, ours.len(), &input_rows)?,
            received: split(self.size(), &output, theirs.len(), &output_rows)?,
        };
        let call = self.call(kind, Arrays::apart(ours, theirs))?;
        self.run([call], found, &[output], opts)
    }

    fn alltoall<'py>(
        &self,
        outputs: List<'py>,
        inputs: List<'py>,
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let mut found = Tensors::beside(first(&inputs)?)?;
        let ours = found.parts(&inputs, self.size(), Read)?;
        let sent = lengths(&ours);
        let theirs = found.parts(&outputs, self.size(), Write)?;
        let received = lengths(&theirs);
        check_parts(&ours[self.rank()], &theirs, self.rank())?;
        check_parts(&theirs[self.rank()], &ours, self.rank())?;
        let kind = Kind::AllToAllUneven { sent, received };
        let call = self.call(kind, Arrays::apart(ours, theirs))?;
        self.run([call], found, &outputs, opts)
    }

    /// Like NCCL's, it first waits for the group's collectives on the GPU, and raises their errors.
    fn barrier<'py>(&self, opts: Object<'_, 'py>) -> Work<'py> {
        let py = opts.py();
        self.gpu.call_method0(py, intern!(py, "synchronize"))?;
        let call = self.call(Kind::Barrier, Arrays::NONE)?;
        self.run([call], Tensors::none(py)?, &[], opts)
    }
}

impl BackendCalls {
    #[inline]
    fn call(&self, kind: Kind, arrays: Arrays) -> PyResult<Call> {
        Call::new(kind, arrays, self.rank())
    }

    /// The arrays of a list with a tensor for each rank. This rank's tensor must be like `ours`.
    fn parts_like<'py>(
        &self,
        ours: &Array,
        found: &mut Tensors<'py>,
        tensors: &[Tensor<'py>],
        access: Access,
    ) -> PyResult<Vec<Array>> {
        let parts = found.parts(tensors, self.size(), access)?;
        check_parts(ours, &parts, self.rank())?;
        Ok(parts)
    }

    fn all_gather_call<'py>(
        &self,
        found: &mut Tensors<'py>,
        output: &Tensor<'py>,
        input: &Tensor<'py>,
    ) -> PyResult<Call> {
        let ours = found.array(input, Read)?;
        let whole = found.array(output, Write)?;
        check_equal_parts(&ours, &whole, self.size())?;
        self.call(Kind::AllGather(None), Arrays::apart(ours, whole))
    }

    fn all_gather_parts_call<'py>(
        &self,
        found: &mut Tensors<'py>,
        outputs: &[Tensor<'py>],
        input: &Tensor<'py>,
    ) -> PyResult<Call> {
        let ours = found.array(input, Read)?;
        let whole = self.parts_like(&ours, found, outputs, Write)?;
        let kind = Kind::AllGather(if_uneven(lengths(&whole)));
        self.call(kind, Arrays::apart(ours, whole))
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
        check_equal_parts(&ours, &whole, self.size())?;
        let kind = Kind::ReduceScatter(Options(opts).reduction(input, whole.element)?, None);
        self.call(kind, Arrays::apart(whole, ours))
    }
}

fn lengths(parts: &[Array]) -> Vec<usize> {
    parts.iter().map(Array::len).collect()
}

/// Equal counts make the even call, which matches the `_single` form on another rank.
fn if_uneven(counts: Vec<usize>) -> Option<Vec<usize>> {
    counts
        .iter()
        .any(|&count| count != counts[0])
        .then_some(counts)
}
