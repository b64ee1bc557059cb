"""Go's structs, as a template sees them."""

from collections.abc import Mapping
from typing import Any

import gotpl


class RefusedError(gotpl.TemplateExecutionError):
    """Its text holds no value that the template has read, and so may be shown."""


class Struct(dict[str, Any]):
    """Unlike in a map, an unknown field is a mistake."""

    def __gotemplate_lookup__(self, field: str) -> Any:
        if field not in self:
            raise RefusedError(f"there is no field .{field} here; there are {', '.join(self)}")
        return self[field]


class Text(str):
    """Prints as a string, and has fields too."""

    fields: Struct

    @classmethod
    def of(cls, text: str, **fields: object) -> "Text":
        made = cls(text)
        made.fields = Struct(fields)
        return made

    def __gotemplate_lookup__(self, field: str) -> Any:
        return self.fields.__gotemplate_lookup__(field)


class Items(dict[str, Any]):
    """A variable's items. As in Go, its methods hide keys of the same name."""

    def __init__(self, items: Mapping[str, str], metadata: Struct, *, is_strict: bool) -> None:
        super().__init__({k: Text.of(items[k], Key=k, Value=items[k]) for k in sorted(items)})
        self._is_strict = is_strict
        self._methods = {
            "Keys": list(self),
            "Values": list(self.values()),
            "Tuples": [Struct(K=key, V=value) for key, value in self.items()],
            "Metadata": metadata,
            "Parent": Struct(metadata, Items=dict(self)),
        }

    def __gotemplate_lookup__(self, field: str) -> Any:
        if field in self._methods:
            return self._methods[field]
        return self[field] if field in self or self._is_strict else Text.of("", Key="", Value="")
