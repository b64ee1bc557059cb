"""Runs the parts that are asked for, and prints each figure as it comes."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import attrs

from benchmarks._blocked import blocked
from benchmarks._commands import commands
from benchmarks._figures import HEADING, Figure
from benchmarks._growth import growth, history
from benchmarks._lending import lending
from benchmarks._neighbours import neighbours
from benchmarks._processes import BUSYBOX
from benchmarks._readers import readers
from benchmarks._sizes import Sizes
from benchmarks._starts import docker, overlap, podman, starts
from benchmarks._templates import templates
from benchmarks._weight import weight

_PARTS: dict[str, Callable[[Sizes], Iterator[Figure]]] = {
    part.__name__: part
    for part in (
        starts,
        weight,
        docker,
        overlap,
        podman,
        neighbours,
        lending,
        growth,
        history,
        templates,
        readers,
        blocked,
        commands,
    )
}


def _read_arguments() -> tuple[Sequence[str], Sizes]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure corelet beside real Nomad, on a host that is otherwise quiet.",
        epilog="`neighbours` and `lending` draw in build/. Exits with 1 if a target is missed.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", default=list(_PARTS), help="What to measure.")
    for field in attrs.fields(Sizes):
        flag = f"--{field.name.replace('_', '-')}"
        parser.add_argument(
            flag, type=int, metavar="N", default=field.default, help=field.metadata["help"]
        )
    sizes = vars(parser.parse_args())
    parts = sizes.pop("parts")
    for name in set(parts) - _PARTS.keys():
        parser.error(f"there is no part {name!r}: choose from {', '.join(_PARTS)}")
    if min(sizes.values()) < 1:
        parser.error("every size must be at least 1")
    return parts, Sizes(**sizes)


def main() -> int:
    parts, sizes = _read_arguments()
    if os.geteuid() != 0:
        sys.exit("cannot start the agents: run this as root")
    for program in (
        BUSYBOX,
        "dockerd",
        "podman",
        "nomad-driver-podman",
        os.environ.get("NOMAD", "nomad"),
    ):
        if not shutil.which(program):
            sys.exit(f"cannot find {program}: `make bench` installs it")
    print(HEADING)
    is_missed, began = False, time.monotonic()
    for name in parts:
        print(
            f"{name} (at {time.monotonic() - began:.0f} s, load {os.getloadavg()[0]:.2f})",
            flush=True,
        )
        for figure in _PARTS[name](sizes):
            print(figure, flush=True)
            is_missed |= figure.is_missed
    return int(is_missed)


sys.exit(main())
