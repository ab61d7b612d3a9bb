"""Contiguous stand-ins for the tensors whose memory the library cannot use as it is.

Those are strided CUDA tensors, lazily negated or conjugated views, and subclasses that hold no memory.
"""

import torch
from torch import Tensor

from .._errors import ArgumentError

_NO_DISPATCH = Tensor.__torch_dispatch__


class Staging:
    """The tensors of one call."""

    def __init__(self, on_gpu: bool) -> None:
        self.device = None if on_gpu else torch.device("cpu")
        self.tensors: list[Tensor] = []
        """All that the call touches."""
        self._copies: list[tuple[Tensor, Tensor]] = []
        """Outputs, each with the stand-in to fill it from."""
        self._written: set[int] = set()

    def read(self, tensor: Tensor) -> Tensor:
        self._note(tensor)
        return tensor if _is_contiguous(tensor) else self._stand_in(tensor).copy_(tensor.detach())

    def write(self, tensor: Tensor) -> Tensor:
        self._note(tensor)
        # A list of outputs may name one tensor several times. Its last value then wins, as on NCCL.
        if _is_contiguous(tensor) and tensor.data_ptr() not in self._written:
            self._written.add(tensor.data_ptr())
            return tensor
        if any(stride == 0 and n > 1 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ArgumentError("an expanded tensor cannot take a result, since its elements share memory")
        stand_in = self._stand_in(tensor)
        self._copies.append((tensor, stand_in))
        return stand_in

    def update(self, tensor: Tensor) -> Tensor:
        stand_in = self.write(tensor)
        return tensor if stand_in is tensor else stand_in.copy_(tensor.detach())

    def copy_back(self) -> None:
        copies, self._copies = self._copies, []
        for tensor, stand_in in copies:
            # As with a contiguous tensor, autograd does not learn of the write.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(stand_in)

    def _note(self, tensor: Tensor) -> None:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ArgumentError(f"Ringfold takes tensors on the CPU or on CUDA, not on {tensor.device}")
        if self.device is None and tensor.is_cuda:
            self.device = tensor.device
        if tensor.device != self.device:
            where = self.device or "CUDA"
            raise ArgumentError(f"one tensor of the call is on {where}, and one on {tensor.device}")
        if tensor.layout is not torch.strided:
            raise ArgumentError(f"this call does not take a tensor whose layout is {tensor.layout}")
        self.tensors.append(tensor)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        self.tensors.append(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device))
        return self.tensors[-1]


def _is_contiguous(tensor: Tensor) -> bool:
    """Whether its values lie at `data_ptr()`, in order and as they are."""
    has_memory = type(tensor).__torch_dispatch__ is _NO_DISPATCH
    return bool(has_memory and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj()))
