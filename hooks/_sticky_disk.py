"""Hands `alloc/data` and each task's `local` on from the allocation that this one replaces."""

import contextlib
import errno
import os
import stat
from pathlib import Path

import attrs
import trio

from corelet.hooks._beneath import Beneath, why_refused
from corelet.hooks._interface import AllocHook, AllocSetup, HookError
from corelet.model import EventType, TaskGroup


@attrs.frozen
class StickyDisk(AllocHook):
    """Runs first, so that an allocation which never starts still passes the files on."""

    # By unfinished allocation.
    _over: dict[str, trio.Event] = attrs.field(factory=dict, init=False)

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        alloc, disk = setup.alloc, setup.alloc.group.ephemeral_disk
        self._over.setdefault(alloc.id, trio.Event())
        if not (alloc.previous_id and (disk.sticky or disk.migrate)):
            return setup
        if (previous_is_over := self._over.get(alloc.previous_id)) is not None:
            setup.emit(EventType.SETUP, "Waiting for the previous allocation to give up its disk")
            await previous_is_over.wait()
        previous = setup.directory.with_name(alloc.previous_id)
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(_take_over, previous, setup.directory, alloc.group)
        except OSError as error:
            raise HookError(
                f"cannot take over the previous allocation's files: {why_refused(error)}"
            ) from error
        return setup

    async def postrun(self, setup: AllocSetup) -> None:
        if (is_over := self._over.pop(setup.alloc.id, None)) is not None:
            is_over.set()


def _take_over(previous: Path, own: Path, group: TaskGroup) -> None:
    """Each folder moves in one rename, so a crash leaves it whole on one side or the other."""
    own.mkdir(mode=0o700, exist_ok=True)
    for parent, name in (("alloc", "data"), *((task.name, "local") for task in group.tasks)):
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            source = stack.enter_context(Beneath(previous).find(parent))
            if stat.S_ISDIR(os.lstat(name, dir_fd=source).st_mode):
                target = stack.enter_context(Beneath(own).find(parent, make_folders=True))
                try:
                    os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
                except OSError as error:
                    if error.errno != errno.ENOTEMPTY:  # Its tasks have files of their own by now.
                        raise
