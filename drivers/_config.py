"""Reads a `config` block, as Nomad's JSON holds it, into a driver's attrs class.

That JSON gives a block as a list of objects and an attribute as a plain value, and users write
either, so both are taken wherever a map or a nested class is wanted.
"""

import difflib
import functools
import keyword
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import attrs

from corelet.model import InvalidError, Problem, WirePath
from corelet.terminal import one_line

T = TypeVar("T")

_NO_VALUE: Any = object()  # A mistake was recorded, or the value is not known yet.
_WANTED = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}
_WHOLE = re.compile(r"-?[0-9]{1,20}")
_DECIMAL = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")


def decode_config(cls: type[T], data: Mapping[str, Any]) -> T:
    """Read `data` into `cls`. `InvalidError` has every mistake, each with its path in `data`."""
    if read_config := getattr(cls, "read_config", None):  # Its options are known only at run time.
        return typing.cast(T, read_config(data, preview=False))
    return _Reader(allow_references=False).read_block(cls, data)


def preview_config(cls: type[T], data: Mapping[str, Any]) -> T | None:
    """Read `data` before `${...}` is filled in. Give None if a required value is not known yet."""
    if read_config := getattr(cls, "read_config", None):
        return typing.cast(T, read_config(data, preview=True))
    config = _Reader(allow_references=True).read_block(cls, data)
    return None if config is _NO_VALUE else config


@attrs.define
class _Reader:
    allow_references: bool
    problems: list[Problem] = attrs.Factory(list)

    def read_block(self, cls: type[T], data: Mapping[str, Any]) -> T:
        config: T = self.read(cls, data, ())
        if self.problems:
            raise InvalidError(self.problems)
        return config

    def read(self, kind: Any, value: Any, path: WirePath) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (typing.Union, types.UnionType):
            present, *others = (option for option in arguments if option is not types.NoneType)
            if not others:
                return None if value is None else self.read(present, value, path)
        if kind is Any:
            return value
        if self.allow_references and kind is not str and isinstance(value, str) and "${" in value:
            return _NO_VALUE
        if origin is Literal:
            choices = ", ".join(f'"{choice}"' for choice in arguments)
            return value if value in arguments else self._reject(path, f"one of {choices}", value)
        if origin in (tuple, list, Sequence):
            return self._read_list(arguments[0], value, path)
        if origin in (dict, Mapping):
            return self._read_map(arguments[1], value, path)
        if attrs.has(kind):
            return self._read_class(kind, value, path)
        if kind not in _WANTED:
            raise TypeError(f"cannot read a setting of type {kind}: see docs/writing-a-driver.md")
        scalar = _convert(kind, value)
        return self._reject(path, _WANTED[kind], value) if scalar is None else scalar

    def _read_list(self, kind: Any, value: Any, path: WirePath) -> Any:
        if isinstance(value, Mapping) and attrs.has(kind):
            items = [self.read(kind, value, path)]
        elif isinstance(value, list | tuple):
            items = [self.read(kind, item, (*path, index)) for index, item in enumerate(value)]
        else:
            return self._reject(path, "a list, in [ ]", value)
        return _NO_VALUE if any(item is _NO_VALUE for item in items) else tuple(items)

    def _read_map(self, kind: Any, value: Any, path: WirePath) -> Any:
        entries = _entries(value, path)
        if entries is None:
            return self._reject(path, "a block or a map, in { }", value)
        read = {key: self.read(kind, item, where) for key, (item, where) in entries.items()}
        return _NO_VALUE if any(item is _NO_VALUE for item in read.values()) else read

    def _read_class(self, cls: type[Any], value: Any, path: WirePath) -> Any:
        if isinstance(value, list | tuple) and len(value) > 1:
            self.problems.append(Problem((*path, 1), f"{_name(path)} may be given only once"))
            return _NO_VALUE
        entries = _entries(value, path)
        if entries is None:
            return self._reject(path, "a block, in { }", value)
        problems_before = len(self.problems)
        fields = {_option_name(field.alias): field for field in attrs.fields(cls) if field.init}
        values = {}
        for key, (item, where) in entries.items():
            if key not in fields:
                self.problems.append(Problem(where, _unknown(key, list(fields))))
            elif item is not None:
                values[key] = self._read_field(cls, fields[key], item, where)
        required = [name for name, field in fields.items() if field.default is attrs.NOTHING]
        misspelt = [key for key in entries if key not in fields]
        for name in required:
            if name not in values and not difflib.get_close_matches(name, misspelt):
                self.problems.append(Problem(path, f'{_name(path)} needs "{name}": add it'))
        known = {key: item for key, item in values.items() if item is not _NO_VALUE}
        if len(self.problems) > problems_before or not known.keys() >= set(required):
            return _NO_VALUE
        try:
            return cls(**{fields[key].alias: item for key, item in known.items()})
        except ValueError as error:
            # Checks that span fields, or need the instance, can only blame the whole block.
            self.problems.append(Problem(path, _message_of(error, path)))
            return _NO_VALUE

    def _read_field(self, cls: type, field: Any, item: Any, path: WirePath) -> Any:
        value = self.read(_field_types(cls)[field.name], item, path)
        if value is not _NO_VALUE and field.validator and not field.converter:
            try:
                field.validator(None, field, value)
            except ValueError as error:
                if not (self.allow_references and "${" in repr(value)):
                    self.problems.append(Problem(path, _message_of(error, path)))
                return _NO_VALUE
            except AttributeError:
                pass  # It looks at the other fields, so it runs when the instance is made.
        return value

    def _reject(self, path: WirePath, wanted: str, value: Any) -> Any:
        if isinstance(value, Mapping | list | tuple):
            found = "a map" if isinstance(value, Mapping) else "a list or block"
        else:
            found = repr(value)[:60]
        self.problems.append(Problem(path, f"{_name(path)} must be {wanted}, not {found}"))
        return _NO_VALUE


def _option_name(alias: str) -> str:
    """A field named `class_` is the option `class`, which Python would not take as a name."""
    return alias[:-1] if alias.endswith("_") and keyword.iskeyword(alias[:-1]) else alias


@functools.cache
def _field_types(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


def _entries(value: Any, path: WirePath) -> dict[str, tuple[Any, WirePath]] | None:
    if isinstance(value, Mapping):
        return {key: (item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple) and all(isinstance(block, Mapping) for block in value):
        return {
            key: (item, (*path, index, key))
            for index, block in enumerate(value)
            for key, item in block.items()
        }
    return None


def _convert(kind: type[Any], value: Any) -> Any:
    """Convert as HCL does, which loses nothing. Give None if there is no conversion."""
    if not isinstance(value, str | int | float):
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if kind is bool:
        return {"true": True, "false": False}.get(text)
    if kind is str:
        return text
    return kind(text) if (_WHOLE if kind is int else _DECIMAL).fullmatch(text) else None


def _name(path: WirePath) -> str:
    keys = [step for step in path if isinstance(step, str)]
    name = f'"{one_line(keys[-1])}"' if keys else "config"
    return f"each item of {name}" if path and isinstance(path[-1], int) else name


def _message_of(error: ValueError, path: WirePath) -> str:
    """Give an error's message alone, since attrs' own validators put more in `args`."""
    return str(error.args[0]) if error.args else f"{_name(path)} is not valid"


def _unknown(key: str, names: Sequence[str]) -> str:
    if close := difflib.get_close_matches(key, names, n=1):
        return f'unknown option "{one_line(key)}": did you mean "{close[0]}"?'
    known = ", ".join(sorted(names)) or "none"
    return f'unknown option "{one_line(key)}": the options here are {known}'
