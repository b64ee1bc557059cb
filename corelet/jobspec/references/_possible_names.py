"""Which names can have a value in a job, on any node and after any dispatch.

`hooks/environment/_variables.py` gives the values. In doubt a name counts as possible.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from corelet.jobspec.references._find import Stage, Wire, exported_name, meta_keys_by_name

_NODE = "unique.id unique.name datacenter region class pool"
_ALLOC = "ALLOC_ID SHORT_ALLOC_ID ALLOC_NAME ALLOC_INDEX GROUP_NAME JOB_ID JOB_NAME NAMESPACE"
_TASK = "TASK_NAME ALLOC_DIR TASK_DIR SECRETS_DIR CPU_LIMIT CPU_CORES MEMORY_LIMIT PARENT_CGROUP"
_PORT = "PORT ALLOC_PORT HOST_PORT IP IPv4 IPv6 HOST_IP ADDR HOST_ADDR"
_BRIDGE_PORT = "ALLOC_INTERFACE ALLOC_IP ALLOC_ADDR"

_SILENT_ACTION = re.compile(r"-?\s*(?:(?:with|range|if|else|end)\b|/\*|\$\w*\s*:?=)")
_ENV_LINE = re.compile(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_./-]*)\s*=")


class StageNames(NamedTuple):
    """Names that have a value from one stage on."""

    stage: Stage
    exact: frozenset[str] = frozenset()
    prefixes: tuple[str, ...] = ()  # For names that only a run can tell. "" stands for any.


class PossibleNames(NamedTuple):
    """All the names that can have a value in one job, group or task."""

    parts: tuple[StageNames, ...]

    def has(self, name: str, stage: Stage) -> bool:
        return any(
            part.stage <= stage and (name in part.exact or name.startswith(part.prefixes))
            for part in self.parts
        )

    def listed(self, stage: Stage) -> Iterator[str]:
        return itertools.chain(*(part.exact for part in self.parts if part.stage <= stage))


def job_names(job: Wire) -> PossibleNames:
    parameterized = job.get("ParameterizedJob")
    has_parent = parameterized is not None or job.get("Periodic") is not None or job.get("ParentID")
    own = _nomad(f"{_ALLOC} REGION DC {'JOB_PARENT_ID' if has_parent else ''}")
    node = frozenset(f"node.{name}" for name in _NODE.split())
    return PossibleNames(
        (
            StageNames(Stage.PLACEMENT, node, ("attr.", "meta.")),
            StageNames(Stage.GROUP, own),
            _meta(Stage.GROUP, [*(job.get("Meta") or ()), *dispatch_keys(job)]),
        )
    )


def dispatch_keys(job: Wire) -> list[str]:
    block = job.get("ParameterizedJob") or {}
    return [*(block.get("MetaRequired") or ()), *(block.get("MetaOptional") or ())]


def group_names(group: Wire, outer: PossibleNames) -> PossibleNames:
    tasks = group.get("Tasks") or ()
    shared = _port_labels(group)
    own = [(task.get("Name"), _port_labels(task.get("Resources") or {})) for task in tasks]
    by_task = [f"{task}_{label}" for task, labels in own for label in labels]
    modes = [network.get("Mode") or "host" for network in group.get("Networks") or ()]
    bridged = [*shared, *(label for _, labels in own for label in labels)]
    return PossibleNames(
        (
            *outer.parts,
            _meta(Stage.GROUP, group.get("Meta") or ()),
            StageNames(Stage.GROUP, _ports(_PORT, [*shared, *by_task])),
            StageNames(Stage.GROUP, _ports(_BRIDGE_PORT, bridged if {*modes} - {"host"} else [])),
        )
    )


def task_names(task: Wire, outer: PossibleNames) -> PossibleNames:
    resources, env = task.get("Resources") or {}, task.get("Env") or {}
    own = _nomad(f"{_TASK} {'MEMORY_MAX_LIMIT' if resources.get('MemoryMaxMB') else ''}")
    return PossibleNames(
        (
            *outer.parts,
            StageNames(Stage.META, own | _ports(_PORT, _port_labels(resources))),
            StageNames(Stage.META, frozenset(_of_identities(task))),
            _of_vault_and_secrets(task),
            _meta(Stage.META, task.get("Meta") or ()),
            StageNames(Stage.ENV, frozenset(env), tuple(filter(None, _computed(env)))),
            *template_names(task).parts,
        )
    )


def template_names(task: Wire) -> PossibleNames:
    """Gives the names that a task's templates may add to its environment."""
    templates = (block for block in task.get("Templates") or () if block.get("Envvars"))
    return PossibleNames(tuple(map(_of_template, templates)))


def _of_identities(task: Wire) -> Iterator[str]:
    for identity in (task.get("Identity"), *(task.get("Identities") or ())):
        if identity and identity.get("Env"):
            if (name := identity.get("Name") or "default") != "default":
                yield f"NOMAD_TOKEN_{name}"
            else:  # In a cluster the task may land on a Nomad client, which sets the second.
                yield from ("NOMAD_TOKEN", "NOMAD_UNIX_ADDR")


def _of_vault_and_secrets(task: Wire) -> StageNames:
    has_token = (vault := task.get("Vault")) is not None and vault.get("Env") is not False
    names = frozenset({"VAULT_TOKEN", "VAULT_NAMESPACE"} if has_token else ())
    prefixes = tuple(f"secret.{block.get('Name')}." for block in task.get("Secrets") or ())
    return StageNames(Stage.META, names, prefixes)


def _nomad(suffixes: str) -> frozenset[str]:
    return frozenset(f"NOMAD_{suffix}" for suffix in suffixes.split())


def _computed(keys: Iterable[str]) -> tuple[str, ...]:
    """Gives the fixed start of each key that holds a reference. The rest can become anything."""
    return tuple({key.partition("${")[0] for key in keys if "${" in key})


def _meta(stage: Stage, keys: Collection[str]) -> StageNames:
    prefixes = meta_keys_by_name(_computed(keys))
    return StageNames(stage, frozenset(meta_keys_by_name(keys)), tuple(prefixes))


def _port_labels(owner: Wire) -> list[str]:
    return [
        port.get("Label") or ""
        for network in owner.get("Networks") or ()
        for kind in ("ReservedPorts", "DynamicPorts")
        for port in network.get(kind) or ()
    ]


def _ports(kinds: str, labels: list[str]) -> frozenset[str]:
    spellings = {*labels, *map(exported_name, labels)}
    return frozenset(f"NOMAD_{kind}_{label}" for kind in kinds.split() for label in spellings)


def _of_template(template: Wire) -> StageNames:
    """Gives the names that an `env = true` template sets: any, unless it writes its keys out."""
    anything = StageNames(Stage.START, prefixes=("",))
    if template.get("SourcePath"):
        return anything
    left, right = template.get("LeftDelim") or "{{", template.get("RightDelim") or "}}"
    first, *rest = (template.get("EmbeddedTmpl") or "").split(left)
    # Each action's output stands as a NUL. A branch may begin a line of its own.
    pieces = [first]
    for piece in rest:
        action, _, text = piece.partition(right)
        pieces += ["\n" if _SILENT_ACTION.match(action) else "\0", text]
    keys = set()
    for line in map(str.strip, "".join(pieces).split("\n")):
        if found := _ENV_LINE.match(line):
            keys.add(found[1])
        elif line and not line.startswith("#"):
            return anything
    return StageNames(Stage.START, frozenset(keys))
