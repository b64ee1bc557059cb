"""The template functions that only compute. A value that is piped in is the last argument."""

import base64
import datetime
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gotpl.funcs.sprig import text_func_map

from corelet.gotemplate._encodings import parse_json, parse_yaml, to_json, to_yaml
from corelet.gotemplate._pairs import by_key, by_meta, explode, explode_map
from corelet.gotemplate._values import MapOf, as_bytes, index

Number = int | float

_SPRIG: Mapping[str, Callable[..., Any]] = text_func_map()
# The first three would read the host. The others need libraries that we do not install.
_NOT_FROM_SPRIG = re.compile(
    r"env|expandenv|getHostByName|bcrypt|htpasswd|..cryptAES|gen[A-Z].*|buildCustomCert"
)
_BOOLEANS = dict.fromkeys(("1", "t", "T", "true", "TRUE", "True"), True)
_BOOLEANS |= dict.fromkeys(("", "0", "f", "F", "false", "FALSE", "False"), False)
# Python's own idea of a blank has four control characters more.
_BLANKS = "".join(char for char in map(chr, range(0x3001)) if char.isspace()).replace(
    "\x1c\x1d\x1e\x1f", ""
)


def _hex_digest(algorithm: str, text: str) -> str:
    import hashlib  # Late, since it loads OpenSSL.

    return hashlib.new(algorithm, as_bytes(text), usedforsecurity=False).hexdigest()


def _hmac_sha256_hex(text: str, key: str) -> str:
    import hmac  # Likewise.

    return hmac.digest(as_bytes(key), as_bytes(text), "sha256").hex()


def _from_base64(text: str, alphabet: bytes | None = None) -> str:
    data = base64.b64decode(re.sub("[\r\n]", "", text), alphabet, validate=True)
    return data.decode(errors="surrogateescape")


def _split(separator: str, text: str) -> list[str]:
    text = text.strip(_BLANKS)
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


def _is_in(among: object, value: object) -> bool:
    """Whether a list or a text holds the value. As in Go, 1 is not 1.0."""
    if isinstance(among, str):
        return isinstance(value, str) and value in among
    return isinstance(among, list | tuple) and any(
        item == value and isinstance(item, float) == isinstance(value, float) for item in among
    )


def _each_letter(change: Callable[[str], str], text: str) -> str:
    """Change the case letter by letter, as Go does: "ß" does not become "SS"."""
    if text.isascii():
        return change(text)
    return "".join(new if len(new := change(char)) == 1 else char for char in text)


def _title(text: str) -> str:
    return re.sub(r"\w+(?:[.'\u2019]\w+)*", lambda word: _capital(word[0]), text)


def _capital(word: str) -> str:
    return re.sub(r"[^\W\d_]", lambda letter: letter[0].title(), word, count=1)


def _divide(divisor: Number, value: Number) -> Number:
    if isinstance(value, float) or isinstance(divisor, float):
        return value / divisor if divisor else value * math.copysign(math.inf, divisor)
    quotient = abs(value) // abs(divisor)  # Go rounds towards zero.
    return quotient if (value < 0) == (divisor < 0) else -quotient


def _arithmetic(operation: Callable[[Any, Any], Number]) -> Callable[..., Number]:
    def on_numbers(first: object, second: object) -> Number:
        if not {type(first), type(second)} <= {int, float}:
            raise TypeError
        return operation(first, second)

    return on_numbers


def _timestamp(layout: str = "2006-01-02T15:04:05Z07:00") -> str:
    now = datetime.datetime.now(datetime.UTC)
    return str(int(now.timestamp()) if layout == "unix" else format_time(layout, now))


def format_time(layout: str, time: datetime.datetime) -> str:
    return str(_SPRIG["dateInZone"](layout, time, "UTC"))


def _parse_float(text: str) -> float:
    return float.fromhex(text) if "x" in text.lower() else float(text or 0)


def _parse_uint(text: str) -> int:
    if text.startswith(("-", "+")):
        raise ValueError
    return int(text or 0)


def _merge(into: dict[str, Any], other: Mapping[str, Any], *, overrides: bool) -> dict[str, Any]:
    """Merge `other` into `into`. An empty value is replaced even without `overrides`."""
    for key, value in other.items():
        if isinstance(into.get(key), dict) and isinstance(value, Mapping):
            _merge(into[key], value, overrides=overrides)
        elif overrides or not into.get(key):
            into[key] = value
    return into


def typed_map_functions(*, is_strict: bool) -> dict[str, Callable[..., object]]:
    """Give the functions whose maps have a zero value for a missing key."""

    def giving(zero: object, function: Callable[..., Any]) -> Callable[..., MapOf]:
        return lambda *arguments: MapOf(function(*arguments), zero, is_strict=is_strict)

    return {
        "splitToMap": giving("", _split_to_map),
        "sprig_split": giving("", _SPRIG["split"]),
        "sprig_splitn": giving("", _SPRIG["splitn"]),
        "byTag": giving([], _by_tag),
        "byKey": giving([], by_key),
        "byMeta": giving([], by_meta),
    }


PURE_FUNCTIONS: Mapping[str, Callable[..., object]] = {
    **{f"sprig_{name}": _SPRIG[name] for name in _SPRIG if not _NOT_FROM_SPRIG.fullmatch(name)},
    "base64Encode": lambda text: base64.b64encode(as_bytes(text)).decode(),
    "base64URLEncode": lambda text: base64.urlsafe_b64encode(as_bytes(text)).decode(),
    "base64Decode": lambda text: _from_base64(text),
    "base64URLDecode": lambda text: _from_base64(text, b"-_"),
    "md5sum": lambda text: _hex_digest("md5", text),
    "sha256Hex": lambda text: _hex_digest("sha256", text),
    "hmacSHA256Hex": _hmac_sha256_hex,
    "index": index,
    "in": _is_in,
    "contains": lambda value, among: _is_in(among, value),
    "containsAll": lambda values, among: all(_is_in(among, item) for item in values),
    "containsAny": lambda values, among: any(_is_in(among, item) for item in values),
    "containsNone": lambda values, among: not any(_is_in(among, item) for item in values),
    "containsNotAll": lambda values, among: not all(_is_in(among, item) for item in values),
    "loop": lambda *ends: list(range(*map(int, ends))),
    "explode": lambda pairs: explode(pairs),
    "explodeMap": lambda values: explode_map(values),
    "mergeMap": lambda into, other: _merge(into, other, overrides=False),
    "mergeMapWithOverride": lambda into, other: _merge(into, other, overrides=True),
    "indent": _indent,
    "join": lambda separator, texts: separator.join(texts),
    "split": _split,
    "replaceAll": lambda old, new, text: text.replace(old, new),
    "regexMatch": _SPRIG["mustRegexMatch"],
    "regexReplaceAll": lambda pattern, new, text: _SPRIG["regexReplaceAll"](pattern, text, new),
    "toLower": lambda text: _each_letter(str.lower, text.replace("\u0130", "i")),
    "toUpper": lambda text: _each_letter(str.upper, text),
    "toTitle": _title,
    "trim": lambda characters, text: text.strip(characters),
    "trimPrefix": lambda prefix, text: text.removeprefix(prefix),
    "trimSuffix": lambda suffix, text: text.removesuffix(suffix),
    "trimSpace": lambda text: text.strip(_BLANKS),
    "parseBool": lambda text: _BOOLEANS[text],
    "parseFloat": _parse_float,
    "parseInt": lambda text: int(text or 0),
    "parseUint": _parse_uint,
    "parseJSON": parse_json,
    "parseYAML": parse_yaml,
    "toJSON": lambda value: to_json(value),
    "toJSONPretty": lambda value: to_json(value, is_pretty=True),
    "toUnescapedJSON": lambda value: to_json(value, escapes_html=False),
    "toUnescapedJSONPretty": lambda value: to_json(value, is_pretty=True, escapes_html=False),
    "toYAML": to_yaml,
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
    """The store that `scratch` gives, for one rendering. Templates call its methods by name."""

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
