"""What is still there once every job has been purged."""

import collections
import contextlib
import os
import re
from pathlib import Path

from integration.chaos.observer import list_pids, read_process

_DOCKER_EVENTS = collections.Counter({("agent", "socket"): 1})  # Opened for the first container.


def count_descriptors(agent):
    """By process and by what they lead to."""
    counts = collections.Counter()
    processes = [
        ("agent", agent.process.pid),
        *(("keeper", one) for one in agent.helpers("keeper")),
    ]
    for name, pid in processes:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                counts[name, re.sub(r":\[\d+\]$", "", os.readlink(link))] += 1
    return counts


def find_leftovers(agent, engine, mark, descriptors_when_new):
    allowed = descriptors_when_new + _DOCKER_EVENTS
    mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
    found = {
        "cgroup": [one for top in agent.cgroups() for one in top.glob("*/*/")],
        "mount": [one for one in mounts if Path(one).is_relative_to(agent.data_dir)],
        "container": [one["Names"] for one in engine.client.containers(all=True)],
        "descriptor": (count_descriptors(agent) - allowed).items(),
        "process": [one for pid in list_pids() for one in read_process(pid, mark)],
        "helper": agent.helpers("keeper")[1:] + agent.helpers("reaper")[1:],
        "file": [*agent.data_dir.glob("alloc/*"), *agent.data_dir.glob("corelet/keeper/run.*")],
    }
    return [f"leftover {kind}: {one}" for kind, some in found.items() for one in some]
