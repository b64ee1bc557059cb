"""The isolation level that a task gets on a node, and the weakest that its job accepts."""

from typing import get_args

from corelet.cgroupslib import Level
from corelet.model._job import Job, TaskGroup, inherited_meta
from corelet.model._problem import quote
from corelet.model._task import Task

ISOLATION_KEY = "corelet_isolation"
LEVELS: tuple[str, ...] = get_args(Level)  # Strongest first.
# A driver has this attribute while its tasks cannot have one of the agent's cgroups. It says why.
NO_CGROUP_ATTRIBUTE = "no_cgroup"


def task_level(node_level: str, no_cgroup: str, driver_level: str = "affinity") -> str:
    """`driver_level` is the most that a task can have outside the agent's cgroups."""
    return max(node_level, driver_level, key=LEVELS.index) if no_cgroup else node_level


def why_too_weak(
    job: Job,
    group: TaskGroup,
    task: Task,
    node_level: str,
    no_cgroup: str,
    driver_level: str = "affinity",
) -> str | None:
    """Says why the node cannot isolate a task as well as it needs, or gives None if it can.

    `no_cgroup` is the `NO_CGROUP_ATTRIBUTE` of the task's driver, or blank.
    """
    if no_cgroup and node_level == "host" and task.resources.cores:
        return (
            f"cannot reserve cores for task {quote(task.name)}: at the `host` level they are open "
            f"only to corelet's cgroups, but {no_cgroup}. `corelet doctor` gives the fix."
        )
    wanted = inherited_meta(job, group, task).get(ISOLATION_KEY, LEVELS[-1])
    level = task_level(node_level, no_cgroup, driver_level)
    if wanted not in LEVELS or LEVELS.index(level) <= LEVELS.index(wanted):
        return None
    fix = "Run `corelet doctor` on the node for the fix"
    if no_cgroup and level == "cpuset":
        fix = "Use another driver"
    elif wanted == "host" and level == "cpuset":
        fix = 'Set isolation = "host" in the agent\'s corelet block, and run `corelet doctor`'
    return (
        f"cannot run task {quote(task.name)} at isolation level {wanted}: on this node it would "
        f"get {level}{f', as {no_cgroup}' if no_cgroup else ''}. {fix}, or lower {ISOLATION_KEY}."
    )
