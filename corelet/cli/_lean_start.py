"""Tunes the interpreter, so that the commands that load the agent take less cpu and memory."""

import ctypes
import gc
import linecache
import os
import sys
from typing import Any

from corelet.cli._lean_imports import import_lean

# Nearly all that a start makes is kept, so collecting after every 700 objects is work for nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_M_ARENA_MAX = -8
# A thread waits this long for a busy interpreter, after each system call. The usual is 5 ms.
_SWITCH_INTERVAL_S = 0.0005


def prepare_interpreter() -> None:
    """Tunes the interpreter. It must be called before `corelet.agent` is imported."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # glibc would give threads heaps of their own, each of which keeps what was freed in it.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
    linecache.cache = _SourceOfFilesOnly(linecache.cache)
    # One archive is seldom there, and a search of it for drivers would load zipfile.
    sys.path[:] = [one for one in sys.path if not one.endswith(".zip") or os.path.exists(one)]
    import_lean("shutil", "importlib.metadata", "structlog", "trio")


class _SourceOfFilesOnly(dict[str, Any]):
    """Declines the source of the methods that attrs writes, which it would keep for debuggers."""

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        return default if key.startswith("<") else super().setdefault(key, default)
