"""Go's structs and typed maps, as a template sees them."""

from collections.abc import Mapping
from typing import Any, Self

import gotpl

from corelet.gotemplate._sources import RenderError


class Struct(dict[str, Any]):
    """A Go struct, in which an unknown field is an error. `methods` are not printed or encoded."""

    def __init__(self, fields: Mapping[str, Any], **methods: Any) -> None:
        super().__init__(fields)
        self.methods = methods

    def __gotemplate_lookup__(self, field: str) -> Any:
        known = self.methods if field in self.methods else self
        if field not in known:
            why = f"there is no field .{field} here; there are {', '.join(self | self.methods)}"
            raise gotpl.TemplateExecutionError(why) from RenderError(why)  # gotpl adds the line.
        return known[field]


class Text(str):
    """A string that also has fields. If `encoded` is set, JSON and YAML show that instead."""

    fields: Struct
    encoded: object = None

    @classmethod
    def of(cls, text: str, *, encoded: object = None, **fields: object) -> Self:
        made = cls(text)
        made.fields, made.encoded = Struct(fields, String=text), encoded
        return made

    def __gotemplate_lookup__(self, field: str) -> Any:
        return self.fields.__gotemplate_lookup__(field)


class MapOf(dict[str, Any]):
    """A map whose values have one type, and whose missing keys give that type's zero."""

    def __init__(self, items: Mapping[str, Any], zero: object, *, is_strict: bool) -> None:
        super().__init__(items)
        self.zero, self._is_strict = zero, is_strict

    def __gotemplate_lookup__(self, field: str) -> Any:
        return self[field] if self._is_strict else self.get(field, self.zero)


class Items(MapOf):
    """A variable's items. As in Go, its methods hide keys of the same name."""

    def __init__(self, items: Mapping[str, str], metadata: Text, *, is_strict: bool) -> None:
        parent = Struct({**metadata.fields, "Items": self}, Metadata=metadata)
        about = {"Metadata": metadata, "Parent": parent}
        found = {k: Text.of(items[k], Key=k, Value=items[k], **about) for k in sorted(items)}
        super().__init__(found, Text.of("", Key="", Value=""), is_strict=is_strict)
        self._methods = about | {
            "Keys": list(self),
            "Values": list(self.values()),
            "Tuples": [Struct({"K": key, "V": value}) for key, value in self.items()],
            "ItemsMap": {key: items[key] for key in self},
        }

    def __gotemplate_lookup__(self, field: str) -> Any:
        if field in self._methods:
            return self._methods[field]
        return super().__gotemplate_lookup__(field)


def index(value: Any, *keys: Any) -> Any:
    """Go's `index`. The engine's own knows nothing of a `MapOf`."""
    for key in keys:
        if isinstance(value, Mapping):
            value = value.get(key, value.zero if isinstance(value, MapOf) else None)
        elif type(key) is int and key >= 0:
            value = (as_bytes(value) if isinstance(value, str) else value)[key]
        else:
            raise TypeError
    return value


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
