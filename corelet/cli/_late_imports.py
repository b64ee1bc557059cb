"""Puts off the imports that an agent seldom needs until their first use, as Python 3.15 can.

It is done from outside, by tables, since most of them are what one library imports of another.
An import statement that is not listed works as usual, so an entry that is out of date costs only
memory.
"""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

_import_now = builtins.__import__


def postpone(late: Mapping[str, Collection[str]], instead: Mapping[str, Mapping[str, Any]]) -> None:
    """Change what some packages get at the top of their modules. Both tables go by that package.

    "a.b" stands for `import a.b` and for `from a import b`. What is `late` must be a module or be
    only called: it is no use as a base class, or after `except`. What is given `instead` takes the
    place of the real thing, and None hides it.
    """

    def import_(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        package = str(globals.get("__name__")).partition(".")[0] if globals else ""
        if locals is globals and globals and (package in late or package in instead):
            module = importlib.util.resolve_name("." * level + name, globals.get("__package__"))
            given = _stand_in(module, fromlist, late.get(package, ()), instead.get(package, {}))
            if given is not None:
                return given
        return _import_now(name, globals, locals, fromlist, level)

    builtins.__import__ = import_


def _stand_in(
    module: str, names: Sequence[str] | None, late: Collection[str], instead: Mapping[str, Any]
) -> object:
    """Give what one statement is to take its names from, or None if it is to work as usual."""
    if instead.get(module, module) is None:
        raise ModuleNotFoundError(f"{module} is hidden", name=module)
    if not names:
        return _Late(module, None) if module in late and module not in sys.modules else None
    given = {}
    for name in names:
        if (path := f"{module}.{name}") in instead:
            given[name] = instead[path]
        elif path in late:
            given[name] = _Late(module, name)
    if not given:
        return None
    rest = {name: _load(module, name) for name in names if name not in given}
    return SimpleNamespace(**given, **rest)


class _Late:
    """Stands for what `from module import name` binds, or with no name `import module`."""

    def __init__(self, module: str, name: str | None) -> None:
        self.__module, self.__name = module, name

    def __getattr__(self, attribute: str) -> object:
        return getattr(_load(self.__module, self.__name), attribute)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return _load(self.__module, self.__name)(*arguments, **keywords)


def _load(module: str, name: str | None) -> Any:
    return getattr(_import_now(module, fromlist=[name]), name) if name else _import_now(module)
