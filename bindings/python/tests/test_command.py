"""The `ringfold` command that the package installs."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys, time, numpy, ringfold
comm = ringfold.Communicator()
values = numpy.arange(3) + comm.rank
time.sleep(comm.rank / 2)  # Rank 0 ends first, and does not close.
comm.broadcast(values)
sys.stdout.write(f"{comm.rank} {values} {'torch' in sys.modules}\\n")
"""


def command(*arguments):
    program = Path(sys.executable).with_name("ringfold")
    return subprocess.run([program, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_command_starts_ranks_that_need_no_pytorch_and_leave_at_exit():
    output = command("run", "-n", "2", "--", sys.executable, "-c", PROGRAM)
    assert sorted(output.splitlines()) == ["0 [0 1 2] False", "1 [0 1 2] False"]


def test_the_command_can_start_itself():
    assert "all_reduce" in command("bench", "-n", "2", "-b", "8", "-e", "8")
