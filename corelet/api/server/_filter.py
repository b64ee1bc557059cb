"""Nomad's filter expressions, which choose the items of a list by their JSON.

    Status == "running" and not (Meta.team in Tags or any TaskGroups as g { g.Name matches "^web" })

A field that an item lacks is a mistake. Deeper down, what is missing or null is only *absent*: it
equals nothing, holds nothing, and is empty.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from corelet.model import quote

MAX_CHARACTERS = 4096
MAX_DEPTH = 32
MAX_STEPS = 100_000  # Turns of `any` and `all`, for one item.

_TOKEN = re.compile(
    r"""\s*(?: (?P<string>"(?:[^"\\]|\\.)*" | `[^`]*`)
             | (?P<number>-?[0-9]+(?:\.[0-9]+)?(?![\w.]))
             | (?P<word>[a-zA-Z_][\w/]*(?:\.[\w/]+)*)
             | (?P<more>(?:\.[\w/]+)+)
             | (?P<sign>[=!]=|[()\[\]{},]) )""",
    re.VERBOSE | re.ASCII,
)
_BOOLEANS = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


class FilterError(Exception):
    """An expression cannot be read, or does not suit the items. The text says how to mend it."""


@attrs.define(eq=False)
class _Scope:
    item: Mapping[str, Any]
    bound: dict[str, Any] = attrs.Factory(dict)  # By `any` and `all`.
    steps: int = 0

    def find(self, path: tuple[str, ...]) -> Any:
        first, *rest = path
        if first not in self.bound and first not in self.item:
            raise FilterError(f"this list has no field {quote(first)}")
        value = self.bound[first] if first in self.bound else self.item[first]
        for key in rest:
            if isinstance(value, Mapping):
                value = value.get(key)
            elif isinstance(value, list | tuple) and key.isascii() and key.isdecimal():
                value = value[int(key)] if int(key) < len(value) else None
            elif value is not None:
                raise FilterError(f"{quote('.'.join(path))} has no part {quote(key)}")
        return value


_Test = Callable[[_Scope], bool]


@attrs.frozen
class Filter:
    """An expression that has been read. Both making and using it may raise `FilterError`."""

    fields: frozenset[str]  # Those of an item that it names.
    _test: _Test

    @classmethod
    def parse(cls, text: str) -> "Filter":
        if len(text) > MAX_CHARACTERS:
            raise FilterError(f"keep it to {MAX_CHARACTERS} characters")
        parser = _Parser(text)
        test = parser.expression(0)
        parser.expect("")
        return cls(frozenset(parser.fields), test)

    def matches(self, item: Mapping[str, Any]) -> bool:
        return self._test(_Scope(item))


@attrs.frozen
class _Operand:
    """A word or a string. Its place says whether it is a selector or a value."""

    text: str
    path: tuple[str, ...] | None


class _Parser:
    def __init__(self, text: str) -> None:
        self.fields: set[str] = set()
        self._tokens: list[tuple[str, str]] = []  # Each a kind and its text, last first.
        offset, text = 0, text.rstrip()
        while offset < len(text):
            if not (found := _TOKEN.match(text, offset)):
                raise FilterError(f"it makes no sense from {quote(text[offset:].lstrip())} on")
            kind, offset = str(found.lastgroup), found.end()
            self._tokens.append((kind, found[kind]))
        self._tokens = [("end", ""), *reversed(self._tokens)]

    def expression(self, depth: int) -> _Test:
        choices = [self._conjunction(depth)]
        while self._take("or"):
            choices.append(self._conjunction(depth))
        return lambda scope: any(test(scope) for test in choices)

    def _conjunction(self, depth: int) -> _Test:
        parts = [self._term(depth)]
        while self._take("and"):
            parts.append(self._term(depth))
        return lambda scope: all(test(scope) for test in parts)

    def _term(self, depth: int) -> _Test:
        if depth > MAX_DEPTH:
            raise FilterError(f"nest it no more than {MAX_DEPTH} deep")
        if self._take("not"):
            inner = self._term(depth + 1)
            return lambda scope: not inner(scope)
        if self._take("("):
            inner = self.expression(depth + 1)
            self.expect(")")
            return inner
        if quantifier := self._take("any", "all"):
            return self._loop(any if quantifier == "any" else all, depth)
        return self._comparison()

    def _loop(self, quantifier: Callable[[Any], bool], depth: int) -> _Test:
        path = self._path(self._operand())
        self.expect("as")
        names = [self._operand().text]
        if self._take(","):
            names.append(self._operand().text)
        self.expect("{")
        inner = self.expression(depth + 1)
        self.expect("}")

        def test(scope: _Scope) -> bool:
            found, outer = scope.find(path), scope.bound
            if not isinstance(found, Mapping | list | tuple | None):
                raise FilterError(f"{quote('.'.join(path))} is no list or map")
            is_map = isinstance(found, Mapping)

            def holds_for(key: object, value: object) -> bool:
                if (steps := scope.steps + 1) > MAX_STEPS:
                    raise FilterError(f"its loops take over {MAX_STEPS} turns for one item")
                # One name alone is a map's key, or a list's element.
                values = (key, value) if is_map or len(names) == 2 else (value,)
                scope.steps, scope.bound = steps, outer | dict(zip(names, values, strict=False))
                return inner(scope)

            pairs = found.items() if isinstance(found, Mapping) else enumerate(found or ())
            result = quantifier(holds_for(*pair) for pair in pairs)
            scope.bound = outer
            return result

        return test

    def _comparison(self) -> _Test:
        left = self._operand()
        is_state = self._take("is")
        is_negated = bool(self._take("not"))
        holds: Callable[[Any], bool]
        if is_state:
            self.expect("empty", "nil")
            holds = _is_empty
        else:
            signs = () if is_negated else ("==", "!=")
            operator, right = self.expect(*signs, "in", "contains", "matches"), self._operand()
            if operator == "in":
                left, right = right, left
            is_negated |= operator == "!="
            holds = _test_for(operator, right.text)
        path = self._path(left)

        def test(scope: _Scope) -> bool:
            found = scope.find(path)
            try:
                return holds(found) != is_negated
            except (KeyError, TypeError, ValueError):
                name = quote(".".join(path))
                raise FilterError(f"that test or value does not suit the type of {name}") from None

        return test

    def _operand(self) -> _Operand:
        kind, text = self._tokens[-1]
        if kind not in ("string", "number", "word"):
            raise FilterError(f"write a field or a value {self._where()}")
        self._tokens.pop()
        if kind == "number":
            return _Operand(text, None)
        if kind == "string":
            text = _unquote(text)
            pointer = (part.replace("~1", "/").replace("~0", "~") for part in text.split("/")[1:])
            return _Operand(text, tuple(pointer) if text.startswith("/") else None)
        path = text.split(".")
        while True:
            if self._tokens[-1][0] == "more":
                path += self._tokens.pop()[1].split(".")[1:]
            elif not self._take("["):
                return _Operand(".".join(path), tuple(path))
            elif self._tokens[-1][0] == "string":
                path.append(_unquote(self._tokens.pop()[1]))
                self.expect("]")
            else:
                raise FilterError(f"write a key in quotes {self._where()}")

    def _path(self, operand: _Operand) -> tuple[str, ...]:
        if operand.path is None:
            raise FilterError(f"write a field in the place of {quote(operand.text)}")
        self.fields.add(operand.path[0])
        return operand.path

    def _take(self, *texts: str) -> str | None:
        return self._tokens.pop()[1] if self._tokens[-1][1] in texts else None

    def expect(self, *texts: str) -> str:
        if (found := self._take(*texts)) is None:
            raise FilterError(f"write {' or '.join(texts) or 'and, or or nothing'} {self._where()}")
        return found

    def _where(self) -> str:
        return f"in the place of {quote(text)}" if (text := self._tokens[-1][1]) else "at its end"


def _unquote(text: str) -> str:
    try:
        return text[1:-1] if text.startswith("`") else str(json.loads(text, strict=False))
    except ValueError:
        raise FilterError(f"{quote(text)} has a bad escape: write it between backticks") from None


def _test_for(operator: str, text: str) -> Callable[[Any], bool]:
    if operator == "matches":
        search = _compile(text)
        return lambda found: found is not None and _search(search, found)
    return lambda found: (_equals if operator in ("==", "!=") else _contains)(found, text)


def _is_empty(found: object) -> bool:
    return not found


def _equals(found: object, text: str) -> bool:
    """Read the text as the field's type, so that `Priority == "50"` means the number."""
    match found:
        case None | str():
            return found == text
        case bool():
            return found == _BOOLEANS[text.lower()]
        case int():
            return found == int(text)
        case float():
            return found == float(text)
    raise TypeError


def _contains(found: Any, text: str) -> bool:
    if isinstance(found, list | tuple):
        return any(_equals(element, text) for element in found)
    return found is not None and text in found


def _compile(pattern: str) -> Callable[[str], object]:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        search: Callable[[str], object] = re2.compile(pattern, options).search
    except (re2.error, UnicodeError):
        raise FilterError(f"{quote(pattern)} is no regular expression") from None
    return search


def _search(search: Callable[[str], object], found: object) -> bool:
    if not isinstance(found, str):
        raise TypeError
    return search(found) is not None
