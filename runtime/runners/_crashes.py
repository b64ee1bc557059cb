"""Finds the allocation that keeps bringing the agent down, where no fault boundary can.

While the event loop runs an allocation's code, that allocation's id stands in a memory-mapped
file, which costs no system call and outlives the process. The next agent reads there who was
running when this one hung and was killed, or died. A fatal signal may come from a thread, so then
the allocation that ran last is blamed. One death proves nothing, so those in a row add up.
"""

import contextlib
import contextvars
import faulthandler
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import structlog
import trio

_ID_BYTES = 64
_KEPT_DEATHS = 60
_SIZE = 1 + _ID_BYTES * (1 + _KEPT_DEATHS)  # A flag, the last id, and those that were blamed.

current_alloc = contextvars.ContextVar[bytes]("allocation")

log = structlog.get_logger()


def blame(alloc_id: str) -> None:
    """Mark the calling trio task, and those that it starts, as working for this allocation."""
    current_alloc.set(_padded(alloc_id))


@contextlib.contextmanager
def watch_for_crashes(directory: Path) -> Iterator[tuple[str, ...]]:
    """Keep the file up to date, and give the allocation blamed for each recent crash in a row."""
    with contextlib.ExitStack() as stack:
        try:
            stacks = stack.enter_context(open(directory / "crash.log", "a+", errors="replace"))
            descriptor = os.open(directory / "running", os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            os.posix_fallocate(descriptor, 0, _SIZE)  # Or a full disk would be a SIGBUS.
            page = stack.enter_context(mmap.mmap(descriptor, _SIZE))
            stacks.seek(0)
            last_stacks = stacks.read(1 << 16)
            stacks.truncate(0)
        except OSError as error:
            log.warning(f"cannot keep a note of what the agent is doing: {error}")
            yield ()
            return
        if last_stacks:
            log.error("the agent died of a fatal signal the last time", stacks=last_stacks)
        blamed = _read(page[:], was_fatal_signal=bool(last_stacks))
        page[:] = (bytes(1 + _ID_BYTES) + b"".join(map(_padded, blamed))).ljust(_SIZE, b"\0")
        faulthandler.enable(stacks)
        stack.callback(faulthandler.disable)
        trio.lowlevel.add_instrument(steps := _Steps(page))
        stack.callback(trio.lowlevel.remove_instrument, steps)
        yield blamed


def _read(page: bytes, *, was_fatal_signal: bool) -> tuple[str, ...]:
    last, *earlier = (
        page[start : start + _ID_BYTES].rstrip(b"\0").decode(errors="replace")
        for start in range(1, _SIZE, _ID_BYTES)
    )
    if last and (page[0] or was_fatal_signal):
        return (*filter(None, earlier), last)[-_KEPT_DEATHS:]
    return ()


def _padded(alloc_id: str) -> bytes:
    return alloc_id.encode(errors="replace")[:_ID_BYTES].ljust(_ID_BYTES, b"\0")


class _Steps(trio.abc.Instrument):
    def __init__(self, page: mmap.mmap) -> None:
        self._page = page

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if alloc_id := task.context.get(current_alloc):
            self._page[1 : 1 + _ID_BYTES] = alloc_id
            self._page[0] = 1

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if self._page[0]:  # A write dirties the page, so a quiet agent would keep the disk busy.
            self._page[0] = 0
