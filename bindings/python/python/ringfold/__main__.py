"""The `ringfold` command."""

import signal
import sys

from ._native import command


def main() -> int:
    # The interpreter does not run again until the command ends, so its handler would swallow Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a directory named "ringfold" in the current one from being taken for the package.
    return command(sys.argv, [sys.executable, "-P", "-m", "ringfold"])


if __name__ == "__main__":
    sys.exit(main())
