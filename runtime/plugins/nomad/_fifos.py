"""The two FIFOs that a plugin writes a task's output to, and that the keeper drains."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import trio

from corelet.drivers import Keeper, TaskRun

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@attrs.frozen
class Fifos:
    paths: tuple[Path, Path]  # For stdout and stderr, in one folder.
    _is_cri: bool

    @classmethod
    def of(cls, run: TaskRun[Any], private: Path | None, *, is_cri: bool) -> "Fifos":
        """They go in `private`, where no task can replace them. With none, where Nomad has them."""
        folder = (private or run.logs.directory).absolute()
        stdout, stderr = (folder / f".{run.task_name}.std{name}.fifo" for name in ("out", "err"))
        return cls((stdout, stderr), is_cri)

    async def capture(self, run: TaskRun[Any], keeper: Keeper) -> None:
        """Make what is missing, and hand both to the keeper. It is safe to repeat."""
        for index, path in enumerate(self.paths):
            with open(await trio.to_thread.run_sync(_open_fifo, path), "rb", 0) as fifo:  # noqa: ASYNC230
                if index:
                    await keeper.capture_fifo(run, fifo.fileno(), "stderr")
                else:
                    await keeper.capture_fifo(
                        run, fifo.fileno(), "cri" if self._is_cri else "stdout"
                    )

    def remove(self) -> None:
        for path in self.paths:
            with contextlib.suppress(OSError), _opened_folder(path) as folder:
                os.unlink(path.name, dir_fd=folder)


@contextlib.contextmanager
def _opened_folder(path: Path) -> Iterator[int]:
    """Open a file's folder, through no link that a task may have put in its last two parts."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, above := os.open(path.parent.parent, _FOLDER))
        stack.callback(os.close, folder := os.open(path.parent.name, _FOLDER, dir_fd=above))
        yield folder


def _open_fifo(path: Path) -> int:
    with _opened_folder(path) as folder:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path.name, 0o600, dir_fd=folder)
        if not stat.S_ISFIFO(os.lstat(path.name, dir_fd=folder).st_mode):
            raise OSError(errno.EEXIST, "something other than a FIFO has its name", str(path))
        # For writing too, so that the engine's writer neither waits for a reader nor loses it.
        return os.open(path.name, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
