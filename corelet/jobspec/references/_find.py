"""Where a job holds `${...}` references that are filled in at run time.

This works on Nomad's JSON, so that `job run` need not import the model.
"""

import enum
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

Wire = Mapping[str, Any]
WirePath = tuple[str | int, ...]

# A reference, or the `$${` that keeps what follows from being one.
REFERENCE = re.compile(r'\$\$\{|\$\{\s*(?:([\w.\-]+)|(env|meta|attr)\["([^"${}]*)"\])\s*\}')

_NOMAD_FAMILIES = ("NOMAD_", "node.", "attr.", "meta.")
_UNFIT_FOR_A_NAME = re.compile(r"[^A-Za-z0-9_.]")
_SHELL_OPTION = re.compile(r"-[a-z]*c")  # A shell fills in its own script.


class Stage(enum.IntEnum):
    """When a field is filled in. Each stage can name all that the earlier ones can."""

    NEVER = enum.auto()
    PLACEMENT = enum.auto()  # The node.
    GROUP = enum.auto()  # The allocation, its ports, and the job's and the group's meta.
    META = enum.auto()  # The task's directories, limits, identities and meta.
    ENV = enum.auto()  # Its `env`.
    START = enum.auto()  # What its templates add.


class RuntimeReference(NamedTuple):
    """One `${name}` in a job: the field that holds it, and the stage at which it is filled in."""

    path: WirePath
    name: str
    stage: Stage


def _fields(stage: Stage, paths: str) -> dict[str, Stage]:
    return dict.fromkeys(paths.split(), stage)


_PLACEMENT = _fields(
    Stage.PLACEMENT,
    "Constraints.LTarget Constraints.RTarget Affinities.LTarget Affinities.RTarget "
    "Spreads.Attribute Networks.ReservedPorts.HostNetwork Networks.DynamicPorts.HostNetwork",
)
_SERVICES = (
    "Services.Name Services.PortLabel Services.Address Services.Tags Services.CanaryTags "
    "Services.Meta Services.CanaryMeta Services.Checks.PortLabel Services.Checks.Path "
    "Services.Checks.Body Services.Checks.Header Services.Checks.TLSServerName "
    "Services.TaggedAddresses Services.Checks.GRPCService"
)
# By the block that holds them. A path steps through lists, and takes in every text below its end.
_FIELDS = {
    "job": _PLACEMENT | _fields(Stage.META, "Meta"),
    "group": _PLACEMENT
    | _fields(Stage.GROUP, f"Networks.Hostname Networks.DNS {_SERVICES}")
    | _fields(Stage.META, "Meta"),
    "task": _PLACEMENT
    | _fields(Stage.NEVER, "DispatchPayload.File Templates.ChangeScript")
    | _fields(Stage.META, "Meta")
    | _fields(
        Stage.ENV,
        "Env VolumeMounts.Destination Templates.SourcePath Templates.DestPath "
        "Artifacts.GetterSource Artifacts.GetterOptions Artifacts.GetterHeaders "
        "Artifacts.RelativeDest",
    )
    | _fields(Stage.START, f"User Config {_SERVICES}"),
}


def references_in(block: Wire, kind: Literal["job", "group", "task"]) -> Iterator[RuntimeReference]:
    """Lists the references in a block's own fields, and not those of its groups or tasks."""
    for field, stage in _FIELDS[kind].items():
        for path, text in _texts(block, field.split("."), ()):
            for name in names_in(text):
                yield RuntimeReference(path, name, _stage_of(block, path, name) or stage)


def _stage_of(block: Wire, path: WirePath, name: str) -> Stage | None:
    """Gives the stage of a reference that is an exception in its field."""
    match path:
        case ("Meta", "corelet_prestop"):  # It runs inside the started task.
            return Stage.START
        case ("Env", key) if key == name:  # It can only mean what the name was before.
            return Stage.META
        case ("Templates", int(index), "ChangeScript", "Args", _):
            arguments = block["Templates"][index]["ChangeScript"]["Args"]
            return Stage.START if any(map(_SHELL_OPTION.fullmatch, arguments[:3])) else None
    return None


def names_in(text: str) -> list[str]:
    """Lists the names that a text refers to, each once."""
    return [name for name in dict.fromkeys(map(name_of, REFERENCE.finditer(text))) if name]


def name_of(match: re.Match[str]) -> str:
    """Gives the name in a match of `REFERENCE`, which is blank for an escape."""
    plain, table, key = match.groups()
    if table is None:
        return plain or ""
    return key if table == "env" else f"{table}.{key}"


def is_nomad_name(name: str) -> bool:
    """Whether only Nomad would give it a value. Any other name may be meant for a shell."""
    return name.startswith(_NOMAD_FAMILIES)


def exported_name(name: str) -> str:
    """Gives the name that a `NOMAD_*` variable has in a task's environment."""
    return _UNFIT_FOR_A_NAME.sub("_", name)


def meta_keys_by_name(keys: Collection[str]) -> dict[str, str]:
    """Maps each `NOMAD_META_*` name to its key. Of two keys with one name, the exact one wins."""
    names: dict[str, str] = {}
    for spell in (lambda key: exported_name(key.upper()), exported_name, str.upper, str):
        names |= {f"NOMAD_META_{spell(key)}": key for key in keys}
    return names


def _texts(value: Any, steps: list[str], path: WirePath) -> Iterator[tuple[WirePath, str]]:
    if isinstance(value, str):
        if "${" in value:
            yield path, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _texts(item, steps, (*path, index))
    elif isinstance(value, Mapping) and steps:
        yield from _texts(value.get(steps[0]), steps[1:], (*path, steps[0]))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts(key, steps, (*path, key))
            yield from _texts(item, steps, (*path, key))
