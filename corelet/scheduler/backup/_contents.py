"""What a snapshot holds. Nothing in it is about one host's runs, cpus or identity."""

from collections.abc import Mapping
from typing import Any

import attrs

from corelet.model import ClientStatus, Job
from corelet.scheduler.state._node_records import NodePool
from corelet.scheduler.state._records import JobVersion, Namespace, Reschedule, ScalingEvent
from corelet.scheduler.state._state import JobView, State


@attrs.frozen(kw_only=True)
class FinishedSlot:
    """The proof that one copy of a batch job's group has run."""

    version: int
    group: str
    index: int
    status: ClientStatus
    ended_at_ns: int
    reschedules: tuple[Reschedule, ...] = ()


@attrs.frozen(kw_only=True)
class SavedJob:
    versions: tuple[JobVersion, ...]  # The current one is last.
    finished: tuple[FinishedSlot, ...] = ()
    is_dead: bool = False
    idempotency_token: str = ""
    scaling_events: tuple[ScalingEvent, ...] = ()

    @property
    def job(self) -> Job:
        return self.versions[-1].job


@attrs.frozen(kw_only=True)
class Contents:
    namespaces: tuple[Namespace, ...]
    node_pools: tuple[NodePool, ...]
    jobs: tuple[SavedJob, ...]
    # The other parts' records, such as variables, as plain data by kind and key.
    records: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict, repr=False)


def contents_of(state: State) -> Contents:
    return Contents(
        namespaces=tuple(state.namespaces.values()),
        node_pools=tuple(state.node_pools.values()),
        jobs=tuple(_saved(state, view) for view in state.list_jobs()),
    )


def _saved(state: State, view: JobView) -> SavedJob:
    record = view.record
    finished = (
        FinishedSlot(
            version=alloc.version,
            group=alloc.group,
            index=alloc.index,
            status=alloc.status.client_status,
            ended_at_ns=alloc.ended_at_ns,
            reschedules=alloc.reschedules,
        )
        for alloc in (state.allocs.of(record.uid) if view.version.job.is_batch else ())
        if alloc.holds_slot and not alloc.is_live
    )
    return SavedJob(
        versions=tuple(sorted(state.versions.of(record.uid), key=lambda old: old.number)),
        finished=tuple(finished),
        is_dead=record.status == "dead",
        idempotency_token=record.idempotency_token,
        scaling_events=record.scaling_events,
    )
