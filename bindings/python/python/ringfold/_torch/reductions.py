"""PyTorch's operators, and the sum of sparse tensors."""

from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, ReduceOp, _make_nccl_premul_sum

from .._errors import ArgumentError
from .._native import BackendCalls
from .work import Work

_NAMES = {"SUM": "sum", "AVG": "mean", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}

OPERATORS = [(hash(ReduceOp(getattr(ReduceOp, theirs))), ours) for theirs, ours in _NAMES.items()]
"""The hash of each `ReduceOp`, and Ringfold's name for it."""
OPERATORS.append((hash(_make_nccl_premul_sum(1.0)), "premultiplied"))


def factor_bytes(op: Any, tensor: Tensor) -> bytes:
    """The factor of a pre-multiplied sum, as one element of the type that is reduced."""
    factor = op.__getstate__()[1]
    if isinstance(factor, Tensor):
        factor = factor.item()
    dtype = tensor.dtype
    if not dtype.is_floating_point and factor != int(factor):
        raise ArgumentError(f"the factor {factor} is not a whole number, but the tensor is of type {dtype}")
    return bytes(torch.tensor([factor], dtype=dtype, device="cpu").view(torch.uint8).tolist())


def sum_sparse(size: int, calls: BackendCalls, tensor: Tensor, opts: Any) -> Work:
    """Gathers every rank's entries and adds them up, as Gloo does. The sum is complete on return."""
    if opts.reduceOp != ReduceOp.SUM:
        raise ArgumentError("unsupported reduction: sparse tensors can only be summed")
    blocking = AllgatherOptions()
    blocking.asyncOp = False
    blocking.timeout = opts.timeout
    ours = tensor.detach().coalesce()
    counts = torch.empty(size, dtype=torch.int64, device=tensor.device)
    calls.all_gather_single(counts, counts.new_tensor([ours._nnz()]), blocking)
    indices = [ours.indices().new_empty(ours.sparse_dim(), n) for n in counts.tolist()]
    values = [ours.values().new_empty(n, *ours.values().shape[1:]) for n in counts.tolist()]
    calls.allgather([indices], [ours.indices()], blocking)
    calls.allgather([values], [ours.values()], blocking)
    entries = torch.cat(indices, 1), torch.cat(values)
    with torch.no_grad():
        tensor.copy_(torch.sparse_coo_tensor(*entries, tensor.shape, check_invariants=True).coalesce())
    work = Work()
    work.outputs = [tensor]
    return work
