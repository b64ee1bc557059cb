"""The `host` level: `reserve` is a v2 partition, which takes its cpus from the whole machine.

    PARENT.share/TASK/...      Before Linux 6.7 a partition's parent must be one too, so both
    PARENT.reserve/TASK/...    are children of the root. This is the *flat* tree.

The kernel accepts any request for a partition, and may void one later, so the level is always
what was last read back. A partition has no cpu in common with any sibling's `cpuset.cpus`.
"""

import glob
from collections.abc import Sequence
from pathlib import Path

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._findings import Drift, Shortfall, ShortfallKind
from corelet.cgroupslib._partitions import CgroupError, Split, TaskCgroup, TaskLimits
from corelet.cgroupslib._topology import read_online_cpus
from corelet.cgroupslib.backends._former import FormerTrees
from corelet.cgroupslib.backends._steering import closed_by, steer
from corelet.cgroupslib.backends._systemd import SystemdPartitions
from corelet.cgroupslib.backends._v2 import V2Partitions


def not_closed(
    kind: ShortfallKind, cause: str, advice: str = "", cpus: CpuSet = NO_CPUS
) -> Shortfall:
    """The shortfall of a node that was asked for the `host` level, and does not have it."""
    cost = "Reserved cpus may be open to processes outside corelet"
    return Shortfall(kind, cause, cpus, cost=cost, advice=advice)


def flat_reserves(top: Path, parent: str | None = None) -> list[Path]:
    """The `reserve` of this parent's flat tree, if it has one, or else those of every corelet."""
    stem = "*" if parent is None else glob.escape(parent)
    unit = stem.removesuffix(".slice").replace("-", "_")
    return [*top.glob(f"{stem}.reserve"), *top.glob(f"{unit}.reserve.slice")]


def steer_around_partitions(top: Path) -> list[str]:
    return steer(CpuSet.union(map(closed_by, flat_reserves(top))))


class FlatPartitions(V2Partitions):
    """The flat tree. Unless it `closes` its cpus, it only manages an earlier agent's tasks."""

    closes = False
    former = FormerTrees((), None)  # A partition would take its cpus from the owners in these.
    _transient: tuple[Shortfall, ...] = ()  # Those of `shortfalls` that come and go.

    @property
    def trees(self) -> tuple[Path, ...]:
        return self._share, self._reserve

    def _sides(self, parent: Path) -> tuple[Path, Path, Path]:
        return parent.parent, Path(f"{parent}.share"), Path(f"{parent}.reserve")

    def _make_tree(self) -> None:
        enable = " ".join(f"+{name}" for name in self._find_controllers(self._top))
        for cgroup in self._top, self._share, self._reserve:
            files.make(cgroup)
            files.write(cgroup / "cgroup.subtree_control", enable)

    def _available(self) -> CpuSet:
        return self._effective(self._top) | self._written(self._reserve)

    def prepare_lending(self, task: TaskCgroup, split: Split) -> str:
        return "at the `host` level the kernel closes reserved cpus to every other cgroup"

    def set_up(self) -> None:
        super().set_up()
        self._close()

    def resize(self, usable: CpuSet) -> None:
        gained = usable - self.usable
        super().resize(usable)
        self._count_cpus()
        if self.closes and gained:
            self._hand_to_the_host(gained)

    def _hand_to_the_host(self, cpus: CpuSet) -> None:
        """Let the root cgroup's processes use new cpus, without opening an owner's.

        Linux 6.1 updates them only when a partition changes, so this changes it once more.
        """
        reserved = self._written(self._reserve)
        if cpus & self._written(self._share) or self._find_obstacle(reserved | cpus):
            return
        files.write(self._reserve / "cpuset.cpus", reserved | cpus)
        try:
            if not reserved:
                self._make_partition()
                self._open()
        finally:
            files.write(self._reserve / "cpuset.cpus", reserved)

    def _count_cpus(self) -> None:
        self.must_leave_a_cpu = self.closes and read_online_cpus() <= self.usable

    def _apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        # An invalid partition may keep cpus from `share`, and an empty one is never valid.
        if not split.reserve or not closed_by(self._reserve):
            self._open()
        try:
            super()._apply(split, tasks)
        finally:
            self._close()

    def audit(self, split: Split, tasks: Sequence[TaskCgroup], limits: TaskLimits) -> list[Drift]:
        state, was_closed = self._state(), self.level == "host" and split.reserve
        try:
            found = super().audit(split, tasks, limits)
        finally:
            moved = self._close()
        if was_closed and self._state() == "root":
            if state != "root":
                found.append(Drift(None, f"{self._reserve} had become `{state}`"))
            found += [Drift(None, f"{path} allowed reserved cpus") for path in moved]
        return found

    def shrink_share(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        self._open()  # Beside another tree it is never a partition.
        super().shrink_share(split, tasks)

    def _tear_down(self) -> None:
        if not files.pids_below(self._reserve):
            self._open()  # Linux 6.1 would hand back a removed partition's cpus only later.
        self._remove_unused(self._share, self._reserve)
        steer_around_partitions(self._top)

    def _state(self) -> str:
        return files.read_if_present(self._reserve / "cpuset.cpus.partition")

    def _open(self) -> None:
        if self._state() not in ("member", ""):
            files.write(self._reserve / "cpuset.cpus.partition", "member")

    def _close(self) -> list[str]:
        """Close `reserve` if possible, and update the level. Gives the masks that it changed."""
        self._count_cpus()
        reserved, obstacle = self._written(self._reserve), None
        if not self.closes or not reserved or (obstacle := self._find_obstacle(reserved)):
            self._open()
        elif self._state() != "root":
            self._open()  # Linux 6.1 recovers only by way of `member`.
            obstacle = self._make_partition()
        # A cgroup that names any usable cpu would void the partition at some later grant.
        obstacle = obstacle or self._find_overlap(self.usable)
        transient, moved = [obstacle] if obstacle and self.closes else [], []
        try:
            moved = steer_around_partitions(self._top)
        except CgroupError as error:
            cost = "Interrupts are not steered"
            transient.append(Shortfall("no-steering", str(error), cost=cost))
        self.level = "host" if self.closes and not obstacle else "cpuset"
        lasting = (shortfall for shortfall in self.shortfalls if shortfall not in self._transient)
        self.shortfalls, self._transient = (*lasting, *transient), tuple(transient)
        return moved

    def _make_partition(self) -> Shortfall | None:
        """Make `reserve` a partition. Gives the reason if the kernel refuses."""
        try:
            files.write(self._reserve / "cpuset.cpus.partition", "root")
        except CgroupError as error:
            return not_closed("host-unavailable", str(error))
        if (state := self._state()) == "root":
            return None
        self._open()
        return not_closed("host-unavailable", f"the kernel calls {self._reserve} `{state}`")

    def _find_obstacle(self, reserved: CpuSet) -> Shortfall | None:
        if read_online_cpus() <= reserved:
            cause = "every online cpu is reserved, and the rest of the machine must run somewhere"
            return not_closed("host-unavailable", cause)
        return self._find_overlap(reserved)

    def _find_overlap(self, cpus: CpuSet) -> Shortfall | None:
        for tree in self.former.in_use():
            cause = f"tasks from an earlier configuration still run under {tree.parents[0]}"
            advice = "The level rises once they have stopped or restarted."
            return not_closed("host-unavailable", cause, advice)
        for sibling in files.children(self._top):
            ours = sibling in (self._share, self._reserve)
            if common := NO_CPUS if ours else self._written(sibling) & cpus:
                cause = f"{sibling}/cpuset.cpus names cpus {common}"
                advice = "Take them out of it, or add them to client.reserved.cores."
                return not_closed("host-cpus-overlap", cause, advice, common)
        return None


class FlatSystemdPartitions(FlatPartitions, SystemdPartitions):
    """The flat tree, of slices. systemd has no setting for a partition, and leaves it alone."""

    def _sides(self, parent: Path) -> tuple[Path, Path, Path]:
        top, stem = parent.parent, parent.stem
        return top, top / f"{stem}.share.slice", top / f"{stem}.reserve.slice"

    def _make_tree(self) -> None:
        self._find_controllers(self._top)
        self._start_sides()
