"""The allocation's and the tasks' directories, laid out as Nomad does.

Only the agent's user can enter an allocation's directory. Isolated tasks get past it by their
mounts, and the user of a task that needs the host's paths is let in by name.
"""

import contextlib
import ctypes
import functools
import os
import pwd
import stat
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import attrs
import structlog
import trio

from corelet.cgroupslib import read_mounts
from corelet.drivers.keeper import admit
from corelet.hooks._interface import AllocHook, AllocSetup, HookError, TaskHook, TaskSetup
from corelet.hooks._libc import call_libc
from corelet.hooks.storage._beneath import set_folder_mode
from corelet.hooks.storage._trees import remove_tree
from corelet.model import EventType

# A task may run as any user. The sticky bit keeps it from swapping one of our folders for a link.
_OPEN = 0o777
_OPEN_STICKY = 0o1777
_READ_ONLY = 0o755
_CLOSED = 0o700
# The keeper lets in the user of a process that it starts, and a container needs no way in.
_BUILT_IN_DRIVERS = ("docker", "exec", "java", "qemu", "raw_exec")

_MS_NOSUID, _MS_NODEV, _MS_NOEXEC = 2, 4, 8
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8

log = structlog.get_logger()


@attrs.frozen
class AllocDirectories(AllocHook):
    """Makes the folders of an allocation and all its tasks, before any task could interfere."""

    secrets_in_memory: bool
    allocs_dir: Path | None = None  # For `reap`.
    # More threads than this would only fight over the interpreter's lock.
    _builders: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(2))
    _removers: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(2))
    # Read once, since the kernel's list grows with every task.
    _elsewhere: Callable[[Path], dict[str, list[Path]]] = attrs.Factory(
        lambda: functools.cache(_mounts_outside)
    )

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        try:
            await trio.to_thread.run_sync(self._build, setup, limiter=self._builders)
        except OSError as error:
            raise HookError(f"cannot make the allocation's directory: {error}") from error
        return setup

    async def postrun(self, setup: AllocSetup) -> None:
        await trio.to_thread.run_sync(self._drop_secrets, setup.directory, limiter=self._builders)

    async def destroy(self, setup: AllocSetup) -> None:
        await trio.to_thread.run_sync(self._remove, setup.directory, limiter=self._removers)

    async def reap(self, live_alloc_ids: frozenset[str]) -> None:
        """Close what an earlier release left open, and unmount what has no record."""
        if self.allocs_dir is None:
            return
        await trio.to_thread.run_sync(self._reap_all, self.allocs_dir, live_alloc_ids)

    def _reap_all(self, allocs_dir: Path, live_alloc_ids: frozenset[str]) -> None:
        for name in sorted(os.listdir(allocs_dir)):
            trio.from_thread.check_cancelled()
            directory = allocs_dir / name
            try:
                self._reap(directory, name in live_alloc_ids)
            except (FileNotFoundError, NotADirectoryError):
                pass  # It has just been collected, or it is not an allocation's.
            except OSError as error:
                log.error(f"cannot close an allocation's directory: {error}", path=str(directory))

    def _build(self, setup: AllocSetup) -> None:
        is_new = _make_closed(setup.directory)
        # That mount is the last step, so if it is there an earlier agent has done them all.
        if is_new or not setup.task_dirs(setup.alloc.group.tasks[-1].name).secrets.is_mount():
            self._make_folders(setup, is_new=is_new)
        for task in setup.alloc.group.tasks:
            if task.user and task.driver not in _BUILT_IN_DRIVERS:
                _admit_by_name(setup.task_dirs(task.name).root, task.user)
        if not is_new:
            _close(setup.directory)

    def _make_folders(self, setup: AllocSetup, *, is_new: bool) -> None:
        def make(path: Path, mode: int) -> None:
            _make_closed(path)
            # No task can have planted a link in a new directory, which only we can enter.
            (os.chmod if is_new else set_folder_mode)(path, mode)

        shared = setup.directory / "alloc"
        make(shared, _OPEN_STICKY)
        for name in "data", "logs", "tmp":
            make(shared / name, _READ_ONLY if name == "logs" else _OPEN)
        for task in setup.alloc.group.tasks:
            dirs = setup.task_dirs(task.name)
            make(dirs.root, _OPEN_STICKY)
            make(dirs.local, _OPEN)
            make(dirs.secrets, _OPEN)
            make(dirs.root / "tmp", _OPEN_STICKY)
            if task.vault:  # For its token, which only the agent's user reads here.
                make(private := dirs.root / "private", _CLOSED)
                if self.secrets_in_memory and not private.is_mount():
                    _mount_tmpfs(private, size_mb=1, mode=_CLOSED)
            if self.secrets_in_memory and (is_new or not dirs.secrets.is_mount()):
                _mount_tmpfs(dirs.secrets, size_mb=task.resources.secrets_mb or 1)

    def _reap(self, directory: Path, is_live: bool) -> None:
        if (is_live and not _is_open(directory)) or not (directory / "alloc").is_dir():
            return
        is_unfinished = is_live and bool(_secrets_folders(directory))
        if not is_unfinished:  # Else that is left to `prerun`, which knows whom to let in.
            _close(directory)
        if not is_live:
            self._unmount_secrets(directory)
            log.warning(
                "found the directory of an allocation that has no record. Its files are kept: "
                "remove it when you no longer need them",
                path=str(directory),
            )

    def _remove(self, directory: Path) -> None:
        if _secrets_folders(directory):  # `postrun` did not get that far.
            self._unmount_secrets(directory)
        remove_tree(directory)

    def _drop_secrets(self, directory: Path) -> None:
        self._unmount_secrets(directory)
        for secrets in _secrets_folders(directory):
            remove_tree(secrets)

    def _unmount_secrets(self, directory: Path) -> None:
        """Unmount each `secrets` and `private`, and those in the original of a copied directory."""
        for secrets in _secrets_folders(directory):
            _unmount(secrets)
            _unmount(secrets.with_name("private"))
        for point in self._elsewhere(directory.parent).pop(directory.name, ()):
            _unmount(point)


class AnnounceTaskDirectory(TaskHook):
    """Adds Nomad's "Building Task Directory" event, with the isolation level, to a first run."""

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        if setup.is_first_run:
            setup.emit(EventType.SETUP, f"Building Task Directory. {setup.isolation}".strip())
        return setup


def can_mount_tmpfs(directory: Path) -> bool:
    probe = directory / ".mount-probe"
    probe.mkdir(exist_ok=True)
    try:
        _mount_tmpfs(probe, size_mb=1)
    except PermissionError:
        return False
    finally:
        _unmount(probe)
        probe.rmdir()
    return True


def _admit_by_name(task_dir: Path, user: str) -> None:
    with contextlib.suppress(KeyError, ValueError):  # It may be a user of the task's image.
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        admit(str(task_dir), entry.pw_uid)


def _is_open(directory: Path) -> bool:
    return bool(directory.lstat().st_mode & stat.S_IRWXO)


def _close(directory: Path) -> None:
    """Restrict the directory and its logs, which an earlier release left open to every user."""
    if _is_open(directory):
        set_folder_mode(directory, _CLOSED)
    # A task that has put something else in their place does not start again.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if not (directory / "alloc").is_symlink():
            set_folder_mode(directory / "alloc" / "logs", _READ_ONLY)


def _make_closed(path: Path) -> bool:
    """Make a folder, and say whether it is new."""
    try:
        path.mkdir(mode=_CLOSED)
    except FileExistsError:
        return False
    return True


def _mount_tmpfs(target: Path, *, size_mb: int, mode: int = _OPEN) -> None:
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    options = f"size={size_mb}m,mode={mode:o}".encode()
    try:
        call_libc("mount", b"tmpfs", bytes(target), b"tmpfs", flags, options + b",noswap")
    except OSError:  # `noswap` came with Linux 6.4, and older kernels refuse it.
        call_libc("mount", b"tmpfs", bytes(target), b"tmpfs", flags, options)


def _unmount(target: Path) -> None:
    with contextlib.suppress(OSError):  # There may be no mount.
        call_libc("umount2", bytes(target), _MNT_DETACH | _UMOUNT_NOFOLLOW)


def _secrets_folders(directory: Path) -> list[Path]:
    try:
        tasks = [path for path in directory.iterdir() if path.name != "alloc"]
    except FileNotFoundError:
        return []
    folders = [task / "secrets" for task in tasks if not task.is_symlink()]
    return [folder for folder in folders if not folder.is_symlink() and folder.is_dir()]


def _mounts_outside(allocs_dir: Path) -> dict[str, list[Path]]:
    """List the mounts of tasks' secrets in other data directories, by allocation."""
    found = defaultdict(list)
    for mount in read_mounts().visible("tmpfs"):
        alloc_dir = mount.point.parent.parent
        if mount.point.name in ("secrets", "private") and alloc_dir.parent != allocs_dir:
            found[alloc_dir.name].append(mount.point)
    return found
