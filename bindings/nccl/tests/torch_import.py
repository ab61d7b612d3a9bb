"""Checks that a CUDA build of PyTorch resolves NCCL to the preloaded library. It needs no GPU.

LD_PRELOAD=LIBRARY python torch_import.py LIBRARY
"""

import ctypes
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def address(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(library[name], ctypes.c_void_p).value


def main() -> None:
    assert torch.version.cuda and dist.is_nccl_available(), "this build has no NCCL backend"
    ours = ctypes.CDLL(sys.argv[1], os.RTLD_NOLOAD)
    everywhere = ctypes.CDLL(None)
    assert address(everywhere, "ncclAllReduce") == address(ours, "ncclAllReduce")

    # This goes through libtorch_cuda's own link to NCCL, and only Ringfold's ids begin like this.
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    assert torch.cuda.nccl.unique_id().startswith(b"RFI"), "PyTorch calls another NCCL"

    lines = Path("/proc/self/maps").read_text().splitlines()
    mapped = sorted({line.split(maxsplit=5)[-1] for line in lines if "libnccl" in line})
    print(f"PyTorch {torch.__version__} imports and calls Ringfold; mapped: {', '.join(mapped)}")


if __name__ == "__main__":
    main()
