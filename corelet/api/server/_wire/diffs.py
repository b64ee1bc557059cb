"""The difference between two jobs, as `nomad job plan` and `job history` print it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from corelet.api.server._wire.common import Wire
from corelet.model import Job, TaskGroup, job_to_wire, resizes_live
from corelet.scheduler import task_needs_replacing

_TEXT_MAPS = ("Meta", "Env")  # Shown as fields of their block, such as `Env[NAME]`.
_FREE_FORM = ("Config", "Policy")  # Shown as one flat block.
_BLOCK_NAMES = {"DynamicPorts": "Dynamic Port", "ReservedPorts": "Static Port"}


def job_diff(old: Job | None, new: Job, updates: Mapping[str, Mapping[str, int]] = {}) -> Wire:
    """Compare two jobs. `updates` counts what would happen to each group's allocations."""
    before, after = job_to_wire(old) if old else {}, job_to_wire(new)
    old_groups = {group.name: group for group in old.task_groups} if old else {}
    new_groups = {group.name: group for group in new.task_groups}
    groups = [
        _group(name, was, now, old_groups.get(name), new_groups.get(name), new)
        | {"Updates": updates.get(name)}
        for name, was, now in _pairs(before, after, "TaskGroups")
    ]
    diff = _block("", before, after, ("ID", "TaskGroups", "Update"), groups)
    del diff["Name"]
    return diff | {"ID": new.id, "TaskGroups": groups}


def _pairs(before: Wire, after: Wire, key: str) -> Iterator[tuple[str, Wire, Wire]]:
    was, now = ({block["Name"]: block for block in side.get(key) or ()} for side in (before, after))
    for name in sorted(was.keys() | now.keys()):
        yield name, was.get(name, {}), now.get(name, {})


def _group(
    name: str, before: Wire, after: Wire, old: TaskGroup | None, new: TaskGroup | None, job: Job
) -> Wire:
    old_tasks = {task.name: task for task in old.tasks} if old else {}
    new_tasks = {task.name: task for task in new.tasks} if new else {}
    tasks = []
    for task_name, was, now in _pairs(before, after, "Tasks"):
        task = _block(task_name, was, now, ("Name",))
        effect = {"Added": "create", "Deleted": "destroy"}.get(task["Type"])
        if new and task["Type"] == "Edited":
            is_live = resizes_live(job, new, edited := new_tasks[task_name])
            replaces = task_needs_replacing(old_tasks[task_name], edited, is_live=is_live)
            effect = "create/destroy update" if replaces else "in-place update"
        tasks.append(task | {"Annotations": [f"forces {effect}"] if effect else None})
    diff = _block(name, before, after, ("Name", "Tasks"), tasks)
    for field in diff["Fields"] or ():
        if field["Name"] == "Count":
            grows = after.get("Count", 0) > before.get("Count", 0)
            field["Annotations"] = ["forces create" if grows else "forces destroy"]
    return diff | {"Tasks": tasks}


def _block(
    name: str, before: Wire, after: Wire, skip: Sequence[str] = (), members: Sequence[Wire] = ()
) -> Wire:
    (old_fields, old_blocks), (new_fields, new_blocks) = (
        _split({key: value for key, value in side.items() if key not in skip}, name)
        for side in (before, after)
    )
    fields = [
        {"Type": _kind(was, now), "Name": key, "Old": was, "New": now, "Annotations": None}
        for key in sorted(old_fields.keys() | new_fields.keys())
        if (was := old_fields.get(key, "")) != (now := new_fields.get(key, ""))
    ]
    objects = [
        diff
        for key in sorted(old_blocks.keys() | new_blocks.keys())
        for old, other in itertools.zip_longest(
            old_blocks.get(key, []), new_blocks.get(key, []), fillvalue=Wire()
        )
        if (diff := _block(key, old, other))["Type"] != "None"
    ]
    differs = fields or objects or any(member["Type"] != "None" for member in members)
    return {
        "Type": _kind(before, after) if differs else "None",
        "Name": name,
        "Fields": fields or None,
        "Objects": objects or None,
    }


def _kind(before: object, after: object) -> str:
    return "Edited" if before and after else "Added" if after else "Deleted"


def _split(block: Wire, name: str) -> tuple[dict[str, str], dict[str, list[Wire]]]:
    """A block's fields as text, and its inner blocks by name."""
    fields: dict[str, str] = {}
    blocks: dict[str, list[Wire]] = {}
    for key, value in block.items():
        if name in _FREE_FORM or key in _TEXT_MAPS:
            fields.update(_flatten(key, value))
        elif isinstance(value, dict):
            blocks[key] = [value]
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            blocks[_BLOCK_NAMES.get(key, key.removesuffix("s"))] = value
        else:
            fields.update(_flatten(key, value))
    return fields, blocks


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{name}[{key}]", item)
    elif value is not None:
        yield name, str(value).lower() if isinstance(value, bool) else str(value)
