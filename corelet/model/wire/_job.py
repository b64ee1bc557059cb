"""A job to and from Nomad's JSON.

A job comes in two forms. A *submitted* job leaves out what it does not set. A job that servers
have *stored* has every default filled in, so its zeros are real, and a driver's config has floats
for all numbers.
"""

import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from corelet.model._job import Job, TaskGroup
from corelet.model._plain import from_plain
from corelet.model._policies import (
    JobUpdate,
    MigrateStrategy,
    Periodic,
    ReschedulePolicy,
    ScalingPolicy,
    UpdateStrategy,
)
from corelet.model._problem import InvalidError, Problem, WirePath, quote, suggest, wire_name
from corelet.model._resources import Network, Port
from corelet.model._services import CheckRestart, Service
from corelet.model._task import LogConfig, Task
from corelet.model.validate._job import validate
from corelet.model.wire._defaults import fill_defaults

MAX_NESTING = 64
MAX_PROBLEMS = 50

# Keys that a submitted job may have, and that `fill_defaults` folds into others.
_INPUT_ONLY: dict[type, dict[str, Any]] = {
    Job: {"update": UpdateStrategy, "reschedule": ReschedulePolicy, "migrate": MigrateStrategy},
    LogConfig: {"enabled": bool},
    Service: {"check_restart": CheckRestart},
}
# A server's own records, which `job inspect` prints. They are no part of what the job asks for.
_RECORDS: dict[type, str] = {
    Job: "Status StatusDescription Stable Version VersionTag SubmitTime CreateIndex ModifyIndex "
    "JobModifyIndex NomadTokenID DispatchIdempotencyToken",
    ScalingPolicy: "ID Namespace Target CreateIndex ModifyIndex",
}
# What only a scheduler reads of a stored job. It is dropped, so a change to it is none on a node.
_SCHEDULERS_OWN: dict[type, str] = {
    Job: f"{_RECORDS[Job]} Affinities AllAtOnce Constraints Multiregion Periodic Spreads Stop UI "
    "Update",
    TaskGroup: "Affinities Constraints Count ReschedulePolicy Scaling Spreads",
    Task: "Affinities Constraints ScalingPolicies",
}
_CONTENTS = (("templates", "embeddedtmpl"), ("checks", "body"))
_KINDS = {bool: "true or false", int: "a whole number", str: "a string"}


def job_from_wire(data: object) -> Job:
    """Read the object under "Job" in Nomad's JSON, fill in the defaults and check the result."""
    job = from_plain(Job, fill_defaults(_Reader(is_stored=False).read_job(data)))
    if problems := validate(job):
        raise InvalidError(problems[:MAX_PROBLEMS])
    return job


def stored_job_from_wire(data: Mapping[str, Any]) -> Job:
    """Read a job as Nomad's servers store it. The result is yet to be validated."""
    given = _Reader(is_stored=True).read_job(data)
    for group in given.get("task_groups", ()):
        group["reschedule_policy"] = None
    return from_plain(Job, given)


def job_to_wire(job: Job) -> dict[str, Any]:
    """Give what Nomad's `GET /v1/job/ID` gives, less the server's own records."""
    return _object_to_wire(job)


def block_to_wire(block: TaskGroup | Task) -> dict[str, Any]:
    return _object_to_wire(block)


def _object_to_wire(value: Any) -> dict[str, Any]:
    wire = {}
    for field in attrs.fields(type(value)):
        item = getattr(value, field.name)
        if item or not (field.name == "literals" or isinstance(value, Network | Port)):
            is_empty = isinstance(item, tuple | Mapping) and not item and field.default is not None
            wire[wire_name(field.name)] = None if is_empty else _to_wire(item)
    match value:
        case Job(payload=""):
            wire["Payload"] = None
        case TaskGroup(shutdown_delay_ns=0):
            wire["ShutdownDelay"] = None
        case Periodic(specs=()):
            wire["Specs"] = []
        case JobUpdate():
            whole = _object_to_wire(UpdateStrategy())
            return {key: type(item)() for key, item in whole.items()} | wire
    return wire


def _to_wire(value: Any) -> Any:
    if attrs.has(type(value)):
        return _object_to_wire(value)
    if isinstance(value, tuple | list):
        return [_to_wire(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _to_wire(item) for key, item in value.items()}
    return value


@functools.cache
def _schema(cls: type) -> dict[str, tuple[str, Any]]:
    """Give field names and types by wire name in lower case, since Nomad ignores case."""
    fields = {field.name: field.type for field in attrs.fields(cls)} | _INPUT_ONLY.get(cls, {})
    return {wire_name(name).lower(): (name, _required(type_)) for name, type_ in fields.items()}


def _required(type_: Any) -> Any:
    is_optional = typing.get_origin(type_) in (typing.Union, types.UnionType)
    return typing.get_args(type_)[0] if is_optional else type_


def _is_content(path: WirePath) -> bool:
    """Whether the text is only written to a file or a connection, and so may hold any byte."""
    keys = tuple(step.lower() for step in path if isinstance(step, str))
    return keys[-2:] in _CONTENTS and "config" not in keys


class _Reader:
    """Checks wire data against our types, and gives only what it sets, under our field names."""

    def __init__(self, *, is_stored: bool) -> None:
        self._is_stored = is_stored
        self._dropped = _SCHEDULERS_OWN if is_stored else _RECORDS
        self._problems: list[Problem] = []

    def read_job(self, data: object) -> Any:
        given = self.read(Job, data, ())
        if self._problems:
            raise InvalidError(self._problems)
        return given

    def read(self, type_: Any, data: Any, path: WirePath) -> Any:
        origin, args = typing.get_origin(type_), typing.get_args(type_)
        if len(path) > MAX_NESTING:
            self._refuse(path, f"it is nested over {MAX_NESTING} levels deep; flatten it")
        elif type_ is Any:
            return self._read_json(data, path)
        elif type_ in _KINDS:
            return self._read_scalar(type_, data, path)
        elif origin is Literal:
            if data in args:
                return data
            self._expected(" or ".join(repr(arg) for arg in args if arg), data, path)
        elif origin is tuple:
            if isinstance(data, list | tuple):
                return [self.read(args[0], item, (*path, i)) for i, item in enumerate(data)]
            self._expected("a list", data, path)
        elif not isinstance(data, Mapping):
            self._expected("an object", data, path)
        elif origin is Mapping:
            return {
                self._read_scalar(str, key, path): self.read(args[1], item, (*path, key))
                for key, item in data.items()
            }
        else:
            return self._read_object(type_, data, path)
        return None

    def _read_object(self, cls: type, data: Mapping[Any, Any], path: WirePath) -> dict[str, Any]:
        schema = _schema(cls)
        given = {}
        for key, item in data.items():
            if item is None or key in self._dropped.get(cls, "").split():
                continue
            name, type_ = schema.get(str(key).lower(), ("", None))
            origin = typing.get_origin(type_)
            # Go writes "" and [] for many fields that were not set.
            if item == "" and (type_ in (str, None) or origin is Literal or self._is_stored):
                continue
            if not name or (self._is_stored and name in _INPUT_ONLY.get(cls, ())):
                self._unknown(cls, key, item, (*path, key))
            elif name in given:
                self._refuse((*path, key), "it is given twice, in different cases; remove one")
            elif item != [] or origin is not tuple or self._is_stored:
                given[name] = self.read(type_, item, (*path, key))
        for field in attrs.fields(cls):
            if field.default is attrs.NOTHING and field.name not in given:
                self._refuse((*path, wire_name(field.name)), f"it is missing; set {field.name}")
        return given

    def _unknown(self, cls: type, key: object, item: object, path: WirePath) -> None:
        if not item:  # Newer clients and servers send their new fields, set or not.
            return
        if not self._is_stored:
            known = (wire_name(name) for name, _ in _schema(cls).values())
            self._refuse(path, f"there is no such field; {suggest(str(key), known, 'remove it')}")
        else:
            message = (
                f"cannot run a job with the field {quote(key)} in its {cls.__name__}: "
                "this version of corelet does not know it; remove it"
            )
            self._add(Problem(path, message))

    def _read_scalar(self, type_: type, data: Any, path: WirePath) -> Any:
        if not isinstance(data, type_) or isinstance(data, bool) != (type_ is bool):
            self._expected(_KINDS[type_], data, path)
        elif isinstance(data, int) and not -(2**63) <= data < 2**63:
            self._refuse(path, "the number does not fit in 64 bits; use a smaller one")
        elif isinstance(data, str) and "\0" in data and not _is_content(path):
            self._refuse(path, "no name, path or argument can hold a NUL; remove the NUL character")
        if isinstance(data, str) and not data.isascii():
            try:
                data.encode()
            except UnicodeEncodeError:
                self._refuse(path, "it holds half of a surrogate pair; write valid Unicode")
        return data

    def _read_json(self, data: Any, path: WirePath) -> Any:
        if isinstance(data, Mapping):
            return self.read(Mapping[str, Any], data, path)
        if isinstance(data, list | tuple):
            return self.read(tuple[Any, ...], data, path)
        if self._is_stored and isinstance(data, float) and data.is_integer():
            return int(data)
        if type(data) in _KINDS:
            return self._read_scalar(type(data), data, path)
        if data is not None and not (isinstance(data, float) and math.isfinite(data)):
            self._expected("a JSON value", data, path)
        return data

    def _expected(self, what: str, data: object, path: WirePath) -> None:
        found = "an object" if isinstance(data, Mapping) else "a list"
        if not isinstance(data, Mapping | list | tuple):
            found = "null" if data is None else quote(data)
        self._refuse(path, f"write {what}, not {found}")

    def _refuse(self, path: WirePath, why: str) -> None:
        key = next((quote(step) for step in reversed(path) if isinstance(step, str)), "the job")
        self._add(Problem(path, f"cannot read {key}: {why}"))

    def _add(self, problem: Problem) -> None:
        self._problems.append(problem)
        if len(self._problems) >= MAX_PROBLEMS:
            raise InvalidError(self._problems)
