"""Manages the trees that an earlier configuration made, until they are empty.

A process cannot be moved to another tree: its engine, its record and its counters all name the
old one. So every tree gets the same split, and only the present one gets new tasks. Only the
present one lends, too: idle priority counts among a cgroup's siblings, and not across trees.
"""

import contextlib
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

import attrs

from corelet.cgroupslib._claim import Claim
from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._findings import Drift, Shortfall
from corelet.cgroupslib._partitions import (
    CgroupError,
    Limits,
    Partitions,
    Split,
    TaskCgroup,
    TaskLimits,
)
from corelet.cgroupslib.backends._composite import CompositePartitions
from corelet.cgroupslib.backends._tree import CgroupTree

_FLAT = re.compile(r"(/[^/]+)\.(?:share|reserve)(\.slice)?/[^/]+")


def parent_of(task: TaskCgroup) -> str:
    """The task's tree, as `Partitions.parents` names it. Empty if it has no cgroup."""
    if flat := _FLAT.fullmatch(task.path):
        return flat[1] + (flat[2] or "")
    return task.path.rsplit("/", 2)[0]


class FormerTrees:
    """The old trees. Each is removed once it is empty, and forgotten once no task names it."""

    def __init__(self, trees: Iterable[CgroupTree], claim: Claim | None) -> None:
        self.trees = tuple(trees)  # Only ever replaced, since other threads read it.
        self.shortfalls: dict[CgroupTree, Shortfall] = {}
        self._claim = claim

    def in_use(self) -> list[CgroupTree]:
        return [tree for tree in self.trees if tree.has_tasks()]

    def take_over(self) -> None:
        self._release_other_parents()
        self.remove_empty()
        for tree in self.in_use():
            try:
                tree.set_up()
            except CgroupError as error:
                cost = (
                    f"Tasks that were started under {tree.parents[0]} may not follow changes to "
                    "the reserved cpus"
                )
                self.shortfalls[tree] = Shortfall(
                    "former-tree", str(error), cost=cost, advice="Stop them."
                )

    def remove_empty(self) -> None:
        for tree in self.trees:
            if tree.is_present() and not tree.has_tasks():
                with contextlib.suppress(CgroupError):  # The next audit tries again.
                    tree.tear_down()

    def forget_unused(self, tasks: Sequence[TaskCgroup]) -> None:
        if not self.trees:
            return
        self.remove_empty()
        self.trees = tuple(
            tree for tree in self.trees if tree.is_present() or any(map(tree.holds, tasks))
        )
        self._release_other_parents()

    def _release_other_parents(self) -> None:
        if self._claim:
            self._claim.keep_parents(tree.parents[0] for tree in self.trees)


class WithFormerTrees(CompositePartitions):
    """The present backend and the former trees, which all get the same split."""

    def __init__(self, present: Partitions, former: FormerTrees) -> None:
        super().__init__(present)
        self._former = former

    def _former_tree(self, task: TaskCgroup) -> CgroupTree | None:
        return next((tree for tree in self._former.trees if tree.holds(task)), None)

    def _backend_of(self, task: TaskCgroup) -> Partitions:
        return self._former_tree(task) or self._main

    def _tasks_of(self, backend: Partitions, tasks: Sequence[TaskCgroup]) -> Sequence[TaskCgroup]:
        return [task for task in tasks if self._backend_of(task) is backend]

    def _split_for(self, backend: Partitions, split: Split) -> Split:
        return split if backend is self._main else attrs.evolve(split, lent=NO_CPUS)

    def prepare_lending(self, task: TaskCgroup, split: Split) -> str:
        if tree := self._former_tree(task):
            return f"the task still runs under the earlier parent {tree.parents[0]}"
        return self._main.prepare_lending(task, split)

    @property
    def trees(self) -> tuple[Path, ...]:
        return (*self._main.trees, *(top for tree in self._former.in_use() for top in tree.trees))

    @property
    def parents(self) -> tuple[str, ...]:
        former = (parent for tree in self._former.trees for parent in tree.parents)
        return tuple(dict.fromkeys((*self._main.parents, *former)))

    @property
    def shortfalls(self) -> tuple[Shortfall, ...]:
        former = map(self._former.shortfalls.get, self._former.trees)
        return (*self._main.shortfalls, *filter(None, former))

    def apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        self._former.forget_unused(tasks)
        former = self._former.in_use()
        if former:
            trees = [*former, self._main] if isinstance(self._main, CgroupTree) else former
            # The order within one tree has to hold across them: an owner in one may be giving up
            # a cpu that shared tasks in another will get, or getting one that they still have.
            for tree in trees:
                tree.check_split(split, self._tasks_of(tree, tasks))
            for tree in trees:
                tree.shrink_share(self._split_for(tree, split), self._tasks_of(tree, tasks))
        for backend in (self._main, *former):
            backend.apply(self._split_for(backend, split), self._tasks_of(backend, tasks))

    def audit(self, split: Split, tasks: Sequence[TaskCgroup], limits: TaskLimits) -> list[Drift]:
        self._former.forget_unused(tasks)
        found, errors = [], []
        for backend in (self._main, *self._former.in_use()):
            try:
                own = self._tasks_of(backend, tasks)
                found += backend.audit(self._split_for(backend, split), own, limits)
            except CgroupError as error:  # The other trees are still repaired.
                errors.append(error)
        if errors:
            raise errors[0]
        return found

    def resize(self, usable: CpuSet) -> None:
        self._main.resize(usable)
        for tree in self._former.trees:
            tree.usable = usable
        for tree in self._former.in_use():
            tree.resize(usable)

    def create(self, task: TaskCgroup, limits: Limits, split: Split) -> None:
        split = self._split_for(self._backend_of(task), split)
        # Its place was saved before the change, and the tree has emptied or the host has rebooted.
        if (tree := self._former_tree(task)) and not tree.has_tasks():
            tree.set_up()
            tree.apply(split, [])
        super().create(task, limits, split)

    def create_child(self, task: TaskCgroup, name: str, split: Split) -> None:
        super().create_child(task, name, self._split_for(self._backend_of(task), split))

    def remove(self, task: TaskCgroup) -> None:
        super().remove(task)
        self._former.remove_empty()

    def existing(self, but: Container[str] = ()) -> list[TaskCgroup]:
        backends = (self._main, *self._former.trees)
        return [task for backend in backends for task in backend.existing(but)]

    def tear_down(self) -> None:
        self._main.tear_down()
        for tree in self._former.trees:
            if tree.is_present():
                tree.tear_down()
        self._former.forget_unused([])
