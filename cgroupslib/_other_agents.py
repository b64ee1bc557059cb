"""Finds other agents that hand out cpus on this host, as far as this user can see them."""

import contextlib
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Literal

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._claim import LOCK_FILE, PARENTS_START, parent_byte, runtime_directory
from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._layout import Layout
from corelet.cgroupslib.backends._task_rules import borrow_beside

_LOCK = re.compile(r"(?m)^\d+: POSIX +\w+ +\w+ +(\d+) (\S+) (\d+) (\d+)$")
_SIDE = re.compile(r"(?:(.+)[.-])?(share|reserve)(?:\.slice)?")


@attrs.frozen(kw_only=True)
class OtherAgent:
    kind: Literal["corelet", "nomad", "tasks"]  # The last is a tree of cgroups with processes.
    cpus: CpuSet  # Those that it may hand out. Empty if it does not show them.
    pid: int = 0
    cgroup: Path | None = None
    has_our_parent: bool = False


def find_other_agents(layout: Layout, parent: str) -> list[OtherAgent]:
    trees = _trees(layout.with_cpusets.top) if layout.with_cpusets else {}
    stem = parent.strip("/").removesuffix(".slice")
    busy = [
        OtherAgent(kind="tasks", cpus=_cpus(sides), cgroup=tree, has_our_parent=tree.stem == stem)
        for tree, sides in trees.items()
        if files.pids_below(*sides, borrow_beside(sides[1]))
    ]
    nomads = [side for tree, sides in trees.items() if tree.stem == "nomad" for side in sides]
    return [*_corelets(parent), *_nomad_clients(nomads), *busy]


def _corelets(parent: str) -> list[OtherAgent]:
    """Find other corelets in /proc/locks. Trying their locks could turn a starting one away."""
    claims = set()
    for directory in runtime_directory(), Path("/run/corelet"), *Path("/tmp").glob("corelet-*"):
        with contextlib.suppress(OSError):
            found = (directory / LOCK_FILE).stat()
            claims.add(f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino}")
    held: dict[int, list[range]] = defaultdict(list)
    for pid, file, first, last in _LOCK.findall(files.read_if_present(Path("/proc/locks"))):
        if file in claims:
            held[int(pid)].append(range(int(first), int(last) + 1))
    return [
        OtherAgent(
            kind="corelet",
            pid=pid,
            cpus=CpuSet.of(cpu for span in spans if span.start < PARENTS_START for cpu in span),
            has_our_parent=any(parent_byte(parent) in span for span in spans),
        )
        for pid, spans in held.items()
    ]


def _nomad_clients(sides: list[Path]) -> list[OtherAgent]:
    """Find Nomad's clients, by a flag or by their cgroups. A server alone has neither."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            program, *words = os.fsdecode(path.read_bytes()).split("\0")
            is_agent = Path(program).name == "nomad" and words[:1] == ["agent"]
            if is_agent and (sides or {"dev", "client"} & {word.lstrip("-") for word in words}):
                found.append(OtherAgent(kind="nomad", pid=int(path.parent.name), cpus=_cpus(sides)))
    return found


def _trees(top: Path) -> dict[Path, list[Path]]:
    """The `share` and `reserve` of each parent. Nomad names them as we do."""
    sides: dict[Path, list[Path]] = defaultdict(list)
    waiting = [top]
    for cgroup in waiting:
        for child in files.children(cgroup) if os.access(cgroup, os.R_OK | os.X_OK) else ():
            if match := _SIDE.fullmatch(child.name):
                sides[top / (match[1] or "") if cgroup == top else cgroup].append(child)
            else:
                waiting.append(child)
    return {tree: pair for tree, pair in sides.items() if len(pair) == 2}


def _cpus(sides: list[Path]) -> CpuSet:
    return CpuSet.union(files.read_cpus_if_present(side / "cpuset.cpus") for side in sides)
