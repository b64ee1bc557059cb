"""Checks of corelet's `meta` keys, and of the `numa` and `device` blocks that go with them."""

import itertools
from collections.abc import Mapping

from corelet.model._job import Job, TaskGroup, inherited_meta
from corelet.model._problem import Problem, WirePath, quote, suggest
from corelet.model._resources import Device
from corelet.model._task import Task
from corelet.model.meta._alignment import (
    AFFINITIES,
    CHOICES,
    OPTIONS_KEY,
    POLICY_KEY,
    SCOPE_KEY,
    contradictions,
    split_options,
    stated_policy,
    unknown_choices,
)
from corelet.model.meta._core_keys import CORE_KEYS, check_core_key, check_core_keys_of
from corelet.model.meta._hook_keys import HOOK_KEYS, REGISTER_KEY
from corelet.model.meta._isolation import ISOLATION_KEY, LEVELS
from corelet.model.validate._checking import Problems, check_each, in_range, under
from corelet.model.validate._policies import DISTINCT_OPERANDS, check_affinity, check_constraint

MAX_DEVICE_REQUESTS = 64  # In one task.

_DEVICE_TARGETS = ("${device.vendor}", "${device.type}", "${device.model}", "${device.ids}")


def check_meta(meta: Mapping[str, str]) -> Problems:
    for key, text in meta.items():
        if key in CHOICES:
            for message in itertools.islice(unknown_choices(key, text), 3):
                yield Problem((key,), f"cannot use {key}: {message}")
        elif key == ISOLATION_KEY:
            if text not in LEVELS:
                fix = suggest(text, LEVELS, f"use one of {', '.join(LEVELS)}")
                yield Problem((key,), f"cannot use {key} = {quote(text)}: {fix}")
        elif key in CORE_KEYS:
            yield from check_core_key(key, text)
        elif key.startswith("corelet_") and key not in (*HOOK_KEYS, REGISTER_KEY):
            keys = [*CHOICES, ISOLATION_KEY, *CORE_KEYS, *HOOK_KEYS, REGISTER_KEY]
            fix = f"corelet's keys are {', '.join(keys)}"
            yield Problem((key,), f"cannot use the meta key {quote(key)}: {fix}")


def check_alignment(job: Job) -> list[Problem]:
    problems: list[Problem] = []
    for number, group in enumerate(job.task_groups):
        for index, task in enumerate(group.tasks):
            found = itertools.chain(_check_task(task), check_core_keys_of(job, group, task))
            problems += under(found, "TaskGroups", number, "Tasks", index)
        problems += _check_together(job, group, ("TaskGroups", number))
    return list(dict.fromkeys(problems))  # Many tasks may inherit one mistake.


def _check_task(task: Task) -> Problems:
    resources = task.resources
    if not resources.cores and split_options(task.meta.get(OPTIONS_KEY, "")):
        message = f"cannot use {OPTIONS_KEY} without cores: set resources.cores, or remove it"
        yield Problem(("Meta", OPTIONS_KEY), message)
    yield from under(check_each(_check_device, resources.devices, "Devices"), "Resources")
    if len(resources.devices) > MAX_DEVICE_REQUESTS:
        message = f"cannot have over {MAX_DEVICE_REQUESTS} device blocks in a task: use count"
        yield Problem(("Resources", "Devices", MAX_DEVICE_REQUESTS), message)
    if not (numa := resources.numa):
        return
    block = ("Resources", "NUMA")
    if numa.affinity != "none" and not resources.cores:
        message = f"cannot {numa.affinity} a NUMA node without cores: set resources.cores"
        yield Problem((*block, "Affinity"), message)
    if (policy := task.meta.get(POLICY_KEY)) not in (None, AFFINITIES[numa.affinity]):
        message = f"cannot combine {quote(policy)} with numa's affinity = {quote(numa.affinity)}"
        yield Problem(("Meta", POLICY_KEY), f"{message}: remove one of them")
    if numa.devices and numa.affinity != "require":
        message = f"cannot align devices with affinity = {quote(numa.affinity)}"
        yield Problem((*block, "Devices"), f'{message}: make it "require"')
    requested = [device.name for device in resources.devices]
    if missing := [name for name in numa.devices if name not in requested]:
        fix = suggest(missing[0], requested, "add a device block of that name")
        message = f"cannot align {quote(missing[0])}, which the task does not ask for: {fix}"
        yield Problem((*block, "Devices"), message)


def _check_device(device: Device) -> Problems:
    if not all(device.name.split("/", 2)):
        fix = "write TYPE, VENDOR/TYPE or VENDOR/TYPE/MODEL"
        yield Problem(("Name",), f"cannot ask for the device {quote(device.name)}: {fix}")
    yield from in_range(device, "count", 1)
    for index, constraint in enumerate(device.constraints):
        yield from under(check_constraint(constraint), "Constraints", index)
        yield from under(_check_target(constraint.l_target), "Constraints", index)
        if constraint.operand in DISTINCT_OPERANDS:
            message = f"cannot use {constraint.operand} on a device: move it to the group"
            yield Problem(("Constraints", index, "Operand"), message)
    for index, affinity in enumerate(device.affinities):
        yield from under(check_affinity(affinity), "Affinities", index)
        yield from under(_check_target(affinity.l_target), "Affinities", index)


def _check_target(target: str) -> Problems:
    if target.startswith("${") and not target.startswith(("${device.attr.", *_DEVICE_TARGETS)):
        fix = f"write ${{device.attr.NAME}}, {', '.join(_DEVICE_TARGETS)}"
        yield Problem(("LTarget",), f"cannot look up {quote(target)} on a device: {fix}")


def _check_together(job: Job, group: TaskGroup, path: WirePath) -> Problems:
    """Finds what is wrong only once a task's settings are joined to those that it inherits."""
    first: tuple[str, str] | None = None  # The first task in group scope, and its policy.
    for index, task in enumerate(group.tasks):
        here = (*path, "Tasks", index)
        levels = (((), job.meta), (path, group.meta), (here, task.meta))
        where = {key: (*at, "Meta", key) for at, meta in levels for key in CHOICES if key in meta}
        meta = inherited_meta(job, group, task)
        policy = stated_policy(job, group, task)
        settings = {
            *split_options(meta.get(OPTIONS_KEY, "")),
            policy if task.resources.cores else "",
        }
        for message in contradictions(settings):
            yield Problem(where[OPTIONS_KEY], message)
        if policy and task.resources.cores and meta.get(SCOPE_KEY) == "group":
            first = first or (task.name, policy)
            if policy != first[1]:
                yield Problem(
                    (*here, "Resources", "NUMA") if task.resources.numa else where[POLICY_KEY],
                    f"cannot align task {quote(task.name)} by {quote(policy)} together with "
                    f"{quote(first[0])} by {quote(first[1])}: give them one policy, or set "
                    f'{SCOPE_KEY} = "task"',
                )
