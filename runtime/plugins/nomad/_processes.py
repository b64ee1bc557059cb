"""Names, watches and signals one process, whichever agent started it."""

import contextlib
import functools
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import attrs
import trio

from corelet.cgroupslib import pidfd_open, pidfd_send_signal, read_process


@functools.cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@attrs.frozen
class ProcessId:
    """A pid is used again, but not with the same start time in the same boot."""

    pid: int
    started: int
    boot_id: str = attrs.Factory(_boot_id)

    @classmethod
    def of(cls, pid: int) -> "ProcessId | None":
        process = read_process(pid)
        return cls(pid, process.started) if process else None

    def is_alive(self) -> bool:
        return self == ProcessId.of(self.pid)

    def send(self, number: signal.Signals) -> None:
        with self._opened() as pidfd, contextlib.suppress(ProcessLookupError, PermissionError):
            if pidfd is not None:
                pidfd_send_signal(pidfd, number)

    async def wait_ended(self) -> None:
        await trio.lowlevel.checkpoint()
        with self._opened() as pidfd:
            if pidfd is not None:
                await trio.lowlevel.wait_readable(pidfd)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int | None]:
        try:
            pidfd = pidfd_open(self.pid)
        except OSError:
            if self.is_alive():
                raise
            pidfd = None
        try:
            yield pidfd if self.is_alive() else None
        finally:
            if pidfd is not None:
                os.close(pidfd)
