"""The latest result of each check, for whoever must know that an allocation is healthy."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import attrs
import trio

from corelet.concurrency import Changes
from corelet.hashing import sha256
from corelet.hooks.environment._variables import filler_for
from corelet.model import REGISTER_KEY, Allocation, Check, Node, Service, Task
from corelet.store import Kind, Store
from corelet.terminal import one_line

MAX_OUTPUT_CHARS = 512

_SAVE_PAUSE_S = 0.5

Runs = tuple[tuple[str, int], ...]  # Tasks, and when each started.
Status = Literal["pending", "success", "warning", "failure"]
# By Consul's word for each. Only a check of Consul's gives a warning.
STATUSES: Mapping[str, Status] = {"passing": "success", "warning": "warning", "critical": "failure"}


def _safe_output(text: str) -> str:
    """Make it one short line: it goes into events, and may hold an address that a job made up."""
    line = one_line(text[: MAX_OUTPUT_CHARS + 1])
    return line if len(line) <= MAX_OUTPUT_CHARS else f"{line[: MAX_OUTPUT_CHARS - 3]}..."


@attrs.frozen(kw_only=True)
class DeclaredCheck:
    """A `check` block, with the service and the task that declare it."""

    id: str  # Changes with the check's definition, so an old result never counts for a new check.
    owner: Task | None  # None for a check of one of the group's services.
    service: Service
    check: Check

    @property
    def service_key(self) -> str:
        return service_key(self.owner, self.service)

    @property
    def task_name(self) -> str:
        """The name of the task that it judges, or blank for the whole group."""
        return self.owner.name if self.owner else self.check.task_name

    def service_name(self, alloc: Allocation, node: Node) -> str:
        return filler_for(alloc, node, self.owner)(self.service.name)

    @property
    def decides_health(self) -> bool:
        lifecycle = self.owner.lifecycle if self.owner else None
        stays = lifecycle is None or (lifecycle.sidecar and lifecycle.hook != "poststop")
        return stays and self.check.on_update != "ignore"

    def accepts(self, result: "CheckResult") -> bool:
        """Whether the check counts as passing with this result."""
        allows_warning = self.check.on_update == "ignore_warnings"
        return result.status == "success" or (result.status == "warning" and allows_warning)

    def is_failing(self, result: "CheckResult") -> bool:
        """Whether this result counts towards `check_restart`."""
        restart = self.check.check_restart
        is_ignored = restart is not None and restart.ignore_warnings
        return result.status == "failure" or (result.status == "warning" and not is_ignored)


@attrs.frozen(kw_only=True)
class CheckResult:
    status: Status = "pending"
    # The cause. Never a header, a body or a path.
    output: str = attrs.field(default="waiting to run", converter=_safe_output)
    status_code: int = 0
    time_s: int = 0  # Since the Unix epoch.


@attrs.frozen
class _Saved:
    results: Mapping[str, CheckResult]
    # By `service_key`, each service that was held back, and the runs in which its checks passed.
    passed: Mapping[str, Runs] = attrs.field(factory=dict)


_KIND = Kind("checks", _Saved)


def service_key(owner: Task | None, service: Service) -> str:
    """Name a service within its allocation, by what an update in place leaves alone."""
    return repr((owner and owner.name, service.name, service.port_label))


def is_held_back(alloc: Allocation, owner: Task | None, service: Service) -> bool:
    """Whether the service is registered only once its checks pass. The nearest `meta` decides."""
    blocks = (service, owner or alloc.group, alloc.group, alloc.job)
    given = (block.meta[REGISTER_KEY] for block in blocks if REGISTER_KEY in block.meta)
    return bool(service.checks) and next(given, "") == "healthy"


def declare(alloc: Allocation, owner: Task | None, service: Service, check: Check) -> DeclaredCheck:
    place = (owner and owner.name, service.name, service.port_label, service.address)
    text = repr((alloc.id, place, attrs.evolve(check, header={}), sorted(check.header.items())))
    id_ = sha256(text.encode()).hex()[:32]
    return DeclaredCheck(id=id_, owner=owner, service=service, check=check)


def declared_checks(alloc: Allocation) -> Iterator[DeclaredCheck]:
    owners: list[Task | None] = [None, *alloc.group.tasks]
    for owner in owners:
        for service in (owner or alloc.group).services:
            yield from (declare(alloc, owner, service, check) for check in service.checks)


class CheckResults:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._results: dict[str, dict[str, CheckResult]] = {}
        self._passed: dict[str, dict[str, Runs]] = {}
        self._changed: dict[str, Changes] = collections.defaultdict(Changes)
        self._declared: dict[str, tuple[Allocation, Sequence[DeclaredCheck]]] = {}
        self._unsaved: set[str] = set()

    async def restore(self) -> None:
        saved = await self._store.load(_KIND)
        self._results = {alloc_id: dict(record.results) for alloc_id, record in saved.items()}
        self._passed = {alloc_id: dict(record.passed) for alloc_id, record in saved.items()}

    def declared(self, alloc: Allocation) -> Sequence[DeclaredCheck]:
        """List the allocation's checks. It is cached, since every change of a result needs it."""
        known = self._declared.get(alloc.id)
        if known is None or known[0] is not alloc:
            known = self._declared[alloc.id] = alloc, tuple(declared_checks(alloc))
        return known[1]

    def of(self, alloc: Allocation) -> list[tuple[DeclaredCheck, CheckResult]]:
        return [(check, self.latest(alloc.id, check.id)) for check in self.declared(alloc)]

    def latest(self, alloc_id: str, check_id: str) -> CheckResult:
        return self._results.get(alloc_id, {}).get(check_id, CheckResult())

    async def wait_changed(self, alloc_id: str) -> None:
        """Wait until the status of one of its checks next changes."""
        await self._changed[alloc_id].wait()

    def record(self, alloc_id: str, check_id: str, result: CheckResult | None) -> None:
        """Keep a check's latest result. With None, the check is pending again."""
        results = self._results.setdefault(alloc_id, {})
        earlier = results.pop(check_id, None)
        if result is not None:
            results[check_id] = result
        if (earlier and earlier.status) != (result and result.status):
            self._unsaved.add(alloc_id)
            self._changed[alloc_id].announce()

    def passed(self, alloc_id: str) -> Mapping[str, Runs]:
        return self._passed.get(alloc_id, {})

    def record_passed(self, alloc_id: str, key: str, runs: Runs | None) -> None:
        """Note the runs in which a service's checks have passed. With None, it is held back."""
        passed = self._passed.setdefault(alloc_id, {})
        if passed.pop(key, None) != runs:
            self._unsaved.add(alloc_id)
            self._changed[alloc_id].announce()
        if runs is not None:
            passed[key] = runs
        self.save(alloc_id)  # In one commit with the registration, or a restart would undo that.

    def save(self, alloc_id: str) -> None:
        if alloc_id in self._unsaved:
            self._unsaved.remove(alloc_id)
            results = dict(self._results.setdefault(alloc_id, {}))
            self._store.stage(_KIND, alloc_id, _Saved(results, dict(self.passed(alloc_id))))

    async def keep_saved(self, alloc_id: str) -> None:
        """Save an allocation's results as they change, with one write for a burst of changes."""
        while True:
            if alloc_id not in self._unsaved:
                await self.wait_changed(alloc_id)
            self.save(alloc_id)
            await trio.sleep(_SAVE_PAUSE_S)

    def forget(self, alloc_id: str) -> None:
        self._declared.pop(alloc_id, None)
        self._passed.pop(alloc_id, None)
        self._unsaved.discard(alloc_id)
        if self._results.pop(alloc_id, None) is not None:
            self._store.stage(_KIND, alloc_id, None)
        self._changed.pop(alloc_id, Changes()).announce()
