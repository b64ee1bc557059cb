"""Reports each `${...}` that has no value in an event. Nomad silently leaves it as text."""

from collections.abc import Callable, Container, Iterable, Iterator

import attrs

from corelet.hooks._interface import AllocHook, AllocSetup, Emit, TaskSetup
from corelet.hooks.environment._variables import job_variables, names_of_a_run
from corelet.jobspec import RuntimeReference, Stage, is_nomad_name, references_in, template_names
from corelet.model import Allocation, EventType, Node, Task, TaskGroup, block_to_wire, to_plain

MAX_NAMED = 5  # In one event.
_MAX_NAME_CHARS = 100

# A reference with no value, and the field that holds it.
Unresolved = tuple[str, str]

_FIELD_NAMES = {
    "Services": "a service",
    "Networks": "network",
    "Templates": "a template",
    "Artifacts": "an artifact",
    "VolumeMounts": "a volume_mount",
    "DispatchPayload": "dispatch_payload",
    "User": "user",
}


@attrs.frozen
class UnresolvedInUpdates(AllocHook):
    """Reports unresolved references after an update in place, when no task starts to do so."""

    _node: Callable[[], Node]

    async def update(self, setup: AllocSetup) -> None:
        alloc, node = setup.alloc, self._node()
        if alloc.desired_status != "run":
            return
        found = list(_of_group(alloc, node))
        for task in alloc.group.tasks:
            if task.services:
                known = {*job_variables(alloc, node, task), *names_of_a_run(setup)}
                of_task = _of_task(alloc, node, task, known)
                found += [(name, field) for name, field in of_task if field == "Services"]
        _report(setup.emit, found)


def report_unresolved(setup: TaskSetup, in_meta_and_env: Iterable[Unresolved]) -> None:
    """Report a run's unresolved references. `setup` lacks what its templates will add."""
    alloc, node = setup.parent.alloc, setup.node
    of_task = _of_task(alloc, node, setup.task, setup.variables)
    _report(setup.emit, [*in_meta_and_env, *of_task, *_of_group(alloc, node)])


def _of_task(
    alloc: Allocation, node: Node, task: Task, known: Container[str]
) -> Iterator[Unresolved]:
    # An unknown name in the config fails the task, with an event of its own.
    if not _has_reference(rest := attrs.evolve(task, config={}, env={}, meta={})):
        return
    wire = block_to_wire(rest)
    later, references = template_names(wire), list(references_in(wire, "task"))
    others = (ref for ref in references if "Checks" not in ref.path)
    yield from _unknown((ref for ref in others if not later.has(ref.name, ref.stage)), known)
    # A check outlives the task's runs, and so has only what the job gives.
    if of_checks := [ref for ref in references if "Checks" in ref.path]:
        yield from _unknown(of_checks, job_variables(alloc, node, task))


def _of_group(alloc: Allocation, node: Node) -> Iterator[Unresolved]:
    rest = attrs.evolve(alloc.group, tasks=(), meta={})
    references = list(references_in(block_to_wire(rest), "group")) if _has_reference(rest) else []
    return _unknown(references, job_variables(alloc, node, None) if references else ())


def _has_reference(block: Task | TaskGroup) -> bool:
    """Most blocks have none, and this is far quicker than the search for their fields."""
    return "${" in str(to_plain(block))


def _unknown(references: Iterable[RuntimeReference], known: Container[str]) -> Iterator[Unresolved]:
    for path, name, stage in references:
        if stage == Stage.NEVER or (stage != Stage.PLACEMENT and name not in known):
            yield name, str(path[0])


def _report(emit: Emit, found: Iterable[Unresolved]) -> None:
    ours = [
        (name, field)
        for name, field in dict.fromkeys(found)
        if is_nomad_name(name) or name.startswith("secret.")
    ]
    if ours:
        named = [
            f"${{{name[:_MAX_NAME_CHARS]}}} in {_FIELD_NAMES.get(field, field)}"
            for name, field in ours[:MAX_NAMED]
        ]
        more = f", and {len(ours) - MAX_NAMED} more" if len(ours) > MAX_NAMED else ""
        emit(EventType.HOOK_MESSAGE, f"Could not fill in {', '.join(named)}{more}")
