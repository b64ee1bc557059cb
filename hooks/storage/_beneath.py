"""Safe access to files under a root, while tasks may be rearranging them. It blocks.

The kernel is never given more than one name at a time, and never follows a link. Each step is
judged by the descriptor that it gave, so what was checked is what is used. A link that stays
under the root is followed. Every refusal is an `OSError` whose `strerror` says why.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import attrs

MAX_STEPS = 256  # Names in a path, with those in its links.

_FOLDER_MODE = 0o755


@attrs.frozen
class Beneath:
    """Opens and replaces files under `root`. Even an absolute path starts there."""

    root: Path
    # Each may raise to refuse a step: by its names from the root, or by what was found there.
    check_names: Callable[[Sequence[str]], None] = lambda _names: None
    check_found: Callable[[os.stat_result], None] = lambda _status: None

    @contextlib.contextmanager
    def find(self, path: str, *, make_folders: bool = False) -> Iterator[int]:
        """Give an `O_PATH` descriptor. With `make_folders`, each missing name becomes a folder."""
        with contextlib.ExitStack() as opened:
            yield self._walk(path, opened, make_folders)

    def open(self, path: str) -> int:
        """Open a regular file for reading."""
        with self.find(path) as found:
            mode = os.fstat(found).st_mode
            if not stat.S_ISREG(mode):
                what = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
                raise OSError(errno.EINVAL, f"it is {what}")
            # Without O_NONBLOCK, a task's lease on the file would hold up the call.
            return os.open(f"/proc/self/fd/{found}", os.O_RDONLY | os.O_NONBLOCK)

    def read(self, path: str, *, max_bytes: int) -> bytes:
        with open(self.open(path), "rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise OSError(errno.EFBIG, f"it is over {max_bytes} bytes")
        return data

    @contextlib.contextmanager
    def parent_of(self, path: str) -> Iterator[tuple[int, str]]:
        """Give the folder, made if need be, and the last name, for calls that take a `dir_fd`."""
        *folders, name = _names(path) or [".."]
        if name == "..":
            raise OSError(errno.EINVAL, "it names no file")
        with self.find("/".join(folders), make_folders=True) as folder:
            yield folder, name

    @contextlib.contextmanager
    def replacing(
        self, path: str, *, mode: int, uid: int = -1, gid: int = -1
    ) -> Iterator[BinaryIO]:
        """Give a new file, which takes the name only if the block succeeds.

        A link of that name, hard or soft, is replaced and not written through.
        """
        with self.parent_of(path) as (folder, name):
            draft = f".corelet-{os.urandom(8).hex()}"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            try:
                with open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
                    yield file
                    file.flush()
                    os.fchown(file.fileno(), uid, gid)
                    os.fchmod(file.fileno(), mode)
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(draft, dir_fd=folder)
                raise

    def _walk(self, path: str, opened: contextlib.ExitStack, make_folders: bool) -> int:
        def step(name: str | Path, parent: int | None) -> int:
            found = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            opened.callback(os.close, found)
            return found

        leaves = OSError(errno.EXDEV, "it leads out of the allocation's directory")
        ahead, trail, names = _names(path), [step(self.root, None)], list[str]()
        for _ in range(MAX_STEPS):
            if not ahead:
                break
            name = ahead.pop(0)
            if name == "..":
                if not names:
                    raise leaves
                del trail[-1], names[-1]
                continue
            self.check_names([*names, name])
            if make_folders:
                _make_folder(name, trail[-1])
            found = step(name, trail[-1])
            status = os.fstat(found)
            if stat.S_ISLNK(status.st_mode):
                target = PurePosixPath(os.readlink("", dir_fd=found))
                if target.is_absolute():
                    if not target.is_relative_to(self.root):
                        raise leaves
                    target = target.relative_to(self.root)
                    del trail[1:], names[:]
                ahead[:0] = target.parts
            else:
                self.check_found(status)
                trail.append(found)
                names.append(name)
        if ahead:
            raise OSError(errno.ELOOP, f"with its links, it has over {MAX_STEPS} parts")
        return trail[-1]


def why_refused(error: OSError) -> str:
    """Give the error's cause in lower case, to follow "cannot ...: " in a message."""
    why = error.strerror or str(error)
    return why[:1].lower() + why[1:]


def _names(path: str) -> list[str]:
    if "\0" in path:
        raise OSError(errno.EINVAL, "it has a NUL in it")
    return [name for name in path.split("/") if name not in ("", ".")]


def _make_folder(name: str, parent: int) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=parent)
        set_folder_mode(name, _FOLDER_MODE, parent)  # Whatever the umask, the task must get in.


def set_folder_mode(name: str | Path, mode: int, parent: int | None = None) -> None:
    folder = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        os.fchmod(folder, mode)
    finally:
        os.close(folder)
