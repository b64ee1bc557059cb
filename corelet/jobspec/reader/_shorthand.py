"""Expands shorthands and fills in a few defaults, as Nomad does after it reads each HCL block."""

from collections.abc import Callable

from corelet.jobspec._schema import Record, blank, locate
from corelet.jobspec.hcl import HclError, Located, Location, Scope, Value, quote, to_string

_FIVE_SECONDS = 5 * 10**9


def finish(table: str, record: Record, at: Location, scope: Scope) -> None:
    if table in ("Job", "Group"):
        _group_lone_tasks(record)
        _share_secrets(record, scope)
        _share_vault(record, scope)
    elif table in _RULES:
        _RULES[table](record, at)


def _default(record: Record, at: Location, **defaults: Value) -> None:
    for key, value in defaults.items():
        if record[key].value is None:
            record[key] = locate(value, at)


def _members(record: Record, key: str) -> list[Located]:
    return (record[key].value or []) if key in record else []


def _set_members(record: Record, key: str, members: list[Located]) -> None:
    record[key] = Located(members[0].at if members else record[key].at, members or None)


def _group_lone_tasks(job: Record) -> None:
    """Gives each task directly in the job a group of its own name, ahead of the other groups."""
    if "_Tasks" not in job:
        return
    groups = []
    for task in job.pop("_Tasks").value:
        own = {"Name": task.value["Name"], "Tasks": Located(task.at, [task])}
        groups.append(Located(task.at, blank("Group", task.at) | own))
    _set_members(job, "TaskGroups", groups + _members(job, "TaskGroups"))


def _share_secrets(owner: Record, scope: Scope) -> None:
    if "_Secrets" not in owner:
        return
    secrets = owner.pop("_Secrets")
    for task in _tasks_under(owner):
        scope.budget.spend_on_value(secrets.plain())
        _set_members(task, "Secrets", _members(task, "Secrets") + secrets.value)


def _share_vault(owner: Record, scope: Scope) -> None:
    """Gives each task the nearest `vault` block, whole. Blocks are not merged."""
    if "_Vault" not in owner:
        return
    vault = owner.pop("_Vault")
    for task in _tasks_under(owner):
        if task["Vault"].value is None:
            scope.budget.spend_on_value(vault.plain())
            task["Vault"] = vault


def _tasks_under(owner: Record) -> list[Record]:
    groups = [owner, *(member.value for member in _members(owner, "TaskGroups"))]
    return [task.value for group in groups for task in _members(group, "Tasks")]


def _comparison(record: Record, at: Location) -> None:
    """Expands a shorthand such as `version = ">= 1"` into an operator and its value."""
    for key in [key for key in record if key.startswith("_")]:
        given, operator = record.pop(key), key[1:]
        if given.value in (None, ""):
            continue
        names_attribute = operator in ("distinct_property", "is_set", "is_not_set")
        record["Operand"] = Located(given.at, operator)
        target = "LTarget" if names_attribute else "RTarget"
        record[target] = Located(given.at, to_string(given.value))
    record["Operand"].value = record["Operand"].value or "="


def _network(record: Record, at: Location) -> None:
    ports = _members(record, "DynamicPorts")
    static = [port for port in ports if port.value["Value"].value > 0]
    dynamic = [port for port in ports if port.value["Value"].value <= 0]
    _set_members(record, "DynamicPorts", dynamic)
    _set_members(record, "ReservedPorts", _members(record, "ReservedPorts") + static)


def _task(record: Record, at: Location) -> None:
    identities = _members(record, "Identities")
    for identity in identities:
        if identity.value["Name"].value in ("", "default"):
            record["Identity"] = identity
            record["Identities"].value = [other for other in identities if other is not identity]
            break
    seen = set()
    for policy in _members(record, "ScalingPolicies"):
        if policy.value["Type"].value in seen:
            raise HclError("this task already scales that resource. Keep one block.", policy.at)
        seen.add(policy.value["Type"].value)


def _task_scaling(record: Record, at: Location) -> None:
    resource = record.pop("_Resource").value.lower()
    if resource not in ("cpu", "mem"):
        raise HclError(f'cannot scale {quote(resource)}. Use the label "cpu" or "mem".', at)
    _scaling_type(record, at, f"vertical_{resource}")


def _scaling_type(record: Record, at: Location, only: str) -> None:
    if record["Type"].value not in ("", only):
        raise HclError(f'the only type of scaling here is "{only}".', record["Type"].at)
    record["Type"] = Located(at, only)


def _periodic(record: Record, at: Location) -> None:
    if record["Spec"].value is not None or record["Specs"].value is not None:
        _default(record, at, SpecType="cron")


_RULES: dict[str, Callable[[Record, Location], None]] = {
    "Constraint": _comparison,
    "Affinity": _comparison,
    "Network": _network,
    "Task": _task,
    "Scaling": lambda record, at: _scaling_type(record, at, "horizontal"),
    "TaskScaling": _task_scaling,
    "Periodic": _periodic,
    "Template": lambda record, at: _default(
        record, at, ChangeMode="restart", Perms="0644", Splay=_FIVE_SECONDS, ErrMissingKey=False
    ),
    "Vault": lambda record, at: _default(
        record, at, Env=True, DisableFile=False, ChangeMode="restart"
    ),
    "ChangeScript": lambda record, at: _default(
        record, at, Args=[], Timeout=_FIVE_SECONDS, FailOnError=False
    ),
}
