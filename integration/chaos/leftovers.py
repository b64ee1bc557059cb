"""What is still there once every job has been purged."""

import collections
import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from integration.chaos.observer import list_pids, read_process
from integration.support.agent import has_ended, wait_until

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
    found = {
        "cgroup": [one for top in agent.cgroups() for one in top.glob("*/*/")],
        "mount": _mounts(agent),
        "container": [one["Names"] for one in engine.client.containers(all=True)],
        "descriptor": (count_descriptors(agent) - allowed).items(),
        "process": [one for pid in list_pids() for one in read_process(pid, mark)],
        "helper": agent.helpers("keeper")[1:] + agent.helpers("reaper")[1:],
        "plugin's record": list(agent.data_dir.glob("corelet/drivers/podman/runs/*")),
        "file": [*agent.data_dir.glob("alloc/*"), *agent.data_dir.glob("corelet/keeper/run.*")],
    }
    return [f"leftover {kind}: {one}" for kind, some in found.items() for one in some]


def remove_leftovers(agent, engine):
    """Clears up after an agent that has shown that it may not, and leaves nothing to close."""
    if agent.is_running:
        agent.kill()
    agent.process = None
    for container in engine.client.containers(all=True):
        engine.client.remove_container(container, force=True)

    def kill_the_rest():
        lists = [one for top in agent.cgroups() for one in top.rglob("cgroup.procs")]
        tasks = [int(pid) for one in lists for pid in one.read_text().split()]
        pids = [*tasks, *agent.helpers("keeper"), *agent.helpers("reaper")]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return all(map(has_ended, pids))

    def remove_cgroups():
        for folder, _, _ in (one for top in agent.cgroups() for one in os.walk(top, topdown=False)):
            with contextlib.suppress(OSError):  # Its last process is still exiting.
                Path(folder).rmdir()
        return not agent.cgroups()

    wait_until(kill_the_rest, "the tasks to end")
    wait_until(remove_cgroups, "the cgroups to go")
    for mount in reversed(_mounts(agent)):
        subprocess.run(["umount", mount], check=True)


def _mounts(agent):
    mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
    return [one for one in mounts if Path(one).is_relative_to(agent.data_dir)]
