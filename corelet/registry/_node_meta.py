"""The node's meta: what its configuration says, and what was applied while it ran."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from corelet.errors import ConflictError
from corelet.model import quote
from corelet.store import Kind, Store

MAX_DYNAMIC_BYTES = 64 << 10
_KEY = re.compile(r"[^\W\d][\w-]*(\.[^\W\d][\w-]*)*")  # As a job can name it.


@attrs.frozen
class _Applied:
    values: Mapping[str, str | None] = attrs.field(factory=dict)  # None hides a static key.


_KIND = Kind("cluster-meta", _Applied)
_Records = Mapping[Kind[Any], Mapping[str, _Applied]]


@attrs.define(eq=False)
class DynamicMeta:
    """Holds the keys that `nomad node meta apply` sets over those of the configuration."""

    _store: Store
    static: Mapping[str, str]
    _on_change: Callable[[], None]
    dynamic: Mapping[str, str | None] = attrs.field(factory=dict, init=False)

    async def restore(self) -> None:
        self.dynamic = (await self._store.load(_KIND)).get(_KIND.name, _Applied()).values

    @property
    def effective(self) -> dict[str, str]:
        merged = {**self.static, **self.dynamic}
        return {key: value for key, value in merged.items() if value is not None}

    def records(self) -> _Records:
        return {_KIND: {_KIND.name: _Applied(self.dynamic)}}

    def prepare(self, given: _Records) -> _Records:
        return {_KIND: {_KIND.name: given[_KIND].get(_KIND.name, _Applied())}}

    def adopt(self, records: _Records) -> None:
        self.dynamic = records[_KIND][_KIND.name].values
        self._on_change()

    def to_wire(self) -> dict[str, object]:
        return {"Meta": self.effective, "Dynamic": dict(self.dynamic), "Static": dict(self.static)}

    async def apply(self, changes: Mapping[str, str | None]) -> None:
        """Set keys, or unset them with None. A `StoreError` only means that they are unsaved."""
        if not changes:
            raise ConflictError("cannot change the node's meta: give at least one key")
        for key, value in changes.items():
            if not _KEY.fullmatch(key):
                raise ConflictError(
                    f"cannot set the meta key {quote(key)}: write names joined by dots, each of "
                    "letters, digits, - and _, and starting with a letter or _"
                )
            if value and "\0" in value:
                raise ConflictError(f"cannot set the meta key {quote(key)}: remove its NUL")
        dynamic = {
            key: value
            for key, value in {**self.dynamic, **changes}.items()
            if value is not None or key in self.static
        }
        if _size(dynamic) > max(MAX_DYNAMIC_BYTES, _size(self.dynamic)):
            raise ConflictError(
                f"cannot keep over {MAX_DYNAMIC_BYTES} bytes of the node's meta: unset some keys"
            )
        self.dynamic = dynamic
        self._store.stage(_KIND, _KIND.name, _Applied(self.dynamic))
        self._on_change()
        await self._store.flush()


def _size(meta: Mapping[str, str | None]) -> int:
    return sum(len(f"{key}{value or ''}".encode(errors="replace")) for key, value in meta.items())
