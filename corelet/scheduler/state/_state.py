"""The scheduler's committed state: its tables, and the indexes that are derived from them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import attrs

from corelet.errors import NotFoundError
from corelet.model import PREEMPT_BY_DEFAULT, Allocation, AllocStatus, ClientStatus, Node, quote
from corelet.placement import larger_of
from corelet.scheduler.state._node_records import Maintenance, NodePool
from corelet.scheduler.state._records import (
    AllocRecord,
    Deployment,
    Evaluation,
    JobRecord,
    JobVersion,
    Namespace,
    Preemption,
    Row,
    version_key,
)
from corelet.store import Kind

R = TypeVar("R", bound=Row)


class Table(Mapping[str, R]):
    """The records of one kind, by key and by job."""

    def __init__(self, kind: Kind[R]) -> None:
        self.kind = kind
        self.index = 1  # Of the last change.
        self._rows: dict[str, R] = {}
        self._by_job: dict[str, dict[str, R]] = {}
        self._job_indexes: dict[str, int] = {}

    def __getitem__(self, key: str) -> R:
        return self._rows[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def of(self, uid: str) -> Collection[R]:
        """A job's rows, oldest first."""
        return self._by_job.get(uid, {}).values()

    def index_of(self, uid: str) -> int:
        return self._job_indexes.get(uid, self.index)

    def put(self, row: R, index: int) -> None:
        self._rows[row.key] = self._by_job.setdefault(row.uid, {})[row.key] = row
        self.index = self._job_indexes[row.uid] = index

    def delete(self, row: R, index: int) -> None:
        del self._rows[row.key], self._by_job[row.uid][row.key]
        self.index = self._job_indexes[row.uid] = index
        if not self._by_job[row.uid]:
            del self._by_job[row.uid], self._job_indexes[row.uid]


@attrs.frozen
class JobView:
    record: JobRecord
    version: JobVersion


@attrs.frozen
class AllocView:
    record: AllocRecord
    job: JobRecord
    version: JobVersion  # The one that it runs.


@attrs.frozen
class NodeView:
    node: Node
    modify_index: int
    modify_time_ns: int
    maintenance: Maintenance = Maintenance()


JOBS = Kind("job", JobRecord)
VERSIONS = Kind("job-version", JobVersion)
PLACEMENTS = Kind("placement", AllocRecord)
EVALUATIONS = Kind("evaluation", Evaluation)
DEPLOYMENTS = Kind("deployment", Deployment)
NAMESPACES = Kind("namespace", Namespace)
NODE_POOLS = Kind("node-pool", NodePool)
PREEMPTION = Kind("preemption", Preemption)
MAINTENANCE = Kind("node-maintenance", Maintenance)


class State:
    """All the tables. A transaction changes them with no await, so anyone may read them."""

    def __init__(self, node: Node, time_ns: int) -> None:
        self.index = 1
        self.node = NodeView(node, self.index, time_ns)
        self.preemption = Preemption(types=PREEMPT_BY_DEFAULT)
        self.namespaces = Table(NAMESPACES)
        self.node_pools = Table(NODE_POOLS)
        self.maintenance = Table(MAINTENANCE)
        self.jobs = Table(JOBS)
        self.versions = Table(VERSIONS)
        self.allocs = Table(PLACEMENTS)
        self.evals = Table(EVALUATIONS)
        self.deployments = Table(DEPLOYMENTS)

        # The rest is derived, and kept in step so that no change has to look at every record.
        self.desired: dict[str, Allocation] = {}
        self.desired_index = 0
        self.live: dict[str, Allocation] = {}
        self.finished_with_files: dict[str, None] = {}  # In the order in which they ended.
        self.dead: dict[str, None] = {}  # Jobs, in the order in which they died.
        self.waiting: set[str] = set()  # Jobs with allocations to place.
        self.wake_times: dict[str, int] = {}  # Each job's `wake_at_ns`.
        self.launches: dict[str, int] = {}  # Each job's `launch_time_ns`.
        self._uids: dict[tuple[str, str], str] = {}
        self._children: dict[tuple[str, str], set[str]] = {}
        self._counts: dict[str, Counter[tuple[str, ClientStatus]]] = {}

    def find_job(self, namespace: str, job_id: str) -> JobView | None:
        uid = self._uids.get((namespace, job_id))
        return None if uid is None else self.view_job(self.jobs[uid])

    def job(self, namespace: str, job_id: str) -> JobView:
        if (found := self.find_job(namespace, job_id)) is None:
            where = f"in namespace {quote(namespace)}"
            raise NotFoundError(f"job not found: no {quote(job_id)} {where}")
        return found

    def list_jobs(self) -> list[JobView]:
        return [self.view_job(self.jobs[uid]) for uid in self._uids.values()]

    def view_job(self, record: JobRecord) -> JobView:
        return JobView(record, self.versions[version_key(record.uid, record.version)])

    def children_of(self, namespace: str, job_id: str) -> list[JobRecord]:
        """List the jobs that a job launched or dispatched, including those that are purged."""
        return [self.jobs[uid] for uid in self._children.get((namespace, job_id), ())]

    def count_children(self, namespace: str, job_id: str) -> int:
        return len(self._children.get((namespace, job_id), ()))

    def version(self, job: JobRecord, number: int) -> JobVersion:
        if (found := self.versions.get(version_key(job.uid, number))) is None:
            kept = sorted(version.number for version in self.versions.of(job.uid))
            raise NotFoundError(f"version {number} not found: the job {quote(job.id)} has {kept}")
        return found

    def tagged(self, job: JobRecord, name: str) -> JobVersion:
        for version in self.versions.of(job.uid):
            if version.tag and version.tag.name == name:
                return version
        raise NotFoundError(f"tag {quote(name)} not found on the job {quote(job.id)}")

    def deployment(self, deployment_id: str) -> Deployment:
        if (found := self.deployments.get(deployment_id)) is None:
            raise NotFoundError(f"deployment not found: there is none of ID {quote(deployment_id)}")
        return found

    def namespace(self, name: str) -> Namespace:
        if name not in self.namespaces:
            raise NotFoundError(f"namespace not found: there is none named {quote(name)}")
        return self.namespaces[name]

    def node_pool(self, name: str) -> NodePool:
        if name not in self.node_pools:
            raise NotFoundError(f"node pool not found: there is none named {quote(name)}")
        return self.node_pools[name]

    def alloc(self, alloc_id: str) -> AllocView:
        if (found := self.find_alloc(alloc_id)) is None:
            raise NotFoundError(f"alloc not found: there is no allocation {quote(alloc_id)}")
        return found

    def find_alloc(self, alloc_id: str) -> AllocView | None:
        record = self.allocs.get(alloc_id)
        if record is None or self.jobs[record.uid].is_purged:
            return None
        return self.view_alloc(record)

    def list_allocs(self, prefix: str = "") -> list[AllocView]:
        found = (self.find_alloc(key) for key in self.allocs if key.startswith(prefix))
        return [view for view in found if view is not None]

    def view_alloc(self, record: AllocRecord) -> AllocView:
        version = self.versions[version_key(record.uid, record.version)]
        return AllocView(record, self.jobs[record.uid], version)

    def counts(self, uid: str) -> Mapping[tuple[str, ClientStatus], int]:
        """How many allocations a job has, by group and status."""
        return Counter(self._counts.get(uid))

    def replace(self, table: Table[Any], old: Any, new: Any) -> None:
        if new is None:
            table.delete(old, self.index)
        else:
            table.put(new, self.index)
        if table is self.jobs:
            self._follow_job(old, new)
        elif table is self.allocs:
            self._follow_alloc(old, new)

    def _follow_job(self, old: JobRecord | None, new: JobRecord | None) -> None:
        if old is not None:
            if self._uids.get((old.namespace, old.id)) == old.uid:
                del self._uids[old.namespace, old.id]
            self.dead.pop(old.uid, None)
            self.waiting.discard(old.uid)
            self.wake_times.pop(old.uid, None)
            self.launches.pop(old.uid, None)
            if old.parent_id:
                self._children[old.namespace, old.parent_id].remove(old.uid)
                if not self._children[old.namespace, old.parent_id]:
                    del self._children[old.namespace, old.parent_id]
        if new is not None:
            if not new.is_purged:
                self._uids[new.namespace, new.id] = new.uid
            if new.status == "dead":
                self.dead[new.uid] = None
            if new.queued:
                self.waiting.add(new.uid)
            if new.wake_at_ns is not None:
                self.wake_times[new.uid] = new.wake_at_ns
            if new.launch_time_ns is not None and not new.is_purged:
                self.launches[new.uid] = new.launch_time_ns
            if new.parent_id:
                self._children.setdefault((new.namespace, new.parent_id), set()).add(new.uid)

    def _follow_alloc(self, old: AllocRecord | None, new: AllocRecord | None) -> None:
        for record, step in ((old, -1), (new, 1)):
            if record is not None:
                counts = self._counts.setdefault(record.uid, Counter())
                place = record.group, record.status.client_status
                counts[place] += step
                if not counts[place]:
                    del counts[place]
                if not counts:
                    del self._counts[record.uid]

        if new is None or not new.has_files:
            if old is not None and old.id in self.desired:
                del self.desired[old.id]
                self.desired_index = self.index
                self.live.pop(old.id, None)
                self.finished_with_files.pop(old.id, None)
            return
        if old is None or (new.is_live and _changeable_fields(old) != _changeable_fields(new)):
            self.desired[new.id] = new.with_job(self.view_alloc(new).version.job)
            self.desired_index = self.index
        if new.is_live:
            desired = self.desired[new.id]
            held = as_granted(desired, new.status)
            if new.is_resizing:
                both = larger_of(desired.resources, new.former_resources)
                held = attrs.evolve(desired, resources=larger_of(held.resources, both))
            self.live[new.id] = held
        else:
            self.live.pop(new.id, None)
            self.finished_with_files[new.id] = None


def as_granted(alloc: Allocation, status: AllocStatus) -> Allocation:
    """Replace the proposed cpus, memory nodes and devices with those that the node granted."""
    resources = {
        task: attrs.evolve(
            proposed,
            cpus=status.cpus.get(task, proposed.cpus),
            mems=status.mems.get(task, proposed.mems),
            devices=status.devices.get(task, proposed.devices),
        )
        for task, proposed in alloc.resources.items()
    }
    bound_mb = status.bound_memory_mb if status.mems else alloc.bound_memory_mb
    if (resources, bound_mb) == (alloc.resources, alloc.bound_memory_mb):
        return alloc
    return attrs.evolve(alloc, resources=resources, bound_memory_mb=bound_mb)


def _changeable_fields(alloc: AllocRecord) -> object:
    """Give the fields that the runtime is told, and that can change after placement."""
    return alloc.version, alloc.desired_status, alloc.skip_shutdown_delay, alloc.is_canary
