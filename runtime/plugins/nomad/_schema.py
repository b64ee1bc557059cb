"""Checks a `config` block against a plugin's own schema, and gives the value that the plugin reads.

The schema is a tree of HCL's decoding rules. A plugin expects every option in the result, with its
type converted and its default filled in. As in `decode_config`, a block and a map are both taken
wherever either is wanted.
"""

import difflib
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, Self

import attrs

from corelet.jobspec import hcl
from corelet.model import InvalidError, Problem, WirePath
from corelet.runtime.plugins.grpc import Message
from corelet.terminal import one_line

_LARGEST_WHOLE = 2**63 - 1


class SchemaError(Exception):
    """The schema itself makes no sense."""


@attrs.frozen
class SchemaConfig:
    """A `config` block, as its plugin takes it. Each schema has a subclass."""

    values: Any = attrs.field(repr=False)
    schema: ClassVar[Message]
    unsafe: ClassVar[Mapping[str, str]]  # See `Quirks.unsafe_settings`.

    @classmethod
    def read_config(cls, data: Mapping[str, Any], *, preview: bool) -> Self:
        reader = _Reader(preview)
        values = reader.read_body(cls.schema, data, ())
        for name, why in cls.unsafe.items():
            if isinstance(values, dict) and values.get(name):
                values[name] = False  # Some releases have it on by default.
                if data.get(name) is not None:
                    message = f"cannot use {name}: {why}. Remove it"
                    reader.problems.append(Problem((name,), message))
        if reader.problems:
            raise InvalidError(reader.problems)
        return cls(values)


def config_class(schema: Message, unsafe: Mapping[str, str] = {}) -> type[SchemaConfig]:
    """Make the class for a schema. Raises `SchemaError` if it cannot be used."""
    _check(schema, "")
    return type("PluginConfig", (SchemaConfig,), {"schema": schema, "unsafe": unsafe})


def _check(spec: Message, name: str) -> None:
    if not (kind := spec.WhichOneof("choice")):
        return
    rule = getattr(spec, kind)
    try:
        if kind in ("attr", "block_attrs"):
            hcl.conversion_to(_parse(rule.type or "any"), hcl.Scope().budget)
        elif kind == "literal":
            _literal(rule.text)
    except hcl.HclError as error:
        raise SchemaError(f'option "{one_line(name)}": {one_line(error.message)}') from None
    for inner, inner_name in _inner_specs(spec, name):
        _check(inner, inner_name)
    if hasattr(rule, "nested"):
        _check(rule.nested, name)


def _inner_specs(spec: Message, name: str) -> list[tuple[Message, str]]:
    """The rules that read from the same block as this one, each with the name that it implies."""
    match spec.WhichOneof("choice"):
        case "object":
            return [(spec.object.fields[key], key) for key in sorted(spec.object.fields)]
        case "array":
            return [(item, name) for item in spec.array.items]
        case "default":
            return [(spec.default.primary, name), (spec.default.fallback, name)]
    return []


def _option_names(spec: Message, name: str) -> Iterator[str]:
    kind = spec.WhichOneof("choice")
    if kind and hasattr(rule := getattr(spec, kind), "name"):
        yield rule.name or name
    for inner, inner_name in _inner_specs(spec, name):
        yield from _option_names(inner, inner_name)


def _parse(text: str) -> hcl.Expression:
    return hcl.parse_expression(hcl.Source.of(text, "the plugin's schema"))


def _literal(text: str) -> Any:
    scope = hcl.Scope(functions=hcl.standard_functions(Path("/")))
    return _plain(scope.evaluate(_parse(text)))


def _plain(value: Any) -> Any:
    """Give a value that msgpack can hold. A plugin cannot read 1.0 into a whole number."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, int | float | Fraction) and not isinstance(value, bool):
        is_whole = -_LARGEST_WHOLE <= value <= _LARGEST_WHOLE and value % 1 == 0
        return int(value) if is_whole else float(value)
    return value


def _is_blocks(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _name(path: WirePath) -> str:
    keys = [step for step in path if isinstance(step, str)]
    return f'"{one_line(keys[-1])}"' if keys else "config"


@attrs.define
class _Reader:
    _is_preview: bool  # A value with `${` in it is not known yet.
    problems: list[Problem] = attrs.Factory(list)

    def read_body(self, spec: Message, body: Mapping[str, Any], path: WirePath) -> Any:
        known = sorted(set(_option_names(spec, "")))
        meant = set()
        for key in body:
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1)
                meant.update(close)
                options = f"the options here are {', '.join(known) or 'none'}"
                fix = f'did you mean "{close[0]}"?' if close else options
                self._refuse((*path, key), one_line(f'unknown option "{key}": {fix}'))
        return self._read(spec, "", body, path, meant)

    def _read(
        self, spec: Message, name: str, body: Mapping[str, Any], path: WirePath, meant: set[str]
    ) -> Any:
        kind = spec.WhichOneof("choice")
        if kind in (None, "literal"):
            return _literal(spec.literal.text) if kind else None
        if kind in ("object", "array", "default"):
            inner = _inner_specs(spec, name)
            values = [self._read(rule, key, body, path, meant) for rule, key in inner]
            if kind == "default":
                return values[1] if values[0] is None else values[0]
            keys = [key for _, key in inner]
            return values if kind == "array" else dict(zip(keys, values, strict=True))
        rule = getattr(spec, kind)
        name = rule.name or name
        value, where = body.get(name), (*path, name)
        is_missing = value is None or (kind != "attr" and value == [])
        is_required = getattr(rule, "required", False) or getattr(rule, "least", 0)
        if is_missing and is_required and name not in meant:
            self._refuse(path, f'{_name(path)} needs "{one_line(name)}": add it')
        if is_missing:
            return {"block_list": [], "block_set": [], "block_map": {}}.get(kind)
        if kind == "attr":
            return self._convert(_parse(rule.type or "any"), value, where)
        return self._read_blocks(kind, rule, value, where)

    def _read_blocks(self, kind: str, rule: Message, value: Any, path: WirePath) -> Any:
        if kind == "block_map":
            return self._read_labelled(rule.nested, len(rule.labels), value, path)
        blocks = self._blocks(value, path)
        least, most = (rule.least, rule.most) if kind in ("block_list", "block_set") else (0, 1)
        if 0 < most < len(blocks):
            times = "once" if most == 1 else f"{most} times"
            self._refuse(blocks[most][1], f"{_name(path)} may be given only {times}")
        elif len(blocks) < least:
            self._refuse(path, f"{_name(path)} must be given at least {least} times")
        if kind == "block_attrs":
            return self._convert(_parse(f"map({rule.type or 'any'})"), blocks and value, path)
        values = [self.read_body(rule.nested, body, where) for body, where in blocks]
        if kind == "block_set":
            return [item for index, item in enumerate(values) if item not in values[:index]]
        return values if kind == "block_list" else next(iter(values), None)

    def _read_labelled(self, spec: Message, labels: int, value: Any, path: WirePath) -> Any:
        if not labels:
            return self._read_blocks("block", _Nested(spec), value, path)
        found: dict[str, Any] = {}
        for body, where in self._blocks(value, path):
            for label, inner in body.items():
                read = self._read_labelled(spec, labels - 1, inner, (*where, label))
                if label in found and labels == 1:
                    self._refuse((*where, label), f'"{one_line(label)}" may be given only once')
                found[label] = {**found.get(label, {}), **read} if labels > 1 else read
        return found

    def _blocks(self, value: Any, path: WirePath) -> list[tuple[Mapping[str, Any], WirePath]]:
        if isinstance(value, Mapping):
            return [(value, path)]
        if _is_blocks(value):
            return [(block, (*path, index)) for index, block in enumerate(value)]
        self._refuse(path, f"{_name(path)} must be a block, in {{ }}")
        return []

    def _convert(self, kind: hcl.Expression, value: Any, path: WirePath) -> Any:
        if value is None or (self._is_preview and isinstance(value, str) and "${" in value):
            return value
        arguments: Any = getattr(kind, "arguments", None)  # A type such as `list(T)` is a call.
        collection, inner = (getattr(kind, "name", ""), arguments[0]) if arguments else ("", kind)
        if collection in ("list", "set"):
            if isinstance(value, Mapping) and getattr(inner, "name", "") in ("map", "object"):
                return [self._convert(inner, value, path)]
            if isinstance(value, list | tuple):
                items = [self._convert(inner, item, (*path, at)) for at, item in enumerate(value)]
                is_list = collection == "list"
                return [item for at, item in enumerate(items) if is_list or item not in items[:at]]
        elif collection == "map" and (isinstance(value, Mapping) or _is_blocks(value)):
            return {
                key: self._convert(inner, item, (*where, key))
                for body, where in self._blocks(value, path)
                for key, item in body.items()
            }
        elif collection == "object" and _is_blocks(value) and len(value) == 1:
            value = value[0]
        try:
            return _plain(hcl.conversion_to(kind, hcl.Scope().budget)(_as_hcl(value)))
        except hcl.HclError as error:
            self._refuse(path, f"cannot use {_name(path)}: {error.message.rstrip('.')}")
            return None

    def _refuse(self, path: WirePath, message: str) -> None:
        self.problems.append(Problem(path, message))


@attrs.frozen
class _Nested:
    nested: Message


def _as_hcl(value: Any) -> hcl.Value:
    if isinstance(value, Mapping):
        return {key: _as_hcl(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_hcl(item) for item in value]
    value = _plain(value)
    return Fraction(repr(value)) if isinstance(value, float) else value
