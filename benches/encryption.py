#!/usr/bin/env python3
"""Times all-reduce between two hosts that are network namespaces, with encryption and with checksums.

    cargo build --release && benches/encryption.py [BASELINE]

BASELINE is another `ringfold` command to time beside them, such as that of 0.1.0, which protects nothing.
It needs Linux, iproute2 and user namespaces. It runs inside namespaces of its own, and leaves nothing behind.
"""

import os
import statistics
import sys

from network import RINGFOLD, plug_in, run_ranks, sh

HOSTS = ["left", "right"]
ROUNDS = 5


def connect_hosts() -> None:
    for name in HOSTS:
        sh(f"ip netns add {name}")
    sh(f"ip link add eth0 netns {HOSTS[0]} type veth peer eth0 netns {HOSTS[1]}")
    for host, name in enumerate(HOSTS):
        plug_in(name, "eth0", host)


def seconds(command: str, encryption: int, size: int, calls: int) -> float:
    """The time of one all-reduce of `size` bytes, with each rank on a core of its own."""
    cores = sorted(os.sched_getaffinity(0))
    bench = [command, "bench", "--json", *f"-b {size} -e {size} -n {calls} -w 1 -a 3".split()]
    commands = [
        (host, ["taskset", "-c", str(cores[at % len(cores)]), *bench]) for at, host in enumerate(HOSTS)
    ]
    [result] = run_ranks(commands, RINGFOLD_ENCRYPTION=str(encryption)).values()
    return result["time_us"] / 1e6


def compare(contenders: dict[str, tuple[str, int]], size: int, calls: int) -> dict[str, float]:
    """The median time of each contender. They take turns, so that a change in the machine hits all alike."""
    rounds = [
        {name: seconds(*contender, size, calls) for name, contender in contenders.items()}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def main() -> None:
    if sys.argv[1:2] != ["--inside"]:
        os.execvp("unshare", ["unshare", "-Urnm", sys.executable, __file__, "--inside", *sys.argv[1:]])
    sh("mount -t tmpfs tmpfs /run")
    connect_hosts()
    contenders = {"encrypted": (str(RINGFOLD), 1), "checksums": (str(RINGFOLD), 0)}
    if len(sys.argv) > 2:
        contenders["baseline"] = (sys.argv[2], 0)

    for name, time in compare(contenders, 8, 5000).items():
        print(f"8 B, {name}: {time * 1e6:.2f} µs")
    for size, calls in ((1 << 20, 100), (32 << 20, 4)):
        for name, time in compare(contenders, size, calls).items():
            print(f"{size >> 20} MiB, not shaped, {name}: {size / time / 1e9:.2f} GB/s")

    # With two ranks, each sends as many bytes as the buffer has.
    size = 32 << 20
    for gigabits in (1, 5):
        for name in HOSTS:
            sh(f"tc -n {name} qdisc replace dev eth0 root tbf rate {gigabits}gbit burst 256kb latency 20ms")
        time = seconds(*contenders["encrypted"], size, gigabits + 1)
        print(
            f"32 MiB at {gigabits} Gbit/s, encrypted: {8 * size / time / gigabits / 1e9:.1%} of the line rate"
        )


if __name__ == "__main__":
    main()
