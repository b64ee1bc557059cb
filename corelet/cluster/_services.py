"""Keeps the servers' catalogue in step with what this node's allocations publish."""

from collections.abc import Sequence

import attrs
import trio

from corelet.cluster._membership import Membership
from corelet.cluster._waiting import CALL_ERRORS, Bell, Retries
from corelet.cluster.link import RpcError
from corelet.model import Registration
from corelet.runtime import Store

MOST_IN_A_BATCH = 100
_KIND = "cluster-service"


@attrs.frozen
class _Published:
    registration: Registration
    owner: str
    is_withdrawn: bool = False  # Kept until the servers have deleted it, whatever agent tells them.


class Services:
    def __init__(self, membership: Membership, store: Store) -> None:
        self._membership, self._store = membership, store
        self._published: dict[str, _Published] = {}
        self._by_owner: dict[str, set[str]] = {}
        self._unsent: set[str] = set()
        self._bell = Bell()

    async def restore(self) -> None:
        self._published = await self._store.load(_KIND, _Published)
        for id_, one in self._published.items():
            self._by_owner.setdefault(one.owner, set()).add(id_)

    def publish(self, alloc_id: str, task: str, services: Sequence[Registration]) -> None:
        owner, ids = f"{alloc_id}/{task}", {one.id for one in services}
        for id_ in (self._by_owner.pop(owner, set()) - ids) & self._published.keys():
            self._put(attrs.evolve(self._published[id_], is_withdrawn=True))
        for one in services:
            self._by_owner[owner] = ids
            self._put(_Published(one, owner))

    async def serve(self) -> None:
        returns = await self._membership.wait_return()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_sending)
            while True:  # The servers drop the services of a node that is down.
                self._unsent |= self._published.keys()
                self._bell.ring()
                returns = await self._membership.wait_return(after=returns)

    def _put(self, published: _Published) -> None:
        id_ = published.registration.id
        if self._published.get(id_) != published:
            self._published[id_] = published
            self._store.stage(_KIND, id_, published)
            self._unsent.add(id_)
            self._bell.ring()

    async def _keep_sending(self) -> None:
        retries = Retries(longest_s=5.0)
        while True:
            while not self._unsent:
                await self._bell.wait()
            ids, self._unsent = self._unsent & self._published.keys(), set()
            try:
                await self._send([self._published[id_] for id_ in sorted(ids)])
            except CALL_ERRORS as error:
                self._unsent |= ids
                await retries.failed(error)
            else:
                retries.succeeded()

    async def _send(self, changed: Sequence[_Published]) -> None:
        for one in changed:
            if one.is_withdrawn:
                await self._delete(one)
        wires = [one.registration.to_wire() for one in changed if not one.is_withdrawn]
        for start in range(0, len(wires), MOST_IN_A_BATCH):
            some = wires[start : start + MOST_IN_A_BATCH]
            await self._membership.call("ServiceRegistration.Upsert", {"Services": some})

    async def _delete(self, published: _Published) -> None:
        id_, namespace = published.registration.id, published.registration.namespace
        try:
            await self._membership.call(
                "ServiceRegistration.DeleteByID", {"ID": id_, "Namespace": namespace}
            )
        except RpcError as error:
            if "service registration not found" not in error.text:
                raise
        if self._published.get(id_) is published:
            del self._published[id_]
            self._store.stage(_KIND, id_, None)
