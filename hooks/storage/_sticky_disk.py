"""Hands `alloc/data` and each task's `local` on from the allocation that this one replaces."""

import contextlib
import errno
import os
import stat
from collections.abc import Awaitable, Callable
from pathlib import Path

import attrs
import trio

from corelet.hooks._interface import AllocHook, AllocSetup, HookError
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.hooks.storage._trees import remove_tree
from corelet.model import Allocation, EventType, TaskGroup

# Copies the previous allocation's disk from another node into a new folder, or says why it cannot.
FetchDisk = Callable[[AllocSetup, Path], Awaitable[str | None]]


@attrs.frozen
class StickyDisk(AllocHook):
    """Moves a sticky disk to the new allocation, once the previous one is over."""

    comes_before = (AllocHook,)  # So an allocation that never starts still passes the files on.

    _fetch: FetchDisk | None = None  # None on a lone host.
    # By unfinished allocation.
    _over: dict[str, trio.Event] = attrs.field(factory=dict, init=False)

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        alloc = setup.alloc
        self._over.setdefault(alloc.id, trio.Event())
        if not alloc.is_sticky:
            return setup
        if alloc.disk_sources:
            # Restored allocations all begin at once, in any order. Let the others be counted too.
            await trio.lowlevel.cancel_shielded_checkpoint()
        for source_id in alloc.disk_sources:
            if (is_over := self._over.get(source_id)) is not None:
                message = "Waiting for the previous allocation to give up its disk"
                setup.emit(EventType.SETUP, message)
                await is_over.wait()
        try:
            with trio.CancelScope(shield=True):
                has_data = await trio.to_thread.run_sync(_take_over_all, setup)
            why = None if has_data else _why_empty(alloc)
            if self._fetch and not has_data and await _should_migrate(setup):
                why = await _migrate(setup, self._fetch)
        except OSError as error:
            raise HookError(
                f"cannot take over the previous allocation's files: {why_refused(error)}"
            ) from error
        if why:
            setup.emit(EventType.SETUP, f"Starting with an empty disk: {why}")
        return attrs.evolve(setup, has_disk=True)

    async def postrun(self, setup: AllocSetup) -> None:
        if (is_over := self._over.pop(setup.alloc.id, None)) is not None:
            is_over.set()


async def _should_migrate(setup: AllocSetup) -> bool:
    alloc = setup.alloc
    if alloc.is_canary or not (alloc.previous_id and alloc.group.ephemeral_disk.migrate):
        return False
    return not await trio.Path(setup.directory, "alloc/logs").exists()  # Its tasks may have run.


async def _migrate(setup: AllocSetup, fetch: FetchDisk) -> str | None:
    """Take over a whole copy of the disk, or say why there is none. A crash starts it afresh."""
    incoming = setup.directory / "alloc/incoming"

    def prepare() -> None:
        remove_tree(incoming)
        setup.directory.mkdir(mode=0o700, exist_ok=True)
        incoming.mkdir(mode=0o700, parents=True)

    try:
        await trio.to_thread.run_sync(prepare)
        if (why := await fetch(setup, incoming)) is None:
            await trio.to_thread.run_sync(_take_over, incoming, setup.directory, setup.alloc.group)
        return why
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(remove_tree, incoming)


def disk_folders(group: TaskGroup) -> list[tuple[str, str]]:
    """List the folders of a disk, as parent and name. The last one marks it as taken over."""
    return [*((task.name, "local") for task in group.tasks), ("alloc", "data")]


def _why_empty(alloc: Allocation) -> str | None:
    """Say why the disk is empty, or give None for the first allocation in its slot."""
    if alloc.is_canary:
        return "a canary does not get the sticky disk of the allocation that it runs beside"
    if alloc.previous_id:
        return (
            f"the files of the previous allocation, {alloc.previous_id[:8]}, are not on this node"
        )
    return None


def _take_over_all(setup: AllocSetup) -> bool:
    """Move the files, and give whether it has a disk now, as it does after an agent's restart."""
    for source_id in setup.alloc.disk_sources:
        _take_over(setup.directory.with_name(source_id), setup.directory, setup.alloc.group)
    return os.path.lexists(setup.directory / "alloc/data")


def _take_over(previous: Path, own: Path, group: TaskGroup) -> None:
    """Move each folder in one rename, so that a crash leaves it whole on one side or the other."""
    own.mkdir(mode=0o700, exist_ok=True)
    for parent, name in disk_folders(group):
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            source = stack.enter_context(Beneath(previous).find(parent))
            if stat.S_ISDIR(os.lstat(name, dir_fd=source).st_mode):
                target = stack.enter_context(Beneath(own).find(parent, make_folders=True))
                try:
                    os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
                except OSError as error:
                    if error.errno != errno.ENOTEMPTY:  # Its tasks have files of their own by now.
                        raise
