#!/usr/bin/env python3
"""Times all-reduce between hosts that are network namespaces: shaped to 1 Gbit/s, and with a delay of 1 ms.

    cargo build --release && benches/network.py

It needs Linux, iproute2 and user namespaces. It runs inside namespaces of its own, and leaves nothing behind.
"""

import fcntl
import json
import os
import secrets
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

RINGFOLD = Path(__file__).resolve().parent.parent / "target" / "release" / "ringfold"
HOSTS = 4
LINE_RATE = 0.125  # in 10^9 bytes a second
DELAY = 0.001


def sh(command: str) -> None:
    subprocess.run(command.split(), check=True)


def shaped_hosts() -> list[str]:
    """Hosts on one bridge, each behind a link that is shaped in both directions."""
    sh("ip link add switch up type bridge")
    names = [f"shaped{host}" for host in range(HOSTS)]
    for host, name in enumerate(names):
        sh(f"ip netns add {name}")
        sh(f"ip link add port{host} up master switch type veth peer eth0 netns {name}")
        plug_in(name, "eth0", host)
        for where in (f"qdisc add dev port{host}", f"-n {name} qdisc add dev eth0"):
            sh(f"tc {where} root tbf rate 1gbit burst 256kb latency 20ms")
    return names


def delayed_hosts() -> list[str]:
    """Hosts whose packets go through a thread that holds each for `DELAY`."""
    names = [f"delayed{host}" for host in range(HOSTS)]
    tunnels = []
    for host, name in enumerate(names):
        tunnels.append(os.open("/dev/net/tun", os.O_RDWR))
        set_interface = 0x400454CA
        bare_packets = 0x1001
        fcntl.ioctl(tunnels[host], set_interface, struct.pack("16sH", f"tun{host}".encode(), bare_packets))
        sh(f"ip netns add {name}")
        sh(f"ip link set tun{host} netns {name}")
        plug_in(name, f"tun{host}", host)
    threading.Thread(target=relay, args=(tunnels,), daemon=True).start()
    return names


def relay(tunnels: list[int]) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        timeout = max(0.0, held[0][0] - time.monotonic()) if held else None
        for tunnel in select.select(tunnels, [], [], timeout)[0]:
            held.append((time.monotonic() + DELAY, os.read(tunnel, 2048)))
        while held and held[0][0] <= time.monotonic():
            packet = held.popleft()[1]
            if packet[0] >> 4 == 4 and 1 <= packet[19] <= len(tunnels):
                os.write(tunnels[packet[19] - 1], packet)


def plug_in(name: str, device: str, host: int) -> None:
    sh(f"ip -n {name} address add 192.0.2.{host + 1}/24 dev {device}")
    sh(f"ip -n {name} link set {device} up")
    sh(f"ip -n {name} link set lo up")


def run_ranks(commands: list[tuple[str, list[str]]], **variables: str) -> dict[str, dict[str, float]]:
    """Runs a `ringfold bench --json` for each rank, on its host. Returns each algorithm's figures out of place."""
    world = {
        "RINGFOLD_SIZE": str(len(commands)),
        "RINGFOLD_ADDRESS": "192.0.2.1:29500",
        "RINGFOLD_TOKEN": secrets.token_hex(),
        "RINGFOLD_TIMEOUT": "30",
    }
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *command],
            env=os.environ | world | variables | {"RINGFOLD_RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, (host, command) in enumerate(commands)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        sys.exit("a rank failed")
    return {
        result["library"]: result for result in json.loads(outputs[0])["results"] if not result["in_place"]
    }


def bench(hosts: list[str], flags: str, sockets: str = "auto") -> dict[str, dict[str, float]]:
    command = [str(RINGFOLD), "bench", "--json", "-a", "3", *flags.split()]
    return run_ranks([(host, command) for host in hosts], RINGFOLD_SOCKETS=sockets)


def gain_from_sockets(hosts: list[str], size: str) -> float:
    one, four = (
        bench(hosts, f"-b {size} -e {size} -n 1", sockets)["ringfold"]["time_us"] for sockets in "14"
    )
    return one / four


def main() -> None:
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "-Urnm", sys.executable, __file__, "--inside"])
    sh("mount -t tmpfs tmpfs /run")
    long = "-b 32M -e 32M -n 1 -w 0 --algo auto,ring"

    hosts = shaped_hosts()
    for name, result in bench(hosts, long).items():
        print(
            f"4 hosts, 32 MiB, {name}: {result['busbw_gbps'] / LINE_RATE:.1%} of the line rate as bus bandwidth"
        )
    for layout, order in (("in blocks", [0, 0, 1, 1]), ("by turns", [0, 1, 0, 1])):
        results = bench([hosts[host] for host in order], long)
        ratio = results["ring"]["time_us"] / results["ringfold"]["time_us"]
        print(f"2 hosts of 2 ranks {layout}, 32 MiB: {ratio:.2f}x sooner than a flat ring")

    print(
        f"2 hosts, 32 MiB: {gain_from_sockets(hosts[:2], '32M'):.2f}x sooner with four sockets than with one"
    )

    hosts = delayed_hosts()
    for name, result in bench(hosts, "-b 64 -e 64 -n 50 --algo auto,ring").items():
        print(f"4 hosts, 64 B, {name}: {result['time_us'] / 1e6 / DELAY:.2f} one-way trips")
    for host in hosts:
        sh(f"ip -n {host} route replace 192.0.2.0/24 dev tun{host[-1]} window 16384")
    print(
        f"2 hosts, 4 MiB, each flow held back by its window: {gain_from_sockets(hosts[:2], '4M'):.2f}x sooner with four"
    )


if __name__ == "__main__":
    main()
