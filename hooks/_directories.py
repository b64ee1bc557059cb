"""The allocation's and the tasks' directories, laid out as Nomad does."""

import contextlib
import ctypes
import os
import shutil
from pathlib import Path

import attrs
import trio

from corelet.hooks._interface import AllocHook, AllocSetup, HookError, TaskHook, TaskSetup
from corelet.model import EventType

# A task may run as any user. The sticky bit keeps it from swapping one of our folders for a link.
_OPEN = 0o777
_OPEN_STICKY = 0o1777

_MS_NOSUID, _MS_NODEV, _MS_NOEXEC = 2, 4, 8
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8

_libc = ctypes.CDLL(None, use_errno=True)


def _few_threads() -> trio.CapacityLimiter:
    return trio.CapacityLimiter(2)


@attrs.frozen
class AllocDirectories(AllocHook):
    """Makes every task's folders too, while no task is yet running that could get in the way."""

    secrets_in_memory: bool
    # More threads than this would only fight over the interpreter's lock.
    _builders: trio.CapacityLimiter = attrs.field(factory=_few_threads, init=False)
    _removers: trio.CapacityLimiter = attrs.field(factory=_few_threads, init=False)

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        try:
            await trio.to_thread.run_sync(self._build, setup, limiter=self._builders)
        except OSError as error:
            raise HookError(f"cannot make the allocation's directory: {error}") from error
        return setup

    async def postrun(self, setup: AllocSetup) -> None:
        await trio.to_thread.run_sync(_drop_secrets, setup, limiter=self._builders)

    async def destroy(self, setup: AllocSetup) -> None:
        await trio.to_thread.run_sync(remove_tree, setup.directory, limiter=self._removers)

    def _build(self, setup: AllocSetup) -> None:
        if setup.task_dirs(setup.alloc.group.tasks[-1].name).secrets.is_mount():
            return  # That is the last step, so an earlier agent has done them all.
        _make(setup.directory, 0o755)
        shared = setup.directory / "alloc"
        _make(shared, _OPEN_STICKY)
        for name in "data", "logs", "tmp":
            _make(shared / name, _OPEN_STICKY if name == "logs" else _OPEN)
        for task in setup.alloc.group.tasks:
            dirs = setup.task_dirs(task.name)
            _make(dirs.root, _OPEN_STICKY)
            _make(dirs.local, _OPEN)
            _make(dirs.secrets, _OPEN)
            _make(dirs.root / "tmp", _OPEN_STICKY)
            if self.secrets_in_memory and not dirs.secrets.is_mount():
                _mount_tmpfs(dirs.secrets, size_mb=task.resources.secrets_mb or 1)


class AnnounceTaskDirectory(TaskHook):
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


def remove_tree(root: Path) -> None:
    if os.geteuid() != 0:
        # Tools such as Go's leave read-only folders, which their owner cannot empty as they are.
        for folder, children, _ in os.walk(root):
            for child in (Path(folder, name) for name in children):
                if not child.is_symlink():
                    with contextlib.suppress(PermissionError):
                        child.chmod(0o700)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(root)


def _make(path: Path, mode: int) -> None:
    with contextlib.suppress(FileExistsError):
        path.mkdir(mode=0o700)
    descriptor = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)


def _mount_tmpfs(target: Path, *, size_mb: int) -> None:
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    options = f"size={size_mb}m,mode=0777".encode()
    # `noswap` came with Linux 6.4, and older kernels refuse it.
    if all(
        _libc.mount(b"tmpfs", bytes(target), b"tmpfs", flags, attempt)
        for attempt in (options + b",noswap", options)
    ):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(target))


def _unmount(target: Path) -> None:
    _libc.umount2(bytes(target), _MNT_DETACH | _UMOUNT_NOFOLLOW)  # Fails if there is no mount.


def _drop_secrets(setup: AllocSetup) -> None:
    for task in setup.alloc.group.tasks:
        secrets = setup.task_dirs(task.name).secrets
        _unmount(secrets)
        if not secrets.is_symlink():
            remove_tree(secrets)
