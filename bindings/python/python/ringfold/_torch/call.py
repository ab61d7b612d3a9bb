"""One call of `torch.distributed`, as calls of a communicator on plain memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._native import Communicator, Region

_DTYPES = {it: str(it).removeprefix("torch.") for it in vars(torch).values() if isinstance(it, torch.dtype)}
_NO_DISPATCH = Tensor.__torch_dispatch__

Step = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Call:
    """Collects steps, which the group then runs. A strided tensor is stood in for by a dense copy."""

    __slots__ = ("copies", "device", "steps", "tensors")

    def __init__(self, first: Tensor) -> None:
        self.device = None if first.is_cpu else first.device
        """`None` for the CPU."""
        if self.device is not None and not first.is_cuda:
            raise ArgumentError(f"Ringfold takes tensors on the CPU or on CUDA, not on {self.device}")
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        """All that the steps touch."""
        self.copies: list[tuple[Tensor, Tensor]] = []
        """Outputs, each with the dense tensor to fill it from once the steps are done."""

    def add(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """Adds a call of a method of `Communicator`."""
        self.steps.append((method, arguments, keywords))

    def input(self, tensor: Tensor) -> Region:
        return self._region(tensor if _is_dense(tensor) else _dense_like(tensor).copy_(tensor.detach()))

    def output(self, tensor: Tensor, *, is_read: bool = False) -> Region:
        if _is_dense(tensor):
            return self._region(tensor)
        dense = _dense_like(tensor)
        if any(step == 0 and n > 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ArgumentError("an expanded tensor cannot take a result, since its elements share memory")
        if is_read:
            dense.copy_(tensor.detach())
        self.copies.append((tensor, dense))
        self.tensors.append(tensor)
        return self._region(dense)

    def nothing(self, like: Tensor) -> Region:
        """No elements, of the type and on the device of `like`."""
        return Region(None, 0, 0, _DTYPES[like.dtype], self.device is not None)

    def _region(self, tensor: Tensor) -> Region:
        device = self.device
        if (not tensor.is_cpu) if device is None else tensor.device != device:
            raise ArgumentError(f"one tensor of the call is on {device or 'cpu'}, and one on {tensor.device}")
        self.tensors.append(tensor)
        return Region(tensor, tensor.data_ptr(), tensor.numel(), _DTYPES[tensor.dtype], device is not None)

    def run(self, comm: Communicator, **how: Any) -> list[Any]:
        return [method(comm, *arguments, **keywords, **how) for method, arguments, keywords in self.steps]

    def copy_back(self) -> None:
        for tensor, dense in self.copies:
            # As with a dense tensor, autograd does not learn of the write.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(dense)


def _is_dense(tensor: Tensor) -> bool:
    """Whether its values lie at `data_ptr()`, in order and as they are."""
    kind = type(tensor)
    return bool(
        (kind is Tensor or kind.__torch_dispatch__ is _NO_DISPATCH)
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
    )


def _dense_like(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise ArgumentError(f"this call does not take a tensor whose layout is {tensor.layout}")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
