"""Follows the machine's cpus, and starts an audit when they or our cgroups change.

An event only says when to look. One that is lost, as in a container that gets no uevents, costs
no more than the wait for the next periodic audit.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import attrs
import inotify_simple
import structlog
import trio

from corelet.cgroupslib import (
    CgroupError,
    CpuSet,
    Topology,
    own_cpus,
    read_online_cpus,
    read_topology,
)
from corelet.concurrency import Backoff, keep_running

LONGEST_PAUSE_S = 5.0
_PAUSES = Backoff(first_s=0.1, most_s=LONGEST_PAUSE_S)
_NO_UEVENTS = "uevents are unavailable, so changes of cpus are found only every 15 s"
_NO_INOTIFY = "inotify is unavailable, so outside changes to cgroups are found only every 15 s"

_NETLINK_KOBJECT_UEVENT, _FROM_THE_KERNEL = 15, 1
_FLAGS = inotify_simple.flags
_CHANGES = _FLAGS.MODIFY | _FLAGS.CREATE | _FLAGS.DELETE

log = structlog.get_logger()


class Audit(Protocol):
    async def __call__(self, *, after_write: bool = False) -> None: ...


class ChangingMachine(Protocol):
    """What the `CpuManager` needs to know of a machine whose cpus come and go."""

    def read_usable_cpus(self) -> CpuSet:
        """Give the cpus that are usable now, which may be none. Blocks."""

    def recheck_usable_cpus(self) -> CpuSet:
        """The same, but the topology is read again only if other cpus are online. Blocks."""

    def near(self, cpus: CpuSet) -> CpuSet:
        """Give every cpu of the NUMA nodes that these are in, or were in while they were online."""


@attrs.define(eq=False, kw_only=True)
class MachineMonitor:
    """Keeps the latest topology, and finds the cpus that this corelet may use."""

    topology: Topology
    _parents: Callable[[], Sequence[str]]  # Of our trees, which at the `host` level hide cpus.
    _allowed: Callable[[CpuSet], CpuSet]  # Those of the online cpus that the settings allow.
    _claim: Callable[[CpuSet], CpuSet]  # Those that no other corelet has got to first.
    _earlier: Topology = attrs.field(
        init=False, default=attrs.Factory(lambda self: self.topology, takes_self=True)
    )

    def near(self, cpus: CpuSet) -> CpuSet:
        seen = (*self._earlier.nodes.items(), *self.topology.nodes.items())
        ids = {id_ for id_, node in seen if node.cpus & cpus}
        return CpuSet.union(node.cpus for id_, node in seen if id_ in ids)

    def read_usable_cpus(self) -> CpuSet:
        self._earlier, self.topology = self.topology, read_topology()
        return self._find_usable_cpus()

    def recheck_usable_cpus(self) -> CpuSet:
        if read_online_cpus() != self.topology.cpus:
            return self.read_usable_cpus()
        return self._find_usable_cpus()

    def _find_usable_cpus(self) -> CpuSet:
        try:
            ours = own_cpus(self.topology, *self._parents())
            cpus = ours & self._allowed(self.topology.cpus)
        except OSError as error:
            raise CgroupError(f"cannot find the cpus to use: {error}") from error
        return self._claim(cpus)


async def watch_machine(
    trees: Sequence[Path], audit: Audit, *, task_status: trio.TaskStatus[None]
) -> None:
    """Audit after each event of the kernel. It has started once it listens and has audited once.

    During a restore, that audit would take ten times as long, waiting for the interpreter's lock.
    """
    with contextlib.ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            with _or_periodic_audit(_NO_UEVENTS):
                kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
                bus = socket.socket(socket.AF_NETLINK, kind, _NETLINK_KOBJECT_UEVENT)
                stack.enter_context(bus).bind((0, _FROM_THE_KERNEL))
                watch = functools.partial(_watch_hotplug, bus, audit)
                nursery.start_soon(keep_running, "the watch on cpus", watch)
            with _or_periodic_audit(_NO_INOTIFY):
                if trees:
                    writes = CpusetWrites(inotify := stack.enter_context(inotify_simple.INotify()))
                    for tree in trees:
                        await trio.to_thread.run_sync(writes.add_tree, tree)
                    watch = functools.partial(_watch_cpusets, inotify.fileno(), writes, audit)
                    nursery.start_soon(keep_running, "the watch on cgroups", watch)
            await audit()
            task_status.started()


@contextlib.contextmanager
def _or_periodic_audit(message: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.info(message, reason=error.strerror)


async def _watch_hotplug(bus: socket.socket, audit: Audit) -> None:
    with _or_periodic_audit(_NO_UEVENTS):
        while True:
            await trio.lowlevel.wait_readable(bus)
            if _read_hotplug(bus):
                await audit()


def _read_hotplug(bus: socket.socket) -> bool:
    """Say whether any event is a hotplug. All are read, since memory sends one for each block."""
    found = False
    try:
        while True:
            found |= is_hotplug(bus.recv(8192))
    except BlockingIOError:
        return found
    except OSError:  # The queue overflowed, so anything may have happened.
        return True


def is_hotplug(uevent: bytes) -> bool:
    action, _, device = uevent.partition(b"@")
    kinds = (b"/devices/system/cpu/", b"/devices/system/memory/")
    return action in (b"online", b"offline") and device.startswith(kinds)


async def _watch_cpusets(inotify_fd: int, writes: "CpusetWrites", audit: Audit) -> None:
    with _or_periodic_audit(_NO_INOTIFY):
        while True:
            await trio.lowlevel.wait_readable(inotify_fd)
            await audit_until_quiet(writes.has_changed, functools.partial(audit, after_write=True))


async def audit_until_quiet(
    has_changed: Callable[[], bool], audit: Callable[[], Awaitable[None]]
) -> None:
    """Audit while changes come. Pauses grow, since somebody may keep undoing a repair."""
    async for _ in _PAUSES.tries():
        if not has_changed():  # Our own repairs count as changes too.
            return
        await audit()


@attrs.define(eq=False)
class CpusetWrites:
    """Watches for writes to the cpuset files of a tree of cgroups, as it grows and shrinks."""

    _inotify: inotify_simple.INotify
    # Not as `Path`s, which take four times the memory.
    _paths: dict[int, str] = attrs.Factory(dict)
    _watches: dict[str, int] = attrs.Factory(dict)

    def add_tree(self, top: Path | str) -> None:
        pending = [str(top)]
        while pending:
            cgroup = pending.pop()
            with contextlib.suppress(OSError):  # It has gone, or no watches are left.
                watch = self._inotify.add_watch(cgroup, _CHANGES)
                self._paths[watch], self._watches[cgroup] = cgroup, watch
                if os.stat(cgroup).st_nlink != 2:  # Spare a leaf the listing of its many files.
                    with os.scandir(cgroup) as entries:
                        pending += (entry.path for entry in entries if entry.is_dir())

    def has_changed(self) -> bool:
        found = False
        for event in self._inotify.read(timeout=0):
            if event.name.startswith("cpuset.") or event.mask & _FLAGS.Q_OVERFLOW:
                found = True
            elif event.mask & _FLAGS.ISDIR and event.wd in self._paths:
                change = self.add_tree if event.mask & _FLAGS.CREATE else self._forget
                change(f"{self._paths[event.wd]}/{event.name}")
        return found

    def _forget(self, cgroup: str) -> None:
        # A watch would keep a removed cgroup in the kernel's memory.
        if watch := self._watches.pop(cgroup, None):
            del self._paths[watch]
            with contextlib.suppress(OSError):
                self._inotify.rm_watch(watch)
