"""Holds the cores of all an allocation's tasks, from before the first starts until it is over."""

from collections.abc import Callable
from typing import Protocol

import attrs

from corelet.cgroupslib import Ask, CgroupError, Holding
from corelet.hooks._interface import AllocHook, AllocSetup, HookError
from corelet.model import EventType


class CoreGrants(Protocol):
    async def grant(self, ask: Ask, on_wait: Callable[[str], None]) -> Holding: ...

    async def release(self, alloc_id: str) -> None: ...


@attrs.frozen
class CpuPartitions(AllocHook):
    cores: CoreGrants

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        resources = setup.alloc.resources
        ask = Ask(
            alloc_id=setup.alloc.id,
            label=setup.alloc.name,
            cores={task: wants.cores for task, wants in resources.items() if wants.cores},
            has_shared=not all(wants.cores for wants in resources.values()),
            proposed={task: wants.cpus for task, wants in resources.items() if wants.cpus},
        )
        try:
            holding = await self.cores.grant(
                ask, lambda why: setup.emit(EventType.SETUP, f"Waiting for cpus: {why}")
            )
        except CgroupError as error:
            raise HookError(str(error)) from error
        return attrs.evolve(setup, cpus=holding.cpus)

    async def postrun(self, setup: AllocSetup) -> None:
        await self.cores.release(setup.alloc.id)
