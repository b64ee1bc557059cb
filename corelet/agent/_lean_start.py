"""Imported before all else, so that a start takes less cpu and 3 MB less memory."""

import gc
import importlib
import sys

# Nearly all that a start makes is kept, so collecting after every 700 objects is work for nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def _import_without(module: str, optional: str) -> None:
    """`optional` can still be imported afterwards, by a plugin for one."""
    if optional in sys.modules:
        return
    sys.modules[optional] = None  # type: ignore[assignment]  # Makes its import fail.
    try:
        importlib.import_module(module)
    finally:
        del sys.modules[optional]


gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
_import_without("structlog", "rich")  # For coloured tracebacks, which we never print.
