"""Tunes the interpreter, so that the commands that load the agent take less cpu and memory."""

import ctypes
import gc
import inspect
import linecache
import os
import sys
from typing import Any

from corelet.cli._late_imports import postpone

# Nearly all that a start makes is kept, so collecting after every 700 objects is work for nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_M_ARENA_MAX = -8
# A thread waits this long for a busy interpreter, after each system call. The usual is 5 ms.
_SWITCH_INTERVAL_S = 0.0005

# Each is loaded at its first use, which may be on the event loop. So none may be slow to import.
LATE = {
    "corelet": {
        *("cronsim", "difflib", "gzip", "netrc", "tarfile", "zoneinfo"),
        "corelet.hooks.artifacts._unpack.unpack",
        "corelet.jobspec.hcl._functions.standard_functions",
    },
    "importlib": {"csv", "zipfile"},
    "shutil": {"bz2", "lzma"},
    "starlette": {
        *("anyio", "anyio.abc", "anyio.to_thread"),
        *("http.client", "http.cookies", "mimetypes.guess_type"),
    },
    "structlog": {"asyncio", "pickle.PicklingError"},
    "trio": {
        "idna",
        *(f"trio._dtls.DTLS{x}" for x in ("Channel", "ChannelStatistics", "Endpoint")),
    },
}
_INSTEAD: dict[str, dict[str, object]] = {
    "starlette": {"asyncio.iscoroutinefunction": inspect.iscoroutinefunction},  # As from 3.13 on.
    "structlog": {"rich": None},  # For coloured tracebacks, which we never print.
}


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
    postpone(LATE, _INSTEAD)


class _SourceOfFilesOnly(dict[str, Any]):
    """Declines the source of the methods that attrs writes, which it would keep for debuggers."""

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        return default if key.startswith("<") else super().setdefault(key, default)
