"""Imported before all else, so that the agent takes less cpu and memory."""

import ctypes
import gc
import importlib
import sys

# Nearly all that a start makes is kept, so collecting after every 700 objects is work for nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
# Later, what a finished allocation leaves is old and in cycles, so full collections must be common.
_LATER_THRESHOLDS = (5000, 1, 1)
_M_ARENA_MAX = -8
# A thread waits this long for a busy interpreter, after each system call. The usual is 5 ms.
_SWITCH_INTERVAL_S = 0.0005


def settle() -> None:
    """Once the agent has started: collect more often, but never look at what is there by now."""
    gc.freeze()
    gc.set_threshold(*_LATER_THRESHOLDS)


def _use_one_heap() -> None:
    """glibc would give threads heaps of their own, each of which keeps what was freed in it."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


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
sys.setswitchinterval(_SWITCH_INTERVAL_S)
_use_one_heap()
_import_without("structlog", "rich")  # For coloured tracebacks, which we never print.
