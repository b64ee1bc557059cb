"""Moves what was fetched into the allocation. It blocks, in one of trio's threads."""

import contextlib
import errno
import os
import posixpath
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

import trio

from corelet.hooks.artifacts._settings import MAX_DEPTH, FetchError, over_limit
from corelet.hooks.storage._beneath import Beneath
from corelet.model import quote

FileOwner = tuple[int, int]  # A user and a group. -1 leaves either as it is.

# In a task's directory and in `alloc`. They are the agent's, and keep their owner and mode.
_TASK_FOLDERS, _SHARED_FOLDERS = ("local", "secrets", "tmp"), ("data", "logs", "tmp")


def find_subdirectory(root: Path, pattern: str) -> Path:
    """Find the one folder that the part of a source after `//` names. It may have wildcards."""
    found = [root]
    for part in Path(pattern).parts:
        found = [
            entry
            for folder in found
            for entry in folder.iterdir()
            if entry.match(part) and entry.is_dir() and not entry.is_symlink()
        ]
    if len(found) != 1:
        raise FetchError(f"it has {len(found)} folders that match {quote(pattern)}, and not one")
    return found[0]


def only_file(root: Path) -> Path:
    files = [path for path, status in _walk(root) if not stat.S_ISDIR(status.st_mode)]
    if len(files) != 1 or files[0].is_symlink():
        raise FetchError('with mode = "file", an archive must hold just one file')
    return files[0]


def install_tree(root: Path, into: Beneath, path: str, owner: FileOwner, *, max_bytes: int) -> None:
    """Move a tree into the allocation, once all of it has been checked."""
    entries = list(_walk(root))
    if 0 < max_bytes < sum(info.st_size for _, info in entries if stat.S_ISREG(info.st_mode)):
        raise over_limit(f"it is over {max_bytes} bytes", "decompression_size_limit")
    for entry, status in entries:
        if stat.S_ISLNK(status.st_mode):
            _check_link(root, entry)
    _install_folder(into, path, owner, None)
    for entry, status in entries:
        trio.from_thread.check_cancelled()
        target = posixpath.join(path, entry.relative_to(root))
        if stat.S_ISDIR(status.st_mode):
            _install_folder(into, target, owner, status.st_mode & 0o755)
        else:
            install_file(entry, into, target, owner)


def install_file(file: Path, into: Beneath, path: str, owner: FileOwner) -> None:
    """Move a file or a link into the allocation."""
    os.lchown(file, *owner)
    with into.parent_of(path) as (folder, name):
        try:
            os.rename(file, name, dst_dir_fd=folder)
            return
        except OSError as error:
            if error.errno != errno.EXDEV:  # As into `secrets`.
                raise
        if file.is_symlink():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            os.symlink(file.readlink(), name, dir_fd=folder)
            return
    mode, (uid, gid) = stat.S_IMODE(file.stat().st_mode), owner
    with file.open("rb") as content, into.replacing(path, mode=mode, uid=uid, gid=gid) as copy:
        shutil.copyfileobj(content, copy)


def _install_folder(into: Beneath, path: str, owner: FileOwner, mode: int | None) -> None:
    with into.find(path, make_folders=True) as found:
        if not stat.S_ISDIR(os.fstat(found).st_mode):
            raise OSError(errno.ENOTDIR, "a file is in the place of one of its folders")
        held = Path(f"/proc/self/fd/{found}")
        if not _is_the_agents(held.readlink().relative_to(into.root.resolve()).parts):
            os.chown(held, *owner)
            if mode is not None:
                held.chmod(mode)


def _is_the_agents(names: tuple[str, ...]) -> bool:
    if len(names) != 2:
        return len(names) < 2
    return names[1] in (_SHARED_FOLDERS if names[0] == "alloc" else _TASK_FOLDERS)


def _walk(folder: Path, depth: int = 0) -> Iterator[tuple[Path, os.stat_result]]:
    """List everything below a folder, parents first."""
    if depth > MAX_DEPTH:
        raise FetchError(f"it is over {MAX_DEPTH} folders deep")
    for path in folder.iterdir():
        trio.from_thread.check_cancelled()
        yield path, (status := path.lstat())
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(path, depth + 1)


def _check_link(root: Path, link: Path) -> None:
    name, target = link.relative_to(root), link.readlink()
    leaves = target.is_absolute() or posixpath.normpath(name.parent / target).split("/")[0] == ".."
    try:
        with Beneath(root).find(str(name)):
            pass
    except OSError as error:  # One that leads nowhere does no harm.
        leaves = leaves or error.errno == errno.EXDEV
    if leaves:
        raise FetchError(f"its link {quote(str(name))} leads out of it")
