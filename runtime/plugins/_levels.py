"""The isolation level of a driver that chooses its tasks' cgroups, from what its starts show."""

import attrs

from corelet.cgroupslib import Level
from corelet.cgroupslib._foreign_place import ForeignPlace
from corelet.drivers import Capabilities


@attrs.frozen
class LevelLimit:
    """The strongest level that a driver's task can have, and why it is not the node's."""

    level: Level
    why: str = ""

    def describe(self, node_level: Level) -> str:
        level = min(node_level, self.level, key=_WEAKEST_FIRST.index)
        return f"Isolation level {level}" + (f", as {self.why}" if level != node_level else "")


_NONE = LevelLimit("host")
_OWN_CGROUP = LevelLimit("cpuset", "its driver makes the task's cgroup itself, outside corelet's")
_UNTRIED = LevelLimit("affinity", "no start has shown yet where its driver puts a task")
_PINNED = LevelLimit("affinity", "its driver gives a task no cpuset of its own")
_BORN_ELSEWHERE = LevelLimit("affinity", "its driver starts a task on other cpus than it is given")
_UNSEEN = LevelLimit("affinity", "corelet cannot find or move its driver's tasks")
_WEAKEST_FIRST = ("affinity", "cpuset", "host")


def limit_of(place: ForeignPlace | None) -> LevelLimit:
    """The limit for one task. There is none for a task that ended before it was found."""
    if place is None:
        return _NONE
    if place.was_born_elsewhere:
        return _BORN_ELSEWHERE
    return {"adopted": _OWN_CGROUP, "pinned": _PINNED, "unseen": _UNSEEN}.get(place.kind, _NONE)


@attrs.define(eq=False)
class DriverLevels:
    """Remembers the weakest place in which one of a driver's tasks has been found."""

    _capabilities: Capabilities
    _shown: LevelLimit | None = None

    @property
    def limit(self) -> LevelLimit:
        declared = {"given": _NONE, "own": _OWN_CGROUP, "unknown": _UNTRIED}
        return self._shown or declared[self._capabilities.cgroup]

    def note(self, place: ForeignPlace) -> None:
        if place.kind != "unknown":
            limits = (self._shown or _NONE, limit_of(place))
            self._shown = min(limits, key=lambda limit: _WEAKEST_FIRST.index(limit.level))
