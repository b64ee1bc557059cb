"""Finds every kind of record that this release saves, so that it can refuse a newer release's."""

import functools
import importlib
import sys

from corelet.store import Kind

LOADED_WHEN_USED = (
    "corelet.cluster",
    "corelet.hooks.consul",
    "corelet.hooks.vault",
    "corelet.hooks.templates.vault",
)


def class_of(kind: str) -> type | None:
    """Give the class of a kind's values, or None if this release has no such kind."""
    if kind not in _kinds_found():
        for module in LOADED_WHEN_USED:
            importlib.import_module(module)
        _kinds_found.cache_clear()
    return _kinds_found().get(kind)


def declared_kinds() -> dict[str, type]:
    """Give the class of each `Kind` constant in the modules of corelet that have been loaded."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("corelet.")]
    constants = (value for module in modules for value in vars(module).copy().values())
    return {kind.name: kind.cls for kind in constants if type(kind) is Kind}


_kinds_found = functools.cache(declared_kinds)  # A start asks once for each kind in the file.
