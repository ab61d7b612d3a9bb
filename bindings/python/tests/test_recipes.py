"""Runs each recipe on Gloo, and unchanged on Ringfold, and compares the losses.

Some of these frameworks contact other addresses, so each runs in a network namespace with only loopback.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[1] / "recipes"
ONLY_LOOPBACK = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
ONLY_LOOPBACK += ["--mount-proc", "sh", "-c", 'ip link set lo up && "$@"', "-"]
TWO_RANKS = [sys.executable, "-m", "ringfold", "run", "-n", "2", "--"]
SLOW = ["trainer", "accelerate", "deepspeed", "ray"]


def losses(name, **settings):
    """The losses of a run, and whether Ringfold carried any collective of it."""
    with tempfile.TemporaryDirectory() as directory:
        command = [
            *ONLY_LOOPBACK,
            *([] if name == "ray" else TWO_RANKS),
            sys.executable,
            RECIPES / f"with_{name}.py",
        ]
        environment = os.environ | settings | {"HF_HUB_OFFLINE": "1", "RINGFOLD_TRACE": directory}
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
        assert run.returncode == 0, run.stdout + run.stderr
        is_on_ringfold = any(re.search("reduce|send", it.read_text()) for it in Path(directory).iterdir())
    return json.loads(re.search(r"losses: (\[.*\])", run.stdout)[1]), is_on_ringfold


@pytest.mark.parametrize(
    "name", ["pipelining", "lightning", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_a_recipe_has_the_same_losses_as_on_gloo(name):
    if name in ["trainer", "accelerate"]:
        from huggingface_hub import snapshot_download

        files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt"]
        snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    on_gloo, is_on_ringfold = losses(name)
    assert len(set(on_gloo)) == 4 and not is_on_ringfold
    # With two ranks there is only one order to add in.
    assert losses(name, RINGFOLD_REPLACE="gloo") == (on_gloo, True)


@pytest.mark.slow
def test_torchft_can_reconfigure_the_group():
    program = Path(__file__).with_name("reconfigure.py")
    subprocess.run([*ONLY_LOOPBACK, sys.executable, program], timeout=200, check=True)
