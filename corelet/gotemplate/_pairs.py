"""The template functions that regroup what was read from Consul."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from corelet.gotemplate._values import Struct


def by_key(pairs: Iterable[Struct]) -> dict[str, list[Struct]]:
    """Group pairs by their top folder, which is taken off each key."""
    groups: dict[str, list[Struct]] = {}
    for pair in pairs:
        folder, _, rest = pair["Key"].partition("/")
        if rest:
            groups.setdefault(folder, []).append(Struct(pair | {"Key": rest}))
    return groups


def by_meta(keys: str, instances: Iterable[Struct]) -> dict[str, list[Struct]]:
    groups: dict[str, list[Struct]] = {}
    for instance in instances:
        parts = (_meta_part(instance["ServiceMeta"], key) for key in keys.split(","))
        groups.setdefault("_".join(parts), []).append(instance)
    return groups


def _meta_part(meta: Mapping[str, str], key: str) -> str:
    if key.endswith("|int"):
        return f"{int(meta.get(key.removesuffix('|int')) or 0):05}"
    return re.sub(r"[^a-zA-Z0-9_-]", "_", meta.get(key) or f"_no_{key}_")


def explode(pairs: Iterable[Struct]) -> dict[str, Any]:
    return explode_map({pair["Key"]: pair["Value"] for pair in pairs})


def explode_map(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nest the values by the folders in their keys. A key cannot be a folder too."""
    top: dict[str, Any] = {}
    for path in sorted(values):
        *folders, name = path.split("/")
        inner = top
        for folder in folders:
            if not isinstance(inner := inner.setdefault(folder, {}), dict):
                raise TypeError
        if name:
            inner[name] = values[path]
    return top
