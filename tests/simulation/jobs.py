"""The jobs of a scenario, and every change to one that its allocations take on in place."""

import functools

import attrs

from corelet.model import job_from_wire

S = 10**9
DRIVER = "scripted"
PINNING_DRIVER = "pinning"  # It cannot enter cgroups, so its tasks are affinity-only.

_THIS_NODE = {"LTarget": "${node.unique.name}", "RTarget": "elsewhere", "Operand": "!="}
_ANYWHERE = {
    "constraints": {"Constraints": [_THIS_NODE]},
    "affinities": {"Affinities": [_THIS_NODE | {"Weight": 50}]},
}
_SPREADS = {"spreads": {"Spreads": [{"Attribute": "${node.datacenter}", "Weight": 50}]}}
_IN_GROUP_OR_TASK = _ANYWHERE | {
    "restart_policy": {"RestartPolicy": {"Attempts": 3, "Delay": 2 * S, "Mode": "fail"}},
    "shutdown_delay_ns": {"ShutdownDelay": S // 2},
}
_RESCHEDULING = {"Unlimited": True, "Attempts": 0, "Interval": 0, "DelayFunction": "constant"}

# By the field that each one changes. A plan's `edits` names those that are in force.
JOB_EDITS = _ANYWHERE | _SPREADS
JOB_EDITS |= {
    "name": {"Name": "renamed"},
    "datacenters": {"Datacenters": ["*", "elsewhere"]},
    "ui": {"UI": {"Description": "edited"}},
}
GROUP_EDITS = _IN_GROUP_OR_TASK | _SPREADS
GROUP_EDITS |= {
    "services": {"Services": [{"Name": "of-group", "Provider": "nomad"}]},
    "reschedule_policy": {"ReschedulePolicy": _RESCHEDULING | {"Delay": 6 * S}},
    "migrate": {"Migrate": {"MaxParallel": 2}},
    "scaling": {"Scaling": {"Min": 0, "Max": 9}},
    "meta": {"Meta": {"key": "value"}},  # Which the job has too, so no task sees a change.
}
TASK_EDITS = _IN_GROUP_OR_TASK | {
    "services": {"Services": [{"Name": "of-task", "Provider": "nomad"}]},
    "kill_timeout_ns": {"KillTimeout": 4 * S},
    "kill_signal": {"KillSignal": "SIGHUP"},
}
ROLLOUTS = ("none", "rolling", "canary", "promoted by hand")


def _edited(wire, edits, table):
    for name in sorted(edits):
        wire = wire | table[name]
    return wire


@attrs.frozen(kw_only=True)
class TaskPlan:
    name: str
    hook: str = "main"
    sidecar: bool = False
    leader: bool = False
    finishes: bool  # It is meant to run once, to its end.
    cores: int
    driver: str
    script: dict
    shutdown_delay_s: int
    edits: frozenset = frozenset()
    joins_lending: bool = False  # It lends if it has cores, and borrows otherwise.
    is_resizable: bool = False
    memory_mb: int = 32

    @property
    def lends(self):
        return self.joins_lending and bool(self.cores)

    @property
    def borrows(self):
        return self.joins_lending and not self.cores

    def wire(self, edition):
        meta = {
            "corelet_lend": "idle" * self.lends,
            "corelet_borrow": "idle" * self.borrows,
            "corelet_resize": "live" * self.is_resizable,
        }
        wire = {
            "Name": self.name,
            "Driver": self.driver,
            "Config": self.script,
            "Env": {"EDITION": str(edition)},
            "Leader": self.leader,
            "Lifecycle": {"Hook": self.hook, "Sidecar": self.sidecar}
            if self.hook != "main"
            else None,
            "Resources": {"MemoryMB": self.memory_mb}
            | ({"Cores": self.cores} if self.cores else {"CPU": 10}),
            "Meta": {key: value for key, value in meta.items() if value},
            "KillTimeout": 2 * S,
            "ShutdownDelay": self.shutdown_delay_s * S,
        }
        return _edited(wire, self.edits, TASK_EDITS)


@attrs.frozen(kw_only=True)
class GroupPlan:
    job_id: str
    name: str  # No other job has a group of that name.
    edition: int = 0  # In the tasks' environment, so a new one replaces them.
    is_batch: bool
    count: int
    tasks: tuple[TaskPlan, ...]
    restarts: int
    rollout: str  # One of ROLLOUTS.
    auto_reverts: bool
    shutdown_delay_s: int
    edits: frozenset = frozenset()

    def task(self, name):
        return next(one for one in self.tasks if one.name == name)

    @property
    def cores(self):
        return sum(one.cores for one in self.tasks)

    @property
    def has_canary(self):
        return self.rollout in ("canary", "promoted by hand")

    @property
    def runs_until_stopped(self):
        """Whether nothing in the group itself ever ends its long-lived tasks."""
        return not self.is_batch and all(
            1 not in t.script.get("exit_codes", ()) for t in self.tasks
        )

    def wire(self):
        wire = {
            "Name": self.name,
            "Count": self.count,
            "Tasks": [one.wire(self.edition) for one in self.tasks],
            "ShutdownDelay": self.shutdown_delay_s * S,
            "RestartPolicy": {"Attempts": self.restarts, "Delay": S, "Mode": "fail"},
            "ReschedulePolicy": _RESCHEDULING | {"Delay": 5 * S},
        }
        if not self.is_batch:
            wire["Update"] = {
                "MaxParallel": int(self.rollout != "none"),
                "Canary": int(self.has_canary),
                "AutoPromote": self.rollout == "canary",
                "AutoRevert": self.auto_reverts,
                "MinHealthyTime": S,
            }
        return _edited(wire, self.edits, GROUP_EDITS)


@attrs.frozen(kw_only=True, slots=False)
class JobPlan:
    id: str
    is_batch: bool
    priority: int
    groups: tuple[GroupPlan, ...]
    edits: frozenset = frozenset()

    def with_group(self, group):
        groups = tuple(group if one.name == group.name else one for one in self.groups)
        return attrs.evolve(self, groups=groups)

    def wire(self):
        wire = {
            "ID": self.id,
            "Type": "batch" if self.is_batch else "service",
            "Priority": self.priority,
            "Meta": {"key": "value"},
            "TaskGroups": [one.wire() for one in self.groups],
        }
        return _edited(wire, self.edits, JOB_EDITS)

    @functools.cached_property
    def job(self):
        return job_from_wire(self.wire())


def edit_in_place(plan, rng, most=2):
    """Turns up to `most` edits on or off: in the job, in one group, and in each of its tasks."""

    def edit(block, table):
        names = sorted(table.keys() - ({"migrate"} if plan.is_batch else set()))
        count = min(rng.randint(0, most), len(names))
        return attrs.evolve(block, edits=block.edits ^ set(rng.sample(names, count)))

    group = edit(rng.choice(plan.groups), GROUP_EDITS)
    group = attrs.evolve(group, tasks=tuple(edit(one, TASK_EDITS) for one in group.tasks))
    return edit(plan, JOB_EDITS).with_group(group)


def resize(plan, rng, most_cores):
    """Every task that can be resized in place gets more or less of something."""

    def resized(task):
        counts = [count for count in range(1, most_cores + 1) if count != task.cores]
        cores = task.cores and rng.choice(counts or [task.cores])
        memory_mb = rng.choice([size for size in (32, 48, 64) if size != task.memory_mb])
        return attrs.evolve(task, cores=cores, memory_mb=memory_mb) if task.is_resizable else task

    groups = (attrs.evolve(one, tasks=tuple(map(resized, one.tasks))) for one in plan.groups)
    return attrs.evolve(plan, groups=tuple(groups))


def reorder(plan, rng):
    """Every group and task that has a sibling gets another position."""

    def rotated(blocks):
        at = rng.randrange(1, max(len(blocks), 2))
        return (*blocks[at:], *blocks[:at])

    groups = [attrs.evolve(one, tasks=rotated(one.tasks)) for one in plan.groups]
    return attrs.evolve(plan, groups=rotated(groups))
