"""Finds the GPUs, NVRTC, NCCL, PyTorch and the sanitizer."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from . import bundle
from .runner import FailedError, NotRunError, Runner, fields

STAND_IN = "Ringfold stand-in"


def nvrtc_on_python_path() -> Path | None:
    """Return the folder of pip's NVRTC, which PyTorch's wheels depend on."""
    files = (file for site in sys.path for file in Path(site).glob("nvidia/*/lib/libnvrtc.so.*"))
    return next((file.parent for file in files), None)


@dataclass
class Machine:
    """What was found here."""

    cuda: dict[str, str]
    nccl: Path | None
    sanitizer: str | None
    torch: str | None

    @property
    def is_stand_in(self) -> bool:
        return self.cuda.get("gpu") == STAND_IN

    @property
    def has_mps(self) -> bool:
        return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()

    @property
    def gpus(self) -> int:
        return int(self.cuda.get("gpus", 0))

    def first_gpus(self, count: int) -> dict[str, str]:
        """Return the variables that leave a command the first of the GPUs that the user allows."""
        allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        return {"CUDA_VISIBLE_DEVICES": ",".join(allowed[:count]), "STAND_IN_DEVICES": str(count)}

    def torch_device(self) -> str:
        """PyTorch's own kernels are machine code, which the stand-in cannot run."""
        if not self.torch:
            raise NotRunError("PyTorch is missing")
        return "cpu" if self.is_stand_in else "cuda"

    @staticmethod
    def survey(run: Runner, nccl: Path | None) -> Machine:
        describe = [run.bundle / "gpu-bench", "describe"]
        cuda = fields(run(describe, 30))
        paths = [path for path in run.environment.get("LD_LIBRARY_PATH", "").split(":") if path]
        wheel = None if "nvrtc" in cuda else nvrtc_on_python_path()
        if wheel:
            run.environment["LD_LIBRARY_PATH"] = ":".join([*paths, str(wheel)])
            cuda = fields(run(describe, 30))
        # Ringfold finds NVRTC by itself, but the conformance tests look only on the loader's path.
        nvrtc = Path(cuda.get("nvrtc file", ""))
        if nvrtc.is_absolute():
            run.environment["LD_LIBRARY_PATH"] = ":".join([*paths, str(nvrtc.parent)])
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        try:
            torch = run(
                [sys.executable, "-c", "from importlib.metadata import version as v; print(v('torch'))"], 20
            )
        except FailedError:
            torch = ""
        if cuda.get("gpu") == STAND_IN:
            return Machine(cuda, nccl or run.bundle / "libnccl.so.2", sanitizer, torch.strip() or None)
        places = [
            *paths,
            *(f"{site}/nvidia/nccl/lib" for site in sys.path),
            *(f"{prefix}/lib" for prefix in (os.environ.get("CONDA_PREFIX", sys.prefix), "/usr/local")),
            *("/usr/local/cuda/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/lib"),
        ]
        files = (Path(place, "libnccl.so.2") for place in places)
        # NVIDIA's library is far larger than a whole bundle, and so is never mistaken for ours.
        found = next((file for file in files if file.is_file() and file.stat().st_size > bundle.LIMIT), None)
        return Machine(cuda, nccl or found, sanitizer, torch.strip() or None)

    def describe(self) -> list[tuple[str, str]]:
        cuda = self.cuda
        return [
            ("GPU", f"{self.gpus} x {cuda['gpu']}" if "gpu" in cuda else "missing"),
            ("Cores", str(len(os.sched_getaffinity(0)))),
            ("Driver", cuda.get("driver") or f"missing: {cuda['no driver']}"),
            (
                "NVRTC",
                f"{cuda['nvrtc']}, {cuda['nvrtc file']}"
                if "nvrtc" in cuda
                else f"missing: {cuda['no nvrtc']}",
            ),
            ("NCCL", str(self.nccl or "missing: pip install nvidia-nccl-cu13, or pass --nccl")),
            ("compute-sanitizer", self.sanitizer or "missing: it comes with the CUDA toolkit"),
            ("PyTorch", self.torch or f"missing from {sys.executable}"),
            (
                "MPS",
                "running" if self.has_mps else "not running, so processes that share a GPU take turns on it",
            ),
        ]
