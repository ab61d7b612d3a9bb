import re
import subprocess
import sys
from pathlib import Path

import pytest

SNIPPETS = re.findall(
    r"^```python\n(.*?)^```", (Path(__file__).parents[3] / "README.md").read_text(), re.M | re.S
)
LAUNCHERS = [
    ["ringfold", "run", "-n", "2", "--", sys.executable],
    ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
]


@pytest.mark.parametrize(
    ("snippet", "launcher"), list(zip(SNIPPETS, LAUNCHERS, strict=True)), ids=["arrays", "torch"]
)
def test_the_readme_runs(snippet, launcher, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(snippet)
    subprocess.run([sys.executable, "-m", *launcher, program], timeout=120, check=True)
