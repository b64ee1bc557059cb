"""Imports a library without what it needs only for features that an agent seldom or never uses.

Each such module is imported at its first use instead, so those features still work. Python's
`import` is changed only while the library loads, and only for the statements that are listed here.
An entry that is out of date costs only memory, which `integration/agent/test_loaded.py` notices.
"""

import builtins
import functools
import importlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

# By the package that has the statement. "a.b" is `import a.b`, or `from a import b` of a function.
_LATE = {
    "importlib": {"zipfile"},
    "shutil": {"bz2", "lzma"},
    "starlette": {"hashlib", "http.client", "secrets.token_hex"},
    "structlog": {"asyncio", "pickle.PicklingError"},
    "trio": {"hmac", "idna", "ssl"},
}
# starlette calls this at once. From Python 3.13 on, it takes inspect's itself.
_INSTEAD = {("starlette", "asyncio.iscoroutinefunction"): inspect.iscoroutinefunction}
_HIDDEN = {("structlog", "rich")}  # For coloured tracebacks, which we never print.


def import_lean(*libraries: str) -> None:
    """Import these modules. Call it before any thread is started."""
    usual = builtins.__import__

    def import_(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        importer = str((globals or {}).get("__name__")).partition(".")[0]
        stand_in = None if level else _stand_in(importer, name, fromlist or ())
        return stand_in or usual(name, globals, locals, fromlist, level)

    builtins.__import__ = import_
    try:
        for library in libraries:
            importlib.import_module(library)
    finally:
        builtins.__import__ = usual


def _stand_in(importer: str, module: str, names: Sequence[str]) -> object:
    """Give what a statement is to take its names from, or None if it is to work as usual."""
    late = _LATE.get(importer, ())
    match names:
        case _ if (importer, module) in _HIDDEN:
            raise ModuleNotFoundError(f"{module} is hidden from {importer}", name=module)
        case [] if module in late:
            return _LateModule(module)
        case [name] if f"{module}.{name}" in late:
            return SimpleNamespace(**{name: functools.partial(_call, module, name)})
        case [name] if other := _INSTEAD.get((importer, f"{module}.{name}")):
            return SimpleNamespace(**{name: other})
    return None


def _call(module: str, name: str, /, *arguments: object, **keywords: object) -> object:
    return getattr(importlib.import_module(module), name)(*arguments, **keywords)


class _LateModule:
    """Stands for what `import a.b` binds, which is `a`."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> object:
        importlib.import_module(self.__name)
        return getattr(sys.modules[self.__name.partition(".")[0]], attribute)
