"""The system calls that copy, restrict and attach mounts. A *tree* is a detached copy."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable

from . import linux

# These mean the same to mount(2) and to mount_setattr(2).
READ_ONLY, NO_SUID, NO_DEV, NO_EXEC = 1, 2, 4, 8
INERT = NO_SUID | NO_DEV | NO_EXEC
MS_BIND, MS_REC, MS_PRIVATE, MS_SLAVE = 0x1000, 0x4000, 0x40000, 0x80000
MNT_DETACH = 2
MOUNT_POINT_MODE = stat.S_IFREG  # Of an empty file that is there only to be mounted on.

Trees = list[tuple[str, int]]  # Each with its path inside the root.

_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4


def mount(kind: str, path: str, flags: int, options: str | None = None) -> None:
    """Mount a new file system at `path`, which is made."""
    os.mkdir(path)
    linux.call("mount", kind, path, kind, flags, options)


def clone(source: int | str, restrictions: int = 0) -> int:
    """A tree of the mounts at `source`, which is closed if it is a descriptor."""
    source = os.open(source, os.O_PATH) if isinstance(source, str) else source
    whole = _AT_EMPTY_PATH | _AT_RECURSIVE
    tree = linux.call("syscall", _OPEN_TREE, source, "", whole | _OPEN_TREE_CLONE | os.O_CLOEXEC)
    os.close(source)
    if restrictions:
        _restrict(tree, "", whole, restrictions)
    return tree


def clone_read_only(source: int | str) -> int:
    return clone(source, READ_ONLY | NO_SUID | NO_DEV)


def clone_program(path: str) -> int:
    """A read-only tree of a file, which can be run even if it lies on a `noexec` mount."""
    tree = clone_read_only(path)
    with contextlib.suppress(PermissionError):  # In a user namespace the flag may be locked.
        _restrict(tree, "", _AT_EMPTY_PATH, 0, lifted=NO_EXEC)
    return tree


def make_read_only(path: str) -> None:
    _restrict(_AT_FDCWD, path, 0, READ_ONLY)


def _restrict(directory: int, path: str, flags: int, restrictions: int, *, lifted: int = 0) -> None:
    change = struct.pack("4Q", restrictions, lifted, 0, 0)
    linux.call("syscall", _MOUNT_SETATTR, directory, path, flags, change, len(change))


def is_below(path: str, others: Iterable[str]) -> bool:
    return path.startswith(tuple([f"{other}/" for other in others]))


def is_folder(tree: int) -> bool:
    return stat.S_ISDIR(os.fstat(tree).st_mode)


def attach(tree: int, path: str) -> None:
    """Mount `tree` at `path`, which is made if need be, and close `tree`."""
    try:
        _move(tree, path)
    except OSError:  # Nothing is there, or a link that should lead to a folder.
        if is_folder(tree):
            path = os.path.realpath(path)
            os.makedirs(path, exist_ok=True)
        elif not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.mknod(path)
        _move(tree, path)
    os.close(tree)


def _move(tree: int, path: str) -> None:
    linux.call("syscall", _MOVE_MOUNT, tree, "", _AT_FDCWD, path, _MOVE_MOUNT_F_EMPTY_PATH)
