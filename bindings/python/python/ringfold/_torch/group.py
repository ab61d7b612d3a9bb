"""The collectives of a process group.

A list with a tensor for each rank takes a step for each rank. That way the tensors may differ in length,
and none is copied into a flat buffer first.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import ArgumentError
from .._native import Communicator as Comm
from .._native import Region
from .base import Base
from .call import Call
from .work import Work

_OPERATORS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "mean",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}

Tensors = list[Tensor]


class ProcessGroup(Base):
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None) -> Work:
        if not isinstance(tensors, list):
            tensors = [tensors]
        tensor = _only(tensors)
        name, factor = _operator(opts if op is None else op)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, name, factor)
        call = Call(tensor)
        call.add(Comm.all_reduce, *_reduced_in_place(call, tensor, factor), op=name)
        return self._run(call, tensors, opts)

    def _allreduce_sparse(self, tensor: Tensor, name: str, factor: Any) -> Work:
        """Gathers every rank's entries and adds them up, as Gloo does. It is complete on return."""
        if name != "sum" or factor is not None:
            raise ArgumentError("sparse tensors can only be summed")
        ours = tensor.detach().coalesce()
        counts = torch.empty(self._size, dtype=torch.int64, device=tensor.device)
        self.all_gather_single(counts, counts.new_tensor([ours._nnz()])).wait()
        indices = [ours.indices().new_empty(ours.sparse_dim(), n) for n in counts.tolist()]
        values = [ours.values().new_empty(n, *ours.values().shape[1:]) for n in counts.tolist()]
        self.allgather([indices], [ours.indices()]).wait()
        self.allgather([values], [ours.values()]).wait()
        every = torch.cat(indices, 1), torch.cat(values)
        with torch.no_grad():
            tensor.copy_(torch.sparse_coo_tensor(*every, tensor.shape, check_invariants=True).coalesce())
        work = Work()
        work.outputs = [tensor]
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        call, (name, factor) = Call(_first(tensors)), _operator(opts)
        if factor is None:
            call.add(Comm.all_reduce_list, [call.output(it, is_read=True) for it in tensors], op=name)
        else:
            for tensor in tensors:
                call.add(Comm.all_reduce, *_reduced_in_place(call, tensor, factor), op=name)
        return self._run(call, tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, (name, factor) = _only(tensors), _operator(opts)
        call, root = Call(tensor), self._root(opts)
        is_root = root == self._rank
        arrays = _reduced_in_place(call, tensor, factor) if is_root else (_term(call, tensor, factor),)
        call.add(Comm.reduce, *arrays, root=root, op=name)
        return self._run(call, tensors, opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, root: int | None = None) -> Work:
        if not isinstance(tensors, list):
            tensors = [tensors]
        tensor, root = _only(tensors), self._root(opts if root is None else root)
        call = Call(tensor)
        call.add(Comm.broadcast, call.input(tensor) if root == self._rank else call.output(tensor), root=root)
        return self._run(call, tensors, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call = Call(_first(inputs))
        for output, input in zip(outputs, inputs, strict=True):
            call.add(Comm.all_gather, call.input(input), call.output(output))
        return self._run(call, outputs, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors | Tensor, opts: Any = None) -> Work:
        if not isinstance(inputs, list):
            outputs, inputs = [outputs], [inputs]
        call = Call(_only(inputs))
        self._gather_everywhere(call, _only(outputs), inputs[0])
        return self._run(call, outputs[0], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """`outputs` has a list for each rank."""
        call = Call(_first(inputs))
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ArgumentError(f"each rank's list of outputs needs {len(inputs)} tensors, like the inputs")
        for at, input in enumerate(inputs):
            self._gather_everywhere(call, [of_rank[at] for of_rank in outputs], input)
        return self._run(call, [tensor for of_rank in outputs for tensor in of_rank], opts)

    def _gather_everywhere(self, call: Call, outputs: Tensors, input: Tensor) -> None:
        ours = call.input(_spared([input], self._parts(outputs, input)[: self._rank])[0])
        for root, output in enumerate(outputs):
            call.add(Comm.broadcast, ours, call.output(output), root=root)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call, (name, factor) = Call(_first(inputs)), _operator(opts)
        for output, input in zip(outputs, inputs, strict=True):
            call.add(Comm.reduce_scatter, _term(call, input, factor), call.output(output), op=name)
        return self._run(call, outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        output, (name, factor) = _only(outputs), _operator(opts)
        call = Call(output)
        ours = call.output(output)
        for root, part in enumerate(_spared(self._parts(_only(inputs), output), outputs, self._rank)):
            call.add(Comm.reduce, _term(call, part, factor), ours, root=root, op=name)
        return self._run(call, outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        call, root = Call(input), self._root(opts)
        call.add(Comm.gather, call.input(input), call.output(output), root=root)
        return self._run(call, [output], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        input, root = _only(inputs), self._root(opts)
        call = Call(input)
        parts = self._parts(_only(outputs), input) if root == self._rank else []
        ours, nothing = call.input(_spared(inputs, parts[:root])[0]), call.nothing(input)
        for rank in range(self._size):
            part, counts = (call.output(parts[rank]), self._one(rank, parts[rank])) if parts else (None, [])
            call.add(Comm.gather, ours if rank == self._rank else nothing, part, root=root, counts=counts)
        return self._run(call, parts, opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        output, root = _only(outputs), self._root(opts)
        call = Call(output)
        ours, nothing = call.output(output), call.nothing(output)
        parts = _spared(self._parts(_only(inputs), output), outputs, root) if root == self._rank else []
        for rank in range(self._size):
            part, counts = (call.input(parts[rank]), self._one(rank, parts[rank])) if parts else (None, [])
            call.add(Comm.scatter, part, ours if rank == self._rank else nothing, root=root, counts=counts)
        return self._run(call, outputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int], opts: Any = None
    ) -> Work:
        # One rank's splits may be even while another's are not, so all take the uneven form.
        call = Call(input)
        counts = {"sent": self._counts(input, sent), "received": self._counts(output, received)}
        call.add(Comm.all_to_all, call.input(_spared([input], [output])[0]), call.output(output), **counts)
        return self._run(call, [output], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call, rank, size = Call(_first(inputs)), self._rank, self._size
        inputs = _spared(self._parts(inputs, self._parts(outputs, None)[rank]), outputs)
        for distance in range(size):
            to, source = (rank + distance) % size, (rank - distance) % size
            counts = {"sent": self._one(to, inputs[to]), "received": self._one(source, outputs[source])}
            call.add(Comm.all_to_all, call.input(inputs[to]), call.output(outputs[source]), **counts)
        return self._run(call, outputs, opts)

    # Their names up to PyTorch 2.12.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _root(self, opts: Any) -> int:
        root: int = getattr(opts, "rootRank", opts or 0)
        if not 0 <= root < self._size:
            raise ArgumentError(f"invalid root rank: there is no rank {root} among {self._size} ranks")
        return root

    def _parts(self, tensors: Tensors, own: Tensor | None) -> Tensors:
        """Checks a list that has a tensor for each rank, so that no step but the first can refuse it."""
        if len(tensors) != self._size:
            raise ArgumentError(f"the list has {len(tensors)} tensors, but there are {self._size} ranks")
        if own is not None:
            if any(tensor.dtype is not own.dtype for tensor in tensors):
                raise ArgumentError(f"the list has a tensor that is not of type {own.dtype}")
            if (listed := tensors[self._rank].numel()) != own.numel():
                raise ArgumentError(
                    f"this rank's tensor has {own.numel()} elements, but its place in the list has {listed}"
                )
        return tensors

    def _one(self, rank: int, part: Tensor) -> list[int]:
        """Counts in which only `rank` has a part."""
        counts = [0] * self._size
        counts[rank] = part.numel()
        return counts

    def _counts(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """Elements for each rank, from its rows."""
        if not rows:
            if tensor.dim() > 0 and tensor.size(0) % self._size:
                raise ArgumentError(f"{tensor.size(0)} rows do not divide among {self._size} ranks")
            return [tensor.numel() // self._size] * self._size
        if len(rows) != self._size or min(rows) < 0 or sum(rows) != tensor.size(0):
            raise ArgumentError(f"{rows} does not split {tensor.size(0)} rows among {self._size} ranks")
        row = math.prod(tensor.shape[1:])
        return [count * row for count in rows]


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ArgumentError(f"each rank passes one tensor, or one list of them, not {len(items)}")
    return items[0]


def _first(tensors: Tensors) -> Tensor:
    if not tensors:
        raise ArgumentError("the list of tensors is empty")
    return tensors[0]


def _spared(inputs: Tensors, outputs: Tensors, in_place: int | None = None) -> Tensors:
    """`inputs`, with a copy of each that an output overlaps, except for the one that may be `in_place`."""
    written = [(start := output.data_ptr(), start + output.nbytes) for output in outputs]
    spared = list(inputs)
    for at, input in enumerate(inputs):
        start = input.data_ptr()
        end = start + input.nbytes
        if at != in_place and any(low < end and start < high for low, high in written):
            spared[at] = input.detach().clone()
    return spared


def _operator(opts: Any) -> tuple[str, Any]:
    """The operator's name, and the factor of a pre-multiplied sum. `opts` may be the operator itself."""
    if opts is None:
        return "sum", None
    op = getattr(opts, "reduceOp", opts)
    kind = getattr(op, "op", op)
    if name := _OPERATORS.get(kind):
        return name, None
    if kind != dist.ReduceOp.PREMUL_SUM:
        raise ArgumentError(f"{kind} is not an operator")
    return "sum", op.__getstate__()[1]


def _term(call: Call, tensor: Tensor, factor: Any) -> Region:
    """What this rank contributes to a reduction."""
    return call.input(tensor if factor is None else (tensor.detach() * factor).to(tensor.dtype))


def _reduced_in_place(call: Call, tensor: Tensor, factor: Any) -> tuple[Region, ...]:
    if factor is None:
        return (call.output(tensor, is_read=True),)
    return _term(call, tensor, factor), call.output(tensor)
