"""The functions that only compute. What is piped in is the last argument."""

import base64
import hashlib
import hmac
import json
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import yaml
from gotpl.funcs.sprig import text_func_map

from corelet.gotemplate._values import Struct

Number = int | float

_SPRIG: Mapping[str, Callable[..., Any]] = text_func_map()
# The first three would read the host. The others need libraries that we do not install.
_NOT_FROM_SPRIG = re.compile(
    r"env|expandenv|getHostByName|bcrypt|htpasswd|..cryptAES|gen[A-Z].*|buildCustomCert"
)
_BOOLEANS = dict.fromkeys(("1", "t", "T", "true", "TRUE", "True"), True)
_BOOLEANS |= dict.fromkeys(("", "0", "f", "F", "false", "FALSE", "False"), False)
_HTML_ESCAPES = {ord(one): f"\\u{ord(one):04x}" for one in "<>&"}


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _from_base64(text: str, alphabet: bytes | None = None) -> str:
    data = base64.b64decode(re.sub("[\r\n]", "", text), alphabet, validate=True)
    return data.decode(errors="surrogateescape")


def _plain(value: Any) -> Any:
    """As Go would encode it: a map in the order of its keys, and a struct in its own."""
    if isinstance(value, Mapping):
        keys = value if isinstance(value, Struct) else sorted(value)
        return {str(key): _plain(value[key]) for key in keys}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, str) else value


def _json(value: Any, indent: int | None = None) -> str:
    separators = (",", ": " if indent else ":")
    return json.dumps(_plain(value), indent=indent, separators=separators, ensure_ascii=False)


def _split(separator: str, text: str) -> list[str]:
    text = text.strip()
    return text.split(separator) if text and separator else list(text)


def _split_to_map(between: str, within: str, text: str) -> dict[str, str]:
    pairs = (part.split(within, 1) for part in _split(between, text))
    return {pair[0]: pair[1] for pair in pairs if len(pair) == 2}


def _indent(spaces: int, text: str) -> str:
    return re.sub(r"(?m)^(?=.)", " " * spaces, text)


def _by_tag(services: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for service in services:
        for tag in service["Tags"]:
            groups.setdefault(tag, []).append(service)
    return groups


def _divide(divisor: Number, value: Number) -> Number:
    if isinstance(value, float) or isinstance(divisor, float):
        return value / divisor
    quotient = abs(value) // abs(divisor)  # Go rounds towards zero.
    return quotient if (value < 0) == (divisor < 0) else -quotient


def _arithmetic(operation: Callable[[Any, Any], Number]) -> Callable[..., Number]:
    def on_numbers(first: object, second: object) -> Number:
        if not {type(first), type(second)} <= {int, float}:
            raise TypeError
        return operation(first, second)

    return on_numbers


def _timestamp(layout: str = "2006-01-02T15:04:05Z07:00") -> str:
    now = int(time.time())
    return str(now if layout == "unix" else _SPRIG["dateInZone"](layout, now, "UTC"))


def _parse_uint(text: str) -> int:
    if text.startswith(("-", "+")):
        raise ValueError
    return int(text or 0)


def _merged(base: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Where both have a value that is no map, that of `other` wins."""
    merged = {**base, **other}
    for key in base.keys() & other.keys():
        if isinstance(base[key], Mapping) and isinstance(other[key], Mapping):
            merged[key] = _merged(base[key], other[key])
    return merged


HELPERS: Mapping[str, Callable[..., object]] = {
    **{f"sprig_{name}": one for name, one in _SPRIG.items() if not _NOT_FROM_SPRIG.fullmatch(name)},
    "base64Encode": lambda text: base64.b64encode(_bytes(text)).decode(),
    "base64URLEncode": lambda text: base64.urlsafe_b64encode(_bytes(text)).decode(),
    "base64Decode": lambda text: _from_base64(text),
    "base64URLDecode": lambda text: _from_base64(text, b"-_"),
    "md5sum": lambda text: hashlib.md5(_bytes(text), usedforsecurity=False).hexdigest(),
    "sha256Hex": lambda text: hashlib.sha256(_bytes(text)).hexdigest(),
    "hmacSHA256Hex": lambda text, key: hmac.digest(_bytes(key), _bytes(text), "sha256").hex(),
    "byTag": _by_tag,
    "in": lambda among, value: value in among,
    "contains": lambda value, among: value in among,
    "containsAll": lambda values, among: all(one in among for one in values),
    "containsAny": lambda values, among: any(one in among for one in values),
    "containsNone": lambda values, among: not any(one in among for one in values),
    "containsNotAll": lambda values, among: not all(one in among for one in values),
    "loop": lambda *ends: list(range(*map(int, ends))),
    "mergeMap": lambda first, second: _merged(second, first),
    "mergeMapWithOverride": _merged,
    "indent": _indent,
    "join": lambda separator, texts: separator.join(texts),
    "split": _split,
    "splitToMap": _split_to_map,
    "replaceAll": lambda old, new, text: text.replace(old, new),
    "regexMatch": _SPRIG["mustRegexMatch"],
    "regexReplaceAll": lambda pattern, new, text: _SPRIG["regexReplaceAll"](pattern, text, new),
    "toLower": lambda text: text.lower(),
    "toUpper": lambda text: text.upper(),
    "toTitle": _SPRIG["title"],
    "trim": lambda characters, text: text.strip(characters),
    "trimPrefix": lambda prefix, text: text.removeprefix(prefix),
    "trimSuffix": lambda suffix, text: text.removesuffix(suffix),
    "trimSpace": lambda text: text.strip(),
    "parseBool": lambda text: _BOOLEANS[text],
    "parseFloat": lambda text: float(text or 0),
    "parseInt": lambda text: int(text or 0),
    "parseUint": _parse_uint,
    "parseJSON": lambda text: json.loads(text or "{}", parse_int=float),
    "parseYAML": lambda text: yaml.safe_load(str(text) or "{}"),
    "toJSON": lambda value: _json(value).translate(_HTML_ESCAPES),
    "toJSONPretty": lambda value: _json(value, 2).translate(_HTML_ESCAPES),
    "toUnescapedJSON": lambda value: _json(value),
    "toUnescapedJSONPretty": lambda value: _json(value, 2),
    "toYAML": lambda value: yaml.safe_dump(_plain(value), allow_unicode=True).strip(),
    "timestamp": _timestamp,
    "add": _arithmetic(lambda other, value: value + other),
    "subtract": _arithmetic(lambda other, value: value - other),
    "multiply": _arithmetic(lambda other, value: value * other),
    "divide": _arithmetic(_divide),
    "modulo": _arithmetic(lambda divisor, value: value - divisor * _divide(divisor, value)),
    "minimum": _arithmetic(min),
    "maximum": _arithmetic(max),
}


class Scratch:
    """What `scratch` gives, for one rendering. The methods have their names in a template."""

    METHODS = ("Key", "Get", "Set", "SetX", "MapSet", "MapSetX", "MapValues")

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def Key(self, key: str) -> bool:
        return key in self._values

    def Get(self, key: str) -> Any:
        return self._values.get(key)

    def Set(self, key: str, value: Any) -> str:
        self._values[key] = value
        return ""

    def SetX(self, key: str, value: Any) -> str:
        return self.Set(key, self._values.get(key, value))

    def MapSet(self, name: str, key: str, value: Any) -> str:
        self._values.setdefault(name, {})[key] = value
        return ""

    def MapSetX(self, name: str, key: str, value: Any) -> str:
        return self.MapSet(name, key, self._values.get(name, {}).get(key, value))

    def MapValues(self, name: str) -> list[Any]:
        values = self._values.get(name, {})
        return [values[key] for key in sorted(values)]
