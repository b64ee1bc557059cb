"""Checks of the blocks that say where a job runs, and when it starts, restarts or is updated."""

import posixpath

from corelet.durations import format_duration
from corelet.model._job import Job, TaskGroup
from corelet.model._policies import (
    SECOND,
    Affinity,
    Constraint,
    MigrateStrategy,
    ParameterizedJob,
    Periodic,
    ReschedulePolicy,
    RestartPolicy,
    Spread,
    UpdateStrategy,
)
from corelet.model._problem import Problem, WirePath, quote, suggest, wire_name
from corelet.model._task import Task
from corelet.model.syntax._cron import read_cron, read_zone
from corelet.model.syntax._operands import BINARY_OPERANDS, value_test
from corelet.model.validate._checking import Problems, in_range, one_of, under

DISTINCT_OPERANDS = ("distinct_hosts", "distinct_property")
_SCOPES = ("${attr.", "${meta.", "${node.", "${device.")
_OPERANDS = (*BINARY_OPERANDS, *DISTINCT_OPERANDS, "is_set", "is_not_set")
MAX_CRONS = 100


def check_constraint(constraint: Constraint) -> Problems:
    operand, right = constraint.operand, constraint.r_target
    if operand not in _OPERANDS:
        fix = suggest(operand, _OPERANDS, f"use one of {', '.join(_OPERANDS)}")
        yield Problem(("Operand",), f"cannot use the operator {quote(operand)}: {fix}")
        return
    if not constraint.l_target and operand != "distinct_hosts":
        yield Problem(
            ("LTarget",), f"cannot apply {operand!r} to nothing: set attribute, such as ${{meta.x}}"
        )
    target = constraint.l_target
    if target.startswith("${") and not (target.startswith(_SCOPES) and target.endswith("}")):
        fix = "write ${attr.NAME}, ${meta.NAME} or ${node.NAME}"
        yield Problem(("LTarget",), f"cannot look up {quote(target)} on a node: {fix}")
    why = None
    if operand == "distinct_property":
        is_count = right.isascii() and right.isdigit() and len(right) < 20 and int(right) > 0
        why = "write how many allocations may share a value" if right and not is_count else None
    elif operand in ("is_set", "is_not_set"):
        why = "this operator takes no value; remove it" if right else None
    elif operand in BINARY_OPERANDS:
        why = None if right or operand == "regexp" else "set a value to compare with"
        try:
            value_test(operand, right)
        except ValueError as error:
            why = str(error)
    if why:
        yield Problem(("RTarget",), f"cannot use {quote(right)} with {operand!r}: {why}")


def check_affinity(affinity: Affinity) -> Problems:
    yield from check_constraint(
        Constraint(l_target=affinity.l_target, r_target=affinity.r_target, operand=affinity.operand)
    )
    if affinity.operand in _OPERANDS and affinity.operand not in BINARY_OPERANDS:
        yield Problem(("Operand",), f"cannot prefer {affinity.operand}: make it a constraint")
    yield from in_range(affinity, "weight", -100, 100)
    if affinity.weight == 0:
        yield Problem(("Weight",), "cannot use weight = 0: set another, or remove the affinity")


def check_spread(spread: Spread) -> Problems:
    if not spread.attribute:
        yield Problem(("Attribute",), "cannot spread over nothing: set attribute")
    yield from in_range(spread, "weight", 1, 100)
    for index, target in enumerate(spread.spread_target):
        yield from under(in_range(target, "percent", 0, 100), "SpreadTarget", index)
    if sum(target.percent for target in spread.spread_target) > 100:
        yield Problem(("SpreadTarget",), "cannot spread over 100 percent: lower the targets")


def check_policies(group: TaskGroup, job: Job) -> Problems:
    yield from under(_check_restart(group.restart_policy), "RestartPolicy")
    if group.reschedule_policy:
        yield from under(_check_reschedule(group.reschedule_policy), "ReschedulePolicy")
    if group.update:
        yield from under(_check_update(group.update), "Update")
    if group.migrate:
        yield from under(_check_migrate(group.migrate), "Migrate")
    if group.scaling:
        yield from under(one_of(group.scaling, "type", ("horizontal",)), "Scaling")
        yield from under(in_range(group.scaling, "min", 0), "Scaling")
    for field, types in (
        ("reschedule_policy", ("service", "batch")),
        ("update", ("service", "system")),
        ("migrate", ("service",)),
    ):
        if getattr(group, field) and job.type not in types:
            message = f"cannot use {field.removesuffix('_policy')} in a {job.type} job: remove it"
            yield Problem((wire_name(field),), message)


def check_task_scaling(task: Task) -> Problems:
    seen = set()
    for index, policy in enumerate(task.scaling_policies):
        path = "ScalingPolicies", index
        yield from under(one_of(policy, "type", ("vertical_cpu", "vertical_mem")), *path)
        if policy.type in seen:
            yield Problem(path, "cannot scale one resource by two policies: keep one")
        seen.add(policy.type)


def _check_restart(policy: RestartPolicy) -> Problems:
    yield from in_range(policy, "attempts", 0)
    yield from in_range(policy, "delay_ns", 0)
    yield from in_range(policy, "interval_ns", 5 * SECOND)
    if policy.attempts == 0 and policy.mode == "delay":
        yield Problem(
            ("Mode",), 'cannot use mode = "delay" with no attempts: use "fail", or raise attempts'
        )
    if policy.attempts * policy.delay_ns > policy.interval_ns:
        yield _too_many_attempts("restart", policy, policy.attempts * policy.delay_ns)


def _check_reschedule(policy: ReschedulePolicy) -> Problems:
    if policy.attempts <= 0 and not policy.unlimited:
        return
    problems = list(in_range(policy, "delay_ns", 5 * SECOND))
    if policy.attempts > 0 and policy.unlimited:
        message = "cannot limit the attempts of an unlimited policy: set unlimited = false"
        problems.append(Problem(("Attempts",), message))
    if policy.delay_function in ("exponential", "fibonacci"):
        problems += in_range(policy, "max_delay_ns", max(5 * SECOND, policy.delay_ns))
    elif policy.delay_function != "constant":
        message = f"cannot use the delay function {quote(policy.delay_function)}"
        problems.append(
            Problem(("DelayFunction",), f"{message}: use constant, exponential or fibonacci")
        )
    if not policy.unlimited:
        problems += in_range(policy, "interval_ns", 15 * SECOND)
        if not problems and (needed_ns := _interval_needed(policy)) > policy.interval_ns:
            problems.append(_too_many_attempts("reschedule", policy, needed_ns))
    yield from problems


def _interval_needed(policy: ReschedulePolicy) -> int:
    """Computes the interval as Nomad does: the longest doubled delay, plus all at the ceiling."""
    if policy.delay_function == "constant":
        return policy.attempts * policy.delay_ns
    delay = policy.delay_ns
    if policy.delay_function == "exponential":
        for attempt in range(1, policy.attempts):
            if 2 * delay > policy.max_delay_ns:
                return delay + (policy.attempts - attempt) * policy.max_delay_ns
            delay *= 2
    return delay


def _too_many_attempts(verb: str, policy: RestartPolicy | ReschedulePolicy, ns: int) -> Problem:
    return Problem(
        ("Attempts",),
        f"cannot {verb} {policy.attempts} times in {format_duration(policy.interval_ns)} with a "
        f"delay of {format_duration(policy.delay_ns)}: raise interval to {format_duration(ns)}, "
        "or lower attempts or delay",
    )


def _check_migrate(strategy: MigrateStrategy | UpdateStrategy) -> Problems:
    yield from in_range(strategy, "max_parallel", 0)
    yield from in_range(strategy, "min_healthy_time_ns", 0)
    yield from in_range(strategy, "healthy_deadline_ns", max(strategy.min_healthy_time_ns, 1))


def _check_update(strategy: UpdateStrategy) -> Problems:
    yield from _check_migrate(strategy)
    yield from in_range(strategy, "canary", 1 if strategy.auto_promote else 0)
    yield from in_range(strategy, "stagger_ns", 1)
    if strategy.progress_deadline_ns and (
        strategy.progress_deadline_ns <= strategy.healthy_deadline_ns
    ):
        yield Problem(
            ("ProgressDeadline",),
            "cannot give up on progress before health is known: make progress_deadline longer "
            f"than healthy_deadline ({format_duration(strategy.healthy_deadline_ns)})",
        )


def check_launches(job: Job) -> Problems:
    """Checks how a periodic or a parameterized job launches its children."""
    if job.periodic:
        yield from under(_check_periodic(job.periodic), "Periodic")
    if job.parameterized_job:
        yield from under(_check_parameterized(job.parameterized_job), "ParameterizedJob")
    for group_index, group in enumerate(job.task_groups):
        for task_index, task in enumerate(group.tasks):
            if task.dispatch_payload and not _names_a_file(file := task.dispatch_payload.file):
                yield Problem(
                    ("TaskGroups", group_index, "Tasks", task_index, "DispatchPayload", "File"),
                    f"cannot write the payload to {quote(file)}: set file to a path from the "
                    'task\'s local folder that stays in the allocation, such as "input.json"',
                )


def _names_a_file(file: str) -> bool:
    stays = not posixpath.normpath(f"task/local/{file}").startswith("../")
    return stays and posixpath.basename(file) not in ("", ".", "..")


def _check_periodic(periodic: Periodic) -> Problems:
    try:
        read_zone(periodic.time_zone)
    except ValueError as error:
        message = f"cannot use the time zone {quote(periodic.time_zone)}: {error}"
        yield Problem(("TimeZone",), message)
    if not periodic.enabled:
        return
    if periodic.spec_type != "cron":
        message = f'cannot use a schedule of type {quote(periodic.spec_type)}: write "cron"'
        yield Problem(("SpecType",), message)
    if periodic.spec and periodic.specs:
        yield Problem(("Spec",), "cannot use both cron and crons: move this one into crons")
    if not (periodic.spec or periodic.specs):
        yield Problem((), 'cannot launch a job with no schedule: set crons, such as ["@daily"]')
    if len(periodic.specs) > MAX_CRONS:
        yield Problem(("Specs",), f"cannot use {len(periodic.specs)} crons: keep to {MAX_CRONS}")
        return
    places: dict[WirePath, str] = {("Spec",): periodic.spec} if periodic.spec else {}
    places |= {("Specs", index): text for index, text in enumerate(periodic.specs)}
    for path, text in places.items():
        try:
            read_cron(text)
        except ValueError as error:
            yield Problem(path, f"cannot read the cron expression {quote(text)}: {error}")


def _check_parameterized(block: ParameterizedJob) -> Problems:
    if both := sorted({*block.meta_required} & {*block.meta_optional}):
        message = f"cannot make {quote(both)} both required and optional: remove it from one list"
        yield Problem(("MetaOptional",), message)
