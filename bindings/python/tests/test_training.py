import os
import subprocess
import sys
from pathlib import Path


def test_ddp_and_fsdp2_match_gloo_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = ["--nproc-per-node=2", Path(__file__).with_name("train.py"), "gpt2"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RINGFOLD_")}
    run = subprocess.run(
        [*torchrun, *program], env=environment, stdout=subprocess.PIPE, timeout=240, check=True
    )
    assert run.stdout.count(b"0.0e+00 from Gloo") == 2


def test_a_job_whose_ranks_are_killed_and_replaced_ends_with_the_same_bits():
    example = Path(__file__).parents[1] / "examples" / "elastic_training.py"
    run = subprocess.run([sys.executable, example], stdout=subprocess.PIPE, timeout=240, check=True)
    assert b"the same weights" in run.stdout
