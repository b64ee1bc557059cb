"""Describes what a saved class looks like as JSON, whatever Python calls its parts."""

import enum
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs

from corelet.cgroupslib import CpuSet
from corelet.hashing import sha256
from corelet.model import Job

_ids: dict[type, str] = {}


def schema_of(cls: type) -> list[str]:
    """One sorted line for each field at any depth. A job inside it is just `Job`."""
    return sorted(set(_lines(cls, "$", ())))


def schema_id(cls: type) -> str:
    """A digest of the schema, with that of a job if it holds one."""
    if cls not in _ids:
        lines = schema_of(cls)
        if any(line.endswith(": Job") for line in lines):
            lines.append(schema_id(Job))
        _ids[cls] = sha256("\n".join(lines).encode()).hex()[:16]
    return _ids[cls]


def _lines(type_: Any, path: str, within: tuple[type, ...]) -> Iterator[str]:
    origin, arguments = typing.get_origin(type_), typing.get_args(type_)
    if origin in (typing.Union, types.UnionType):
        for member in arguments:
            yield from _lines(member, path, within)
    elif origin is Literal:
        yield from (f"{path} = {value!r}" for value in arguments)
    elif isinstance(origin, type) and issubclass(origin, Mapping):
        yield from _lines(arguments[0], f"{path}.<key>", within)
        yield from _lines(arguments[1], f"{path}.*", within)
    elif origin is tuple and ... not in arguments:
        for index, item in enumerate(arguments):
            yield from _lines(item, f"{path}[{index}]", within)
    elif origin is not None:
        yield from _lines(arguments[0], f"{path}[]", within)
    elif isinstance(type_, type) and issubclass(type_, enum.Enum):
        yield from (f"{path} = {member.value!r}" for member in type_)
    elif type_ in within:
        yield f"{path}: as {len(within) - within.index(type_)} levels up"
    elif type_ is CpuSet or (type_ is Job and within) or not attrs.has(type_):
        yield f"{path}: {getattr(type_, '__name__', type_)}"
    else:
        for field in attrs.fields(attrs.resolve_types(type_)):
            mark = "" if field.default is attrs.NOTHING else "?"
            if field.init:
                yield from _lines(field.type, f"{path}.{field.name}{mark}", (*within, type_))
