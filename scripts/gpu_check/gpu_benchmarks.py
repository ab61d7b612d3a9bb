"""The steps that time the GPU path, and their targets."""

from __future__ import annotations

import functools
import shutil
import sys
from pathlib import Path
from typing import Any

from .runner import NotRunError, fields
from .timing import GIB, KIB, MIB, Timer, Times, mean_ratio, read_times

LARGE = 256 * MIB
THREADS = ["-t", "2"]
# Threads then take the path of processes with a GPU each: queues, and one kernel that spins.
QUEUES = {"RINGFOLD_GPU_WAIT": "kernel"}
MEAN = "All-reduce from 1 KiB, geometric mean"


class GpuBenchmarks(Timer):
    def on_gpus(self, gpus: int, flags: list[Any], largest: int = GIB, **variables: str) -> dict[str, Times]:
        return self.sweep(
            ["--memory=cuda", *flags], largest, (), **self.machine.first_gpus(gpus), **variables
        )

    def helper(self, *arguments: Any, **variables: str) -> str:
        return self.run.measure(
            [self.run.bundle / "gpu-bench", *arguments], 60, **self.machine.first_gpus(1), **variables
        )

    def main_path(self) -> None:
        """Time what PyTorch and vLLM use, as closely as this machine's GPUs allow."""

        def alone(title: str, gpus: int, flags: list[Any], **variables: str) -> Times:
            times = self.on_gpus(gpus, flags, LARGE, **variables)
            self.report.times(title, times)
            return times["ringfold"]

        def ran(title: str, gpus: int, flags: list[Any], **variables: str) -> None:
            self.report.check(
                f"Timed: {title}", lambda: f"{len(alone(title, gpus, flags, **variables))} sizes, all right"
            )

        def target(title: str, bound: float, gpus: int, flags: list[Any], **variables: str) -> None:
            name = f"All-reduce of 1 KiB, {title}"
            self.report.target(name, lambda: alone(title, gpus, flags, **variables)[KIB], bound, " µs")

        target("two threads through the queues", 8, 1, THREADS, **QUEUES)
        target("two threads, direct", 8, 1, THREADS)
        ran("two processes on one GPU, over IPC", 1, ["--ranks", 2])
        ran("two processes on one GPU, graph replay", 1, ["--ranks", 2, "-G", 3])
        ran("two threads through the queues, behind stream waits", 1, THREADS, RINGFOLD_GPU_WAIT="stream")
        gpus = min(self.machine.gpus, 8)
        if gpus > 1:
            target(f"a process on each of {gpus} GPUs", 6, gpus, ["--ranks", gpus])
            ran(f"a process on each of {gpus} GPUs, graph replay", gpus, ["--ranks", gpus, "-G", 3])

    def plain_copy(self, name: str) -> float:
        return float(fields(self.helper("copies", self.fit(LARGE)))[f"{name} seconds"])

    def seconds(self, flags: str, kind: str = "f32") -> float:
        sizes = ["-b", self.fit(LARGE), "-e", self.fit(LARGE)]
        records = self.bench([*flags.split(), "--memory=cuda", *sizes], (), **self.machine.first_gpus(1))
        return float(next(r["time_us"] for r in records if r["type"] == kind and not r["in_place"])) / 1e6

    def reduction_rate(self, kind: str, operands: int) -> float:
        """Compare bytes read and written; a copy has one operand and one result."""
        flags = "all-reduce -g 1 -o mulsum" if operands == 1 else f"reduce -g {operands}"
        rate = (operands + 1) / self.seconds(f"{flags} -d f16,bf16,f32,f64", kind)
        return rate / (2 / self.plain_copy("device copy"))

    def pinned_rate(self) -> float:
        """A broadcast takes each byte down to the host and up again, as the plain copies do."""
        return self.plain_copy("pinned copies") / self.seconds("broadcast -t 2 --link shm")

    def first_collective(self, *, is_warm: bool) -> float:
        cache = str(self.scratch / "cold")
        output = self.helper("first", XDG_CACHE_HOME=cache, CUDA_CACHE_DISABLE="1")
        if is_warm:
            output = self.helper("first", XDG_CACHE_HOME=cache)
        return float(fields(output)["first collective seconds"])

    def rates(self) -> None:
        target = self.report.target
        target("First collective, cold kernel cache", lambda: self.first_collective(is_warm=False), 1, " s")
        target("First collective, warm kernel cache", lambda: self.first_collective(is_warm=True), 0.2, " s")
        for operands, name in ((1, "one operand"), (2, "two ranks' operands")):
            for kind in ("f16", "bf16", "f32", "f64"):
                measure = functools.partial(self.reduction_rate, kind, operands)
                target(f"Reduction of {name}, {kind}, 256 MiB, to a device-to-device copy", measure, 0.9, "%")
        target("Pinned host slots, 256 MiB, to plain pinned copies", self.pinned_rate, 0.8, "%")

    def nccl(self, oldest: int = 0) -> tuple[Path, str]:
        """Return NCCL's file and version. `oldest` is 230 for version 2.30."""
        nccl = self.machine.nccl
        if not nccl:
            raise NotRunError("NCCL is missing")
        ask = "import ctypes as c, sys; v = c.c_int(); c.CDLL(sys.argv[1]).ncclGetVersion(c.byref(v)); print(v.value)"
        code = int(self.run.measure([sys.executable, "-c", ask, nccl], 20))
        version = f"{code // 10000}.{code // 100 % 100}.{code % 100}"
        if code // 100 < oldest and not self.machine.is_stand_in:
            raise NotRunError(
                f"NCCL {version} cannot put two threads on one GPU; pass --nccl with 2.30 or newer"
            )
        return nccl, version

    def compare(self, title: str, times: dict[str, Times], rival: str) -> float:
        self.report.times(title, times)
        return mean_ratio(times[rival], times["ringfold"])

    def threads_beside_nccl(self) -> float:
        nccl, version = self.nccl(oldest=230)
        times = self.on_gpus(1, [*THREADS, "--against", nccl], GIB, **QUEUES)
        return self.compare(f"Two threads through the queues, beside NCCL {version}", times, "nccl")

    def sockets_beside_nccl(self) -> float:
        """Two threads with a copy of the library each: that needs no time slicing, and no new NCCL."""
        nccl, version = self.nccl()
        sockets = {
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_P2P_DISABLE": "1",
            "NCCL_SHM_DISABLE": "1",
            "NCCL_IB_DISABLE": "1",
        }
        times = {}
        for name, library in (("ringfold", self.run.bundle / "libnccl.so.2"), ("nccl", nccl)):
            copy = shutil.copyfile(library, self.scratch / f"{name}-copy.so")
            times[name] = read_times(self.helper("two-copies", library, copy, *self.sizes(LARGE), **sockets))
        return self.compare(f"Two threads over TCP, beside NCCL {version}", times, "nccl")

    def gpus_for_processes(self, most: int) -> int:
        """Return how many GPUs to use, unless processes would take turns on one and a ratio would show only that."""
        if self.machine.gpus == 1 and not self.machine.has_mps:
            raise NotRunError("processes take turns on the one GPU; it needs MPS or a second GPU")
        return min(self.machine.gpus, most)

    def processes_beside_nccl(self) -> float:
        gpus = self.gpus_for_processes(8)
        nccl, version = self.nccl(oldest=230 if gpus == 1 else 0)
        times = self.on_gpus(gpus, ["--ranks", max(gpus, 2), "--against", nccl])
        return self.compare(f"{max(gpus, 2)} processes, beside NCCL {version}", times, "nccl")

    def processes_beside_gloo(self) -> float:
        device = self.machine.torch_device()
        gpus = self.gpus_for_processes(2)
        times = self.on_gpus(gpus, ["--ranks", 2, "--link", "tcp"], LARGE)
        times["gloo"] = self.gloo(device, 2, LARGE, **self.machine.first_gpus(gpus))
        return self.compare("Two processes over TCP, beside Gloo", times, "gloo")

    def rivals(self) -> None:
        target = self.report.target
        target(f"{MEAN}, processes, to NCCL", self.processes_beside_nccl, 1, "x")
        target(f"{MEAN}, two threads through the queues, to NCCL", self.threads_beside_nccl, 2, "x")
        target(f"{MEAN}, two threads over TCP, to NCCL's sockets", self.sockets_beside_nccl, 2, "x")
        target(f"{MEAN}, two processes over TCP, to Gloo", self.processes_beside_gloo, 2, "x")
