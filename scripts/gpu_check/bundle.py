"""Builds the bundle: everything that the check needs on a machine without Rust or a network."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).resolve().parent.parent
"""The folder of the script: the bundle itself, or `scripts` in a checkout."""
CHECKOUT = HOME.parent
BUILT = CHECKOUT / "target" / "gpu-check"
LIMIT = 40 << 20
FILES = [
    "scripts/gpu-check",
    "bindings/python/benches/gloo.py",
    "bindings/python/benches/timing.py",
    "bindings/nccl/tests/torch_ddp_fsdp.py",
]
FOLDERS = {"scripts/gpu_check": "gpu_check", "bindings/python/python": "python"}
# Each binary's name in the bundle, by the kind and name of its Cargo target.
BINARIES = {
    ("bin", "ringfold"): "ringfold",
    ("cdylib", "nccl"): "libnccl.so.2",
    ("cdylib", "ringfold_python"): "python/ringfold/_native.abi3.so",
    ("test", "cuda"): "cuda-tests",
    ("test", "conformance"): "conformance-tests",
    ("test", "questions"): "questions",
    ("bench", "gpu"): "gpu-bench",
}


def build() -> int:
    targets = ["--lib" if kind == "cdylib" else f"--{kind}={name}" for kind, name in BINARIES]
    command = ["cargo", "build", "--release", "--workspace", "--message-format=json-render-diagnostics"]
    cargo = subprocess.run(
        [*command, *set(targets)], cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=False
    )
    if cargo.returncode != 0:
        return cargo.returncode
    shutil.rmtree(BUILT, ignore_errors=True)
    for folder, copy in FOLDERS.items():
        shutil.copytree(CHECKOUT / folder, BUILT / copy, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for file in FILES:
        shutil.copy(CHECKOUT / file, BUILT)
    for message in map(json.loads, cargo.stdout.splitlines()):
        if message["reason"] == "compiler-artifact":
            name = BINARIES.get((message["target"]["kind"][0], message["target"]["name"]))
            if name:
                binary = message["executable"] or next(f for f in message["filenames"] if f.endswith(".so"))
                subprocess.run(["strip", "-o", BUILT / name, binary], check=True)
    git = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(git, cwd=CHECKOUT, capture_output=True, text=True, check=False).stdout
    (BUILT / "commit").write_text(commit.strip() or "unknown")
    size = sum(file.stat().st_size for file in BUILT.rglob("*"))
    print(f"{BUILT}: {size / (1 << 20):.1f} MiB")
    if size >= LIMIT:
        sys.exit(f"gpu-check: the bundle must stay under {LIMIT >> 20} MiB")
    return 0


def unpack(scratch: Path) -> Path:
    """Return a copy of the bundle, which may have lost its modes on the way here, or be read-only."""
    source = HOME if (HOME / "commit").exists() else BUILT
    if not (source / "commit").exists():
        sys.exit(f"gpu-check: there is no bundle in {source}; make one with `scripts/gpu-check build`")
    copy = scratch / "bundle"
    shutil.copytree(source, copy, copy_function=shutil.copyfile)
    for name in BINARIES.values():
        (copy / name).chmod(0o755)
    return copy
