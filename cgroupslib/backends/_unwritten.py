"""Spares an audit the reading of limits that nobody has written since it last read them.

Limits are two thirds of an audit's files, and they change only by a write, which inotify reports.
Where it cannot, as when the user has no watches left, they are read every time.
"""

import contextlib
import weakref
from collections.abc import Iterable

import attrs
import inotify_simple

from corelet.cgroupslib._partitions import Limits, TaskCgroup

_FLAGS = inotify_simple.flags


@attrs.define(eq=False)
class UnwrittenLimits:
    """Knows the *settled* tasks: those whose limits were read, and have not been written since."""

    _inotify: inotify_simple.INotify | None = None
    # These two are by the name of the task's directory, which is what an event gives.
    _settled: dict[str, Limits] = attrs.Factory(dict)
    _watches: dict[str, tuple[int, ...]] = attrs.Factory(dict)
    _sides: set[str] = attrs.Factory(set)  # Watched during this audit.

    def begin_audit(self) -> None:
        """Unsettle each task whose cgroup has been written to, or removed."""
        self._sides.clear()
        written = set()
        if not self._inotify:  # Opened now, before tasks can use the descriptors up.
            with contextlib.suppress(OSError):
                self._inotify = inotify_simple.INotify()
                weakref.finalize(self, self._inotify.close)
        for event in self._inotify.read(timeout=0) if self._inotify else ():
            # On v2, a side that passes a controller on afresh gives its tasks fresh files.
            if event.name == "cgroup.subtree_control" or event.mask & _FLAGS.Q_OVERFLOW:
                self._settled.clear()
            elif event.mask & _FLAGS.ISDIR:
                self._forget(event.name)
            else:
                written.add(event.wd)
        for name, watches in self._watches.items() if written else ():
            if not written.isdisjoint(watches):
                self._settled.pop(name, None)

    def is_settled(self, task: TaskCgroup, limits: Limits) -> bool:
        return self._settled.get(_name(task)) == limits

    def watch(self, task: TaskCgroup, paths: Iterable[str]) -> bool:
        """Watch these files from now on, and say whether that is possible. Read them afterwards."""
        name = _name(task)
        self._settled.pop(name, None)
        watches = set(self._watches.get(name, ()))
        if not (inotify := self._inotify):
            return False
        try:
            for cgroup in {path.rpartition("/")[0] for path in paths}:
                if (side := cgroup.rpartition("/")[0]) not in self._sides:
                    inotify.add_watch(side, _FLAGS.MODIFY | _FLAGS.DELETE)
                    self._sides.add(side)
                watches.add(inotify.add_watch(cgroup, _FLAGS.MODIFY))
        except OSError:  # The cgroup is missing, or there are no watches left.
            return False
        finally:
            self._watches[name] = tuple(watches)
        return True

    def settle(self, task: TaskCgroup, limits: Limits) -> None:
        self._settled[_name(task)] = limits

    def forget(self, task: TaskCgroup) -> None:
        """Let go of a task's cgroups, since a watch keeps a removed one in the kernel's memory."""
        self._forget(_name(task))

    def _forget(self, name: str) -> None:
        self._settled.pop(name, None)
        for watch in self._watches.pop(name, ()):
            assert self._inotify
            with contextlib.suppress(OSError):  # The kernel has dropped it with its cgroup.
                self._inotify.rm_watch(watch)


def _name(task: TaskCgroup) -> str:
    return task.path.rpartition("/")[2]
