"""Ringfold as a process group of torchft, which makes it again for each quorum."""

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from .torch import process_group

__all__ = ["ProcessGroupRingfold"]


class ProcessGroupRingfold(ProcessGroupWrapper):
    """Use it in place of torchft's `ProcessGroupGloo`."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        return process_group(store, rank, world_size, self._timeout)

    def getBackendName(self) -> str:
        return "torchft-ringfold"
