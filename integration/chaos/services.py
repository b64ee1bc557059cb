"""The long-lived jobs that the operator works on, and their processes as the kernel has them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import attrs

from integration.chaos.jobs import DRIVERS
from integration.chaos.observer import CANARY, CORES, LENDING, MARK, MOST_CORES, list_pids
from integration.support.counter import stat_of
from tests.simulation.jobs import GroupPlan, JobPlan, S, TaskPlan

MOST_CORES_OF_THE_OWNER = 2

# It takes a while to stop, so that a successor which does not wait for it is seen beside it.
_SCRIPT = """
    say() { read up idle < /proc/uptime; echo "$up $1" >> $NOMAD_ALLOC_DIR/$NOMAD_TASK_NAME; }
    trap 'say signal; usleep 400000; say end; exit 0' INT TERM HUP
    say begin
    while :; do sleep 60 & wait; done
"""


@attrs.frozen(kw_only=True)
class _Task(TaskPlan):
    env: dict
    has_canaries: bool

    def wire(self, edition):
        wire = super().wire(edition)
        wire["Env"] |= self.env | {CANARY: f" of edition {edition}" * self.has_canaries}
        wire["KillTimeout"] += 60 * S
        return wire


def draw_group(job_id, name, drivers, mark, *, cores=0, rollout="none", lending=()):
    """`lending` has the numbers of the tasks that lend or borrow. Any may be resized in place."""

    def task(number, driver):
        env = {MARK: mark, CORES: str(cores), LENDING: "yes" * (number in lending)}
        config = {"command": "/bin/busybox", "args": ["sh", "-c", _SCRIPT]}
        if driver == "docker":
            config |= {"image": "busybox:local", "network_mode": "host"}
        return _Task(
            name=f"{name}-{number}",
            finishes=False,
            cores=cores,
            driver=driver,
            script=config,
            shutdown_delay_s=0,
            env=env | {MOST_CORES: str(cores and MOST_CORES_OF_THE_OWNER)},
            joins_lending=number in lending,
            is_resizable=True,
            has_canaries=rollout != "none",
        )

    return GroupPlan(
        job_id=job_id,
        name=name,
        is_batch=False,
        count=1,
        tasks=tuple(task(*numbered) for numbered in enumerate(drivers)),
        restarts=3,
        rollout=rollout,
        auto_reverts=False,
        shutdown_delay_s=0,
    )


def draw_app(rng, mark):
    """Two of its tasks have the same driver, which could take one for the other."""
    id_ = f"{mark}-app"
    many = draw_group(id_, "many", [*DRIVERS, rng.choice(DRIVERS)], mark, lending=[3])
    # Not a container: a start that the engine died in would leave a canary unhealthy for good.
    one = draw_group(id_, "one", [rng.choice(DRIVERS[:2])], mark, rollout="promoted by hand")
    return JobPlan(id=id_, is_batch=False, priority=50, groups=(many, one))


def draw_owner(rng, mark):
    id_ = f"{mark}-owner"
    drivers, lending = [rng.choice(DRIVERS)], rng.choice([[], [0]])
    group = draw_group(id_, "owner", drivers, mark, cores=1, lending=lending)
    return JobPlan(id=id_, is_batch=False, priority=50, groups=(group,))


class Slot(NamedTuple):
    job_id: str
    task: str
    index: int
    edition: int


def slots_of(plans):
    return {
        Slot(plan.id, task.name, index, group.edition)
        for plan in plans
        for group in plan.groups
        for task in group.tasks
        for index in range(group.count)
    }


class Process(NamedTuple):
    slot: Slot
    alloc_id: str
    pid: int
    born_s: float  # Since the boot.

    def is_a_shell(self):
        """Or else it is a child, which outlived its shell for a moment."""
        with contextlib.suppress(OSError):
            return "say begin" in Path(f"/proc/{self.pid}/cmdline").read_text()
        return False

    def witness(self, agent):
        return agent.data_dir / "alloc" / self.alloc_id / "alloc" / self.slot.task


def find_processes(mark):
    """The first process of each run."""
    found, parents = {}, {}
    for pid in map(int, list_pids()):
        with contextlib.suppress(OSError):
            entries = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
            if f"{MARK}={mark}" in entries and "EDITION" in (env := _as_dict(entries)):
                stat = stat_of(pid)
                index, edition = int(env["NOMAD_ALLOC_INDEX"]), int(env["EDITION"])
                slot = Slot(env["NOMAD_JOB_ID"], env["NOMAD_TASK_NAME"], index, edition)
                born_s = int(stat[19]) / os.sysconf("SC_CLK_TCK")
                found[pid] = Process(slot, env["NOMAD_ALLOC_ID"], pid, born_s)
                parents[pid] = int(stat[1])
    return {one for pid, one in found.items() if parents[pid] not in found}


def _as_dict(entries):
    return dict(entry.partition("=")[::2] for entry in entries)
