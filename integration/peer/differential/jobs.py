"""The job file that the operator edits, and Nomad's JSON for it.

No outcome may hang on a race. So wherever a deployment can fail by itself, no allocation of that
version becomes healthy, and only one of them crashes.
"""

from typing import Literal

import attrs

S = 10**9

Kind = Literal["service", "system", "batch", "parameterized"]
# Allocations become healthy at once; or never; or never, and the progress deadline passes.
Health = Literal["quick", "stalls", "overdue"]

# Each task signs a roll, by which its process is found.
_SIGN = 'echo "$$ $NOMAD_ALLOC_ID" >> "$ROLL"'
_PROGRAMS = {
    "runs": "exec /bin/busybox sleep 3600",
    "completes": "exit 0",
    "crashes": '[ "$NOMAD_ALLOC_INDEX" = 0 ] || exec /bin/busybox sleep 3600; sleep 2; exit 1',
}
_HEALTH = {
    "quick": {"MinHealthyTime": S // 10},
    "stalls": {"MinHealthyTime": 3600 * S, "HealthyDeadline": 3700 * S},
    "overdue": {"HealthCheck": "manual", "MinHealthyTime": 0, "HealthyDeadline": S},
}
_RESCHEDULE = {
    "never": {"Attempts": 0, "Unlimited": False},
    "once": {"Attempts": 1, "Unlimited": False, "Interval": 3600 * S},
    "always": {"Attempts": 0, "Unlimited": True},
}
# Small edits, by where they go. Each agent decides for itself which of them replace allocations.
EDITS = {
    "priority": ("job", {"Priority": 60}),
    "job-meta": ("job", {"Meta": {"team": "a"}}),
    "constraint": ("group", {"Constraints": [{"LTarget": "a", "Operand": "=", "RTarget": "a"}]}),
    "affinity": (
        "group",
        {"Affinities": [{"LTarget": "a", "Operand": "=", "RTarget": "a", "Weight": 1}]},
    ),
    "disk": ("group", {"EphemeralDisk": {"SizeMB": 20}}),
    "group-delay": ("group", {"ShutdownDelay": S // 10}),
    "kill-timeout": ("task", {"KillTimeout": 4 * S}),
    "kill-signal": ("task", {"KillSignal": "SIGTERM"}),
    "task-delay": ("task", {"ShutdownDelay": S // 10}),
    "memory": ("task", {"Resources": {"CPU": 1, "MemoryMB": 17}}),
    "action": ("task", {"Actions": [{"Name": "nothing", "Command": "/bin/true"}]}),
}


@attrs.frozen
class Group:
    name: str
    count: int = 1
    release: int = 0  # In the task's environment, so a new one replaces the allocations.
    program: str = "runs"
    canary: int = 0


@attrs.frozen
class JobFile:
    kind: Kind
    groups: tuple[Group, ...]
    health: Health = "quick"
    max_parallel: int = 1
    auto_promote: bool = False
    auto_revert: bool = False
    reschedule: str = "never"
    edits: tuple[str, ...] = ()

    @property
    def has_deployments(self):
        return self.kind in ("service", "system")


def to_wire(file, job_id, roll):
    """`roll` is the path of the file that the tasks sign."""
    job = {
        "ID": job_id,
        "Type": "batch" if file.kind == "parameterized" else file.kind,
        "TaskGroups": [_group(file, group, roll) for group in file.groups],
    }
    if file.kind == "parameterized":
        job["ParameterizedJob"] = {"Payload": "optional", "MetaRequired": ["who"]}
    return job | _edits(file, "job")


def _group(file, group, roll):
    task = {
        "Name": "t",
        "Driver": "raw_exec",
        "Config": {
            "command": "/bin/busybox",
            "args": ["sh", "-c", f"{_SIGN}; {_PROGRAMS[group.program]}"],
        },
        "Env": {"ROLL": str(roll), "RELEASE": str(group.release), "PROGRAM": group.program},
        "Resources": {"CPU": 1, "MemoryMB": 16},
        "LogConfig": {"Disabled": True, "MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    wire = {
        "Name": group.name,
        "Count": group.count,
        "Tasks": [task | _edits(file, "task")],
        "EphemeralDisk": {"SizeMB": 10},
        "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
    }
    if file.kind != "system":
        delay = {"Delay": 5 * S, "DelayFunction": "constant"}
        wire["ReschedulePolicy"] = delay | _RESCHEDULE[file.reschedule]
    if file.kind == "service":
        wire["Migrate"] = {"MinHealthyTime": S // 10}
    if file.has_deployments:
        wire["Update"] = _HEALTH[file.health] | {
            "MaxParallel": file.max_parallel,
            "Canary": group.canary,
            "AutoPromote": file.auto_promote and group.canary > 0,
            "AutoRevert": file.auto_revert,
            "ProgressDeadline": 5 * S if file.health == "overdue" else 4000 * S,
        }
    return wire | _edits(file, "group")


def _edits(file, level):
    chosen = (EDITS[name] for name in file.edits)
    return {key: value for where, edit in chosen if where == level for key, value in edit.items()}
