"""This agent's containers, found by their runs' ids. One that has gone is never an error."""

import contextlib
from collections.abc import Mapping
from operator import methodcaller
from signal import Signals
from typing import Any

import attrs

from corelet.drivers import CpuSet
from corelet.drivers.docker._engine import (
    Engine,
    NoAnswerError,
    NoEngineError,
    RefusedError,
    unless_refused,
)
from corelet.drivers.docker._request import AGENT_LABEL, RUN_LABEL, container_name

_GONE, _CONFLICT = 404, 409


@attrs.frozen(kw_only=True)
class Container:
    id: str
    has_started: bool
    is_running: bool
    pid: int
    exit_code: int
    oom_killed: bool
    error: str
    cpus: CpuSet  # What the engine holds it to. Empty for any.

    @classmethod
    def from_inspection(cls, inspection: Mapping[str, Any]) -> "Container":
        state = inspection["State"]
        return cls(
            id=inspection["Id"],
            has_started=not state["StartedAt"].startswith("0001-"),
            is_running=state["Running"],
            pid=state["Pid"],
            exit_code=state["ExitCode"],
            oom_killed=state["OOMKilled"],
            error=state["Error"],
            cpus=CpuSet.parse(inspection["HostConfig"]["CpusetCpus"]),
        )


@attrs.frozen
class Containers:
    _engine: Engine
    _agent_id: str

    async def find(self, run_id: str) -> Container | None:
        with unless_refused(_GONE):
            inspection = await self._engine.call(
                "inspect the container",
                lambda client: client.inspect_container(container_name(run_id)),
            )
            if (inspection["Config"]["Labels"] or {}).get(AGENT_LABEL) == self._agent_id:
                return Container.from_inspection(inspection)
        return None

    async def run_ids(self, *, stopped_too: bool) -> list[str]:
        filters: Any = {"label": f"{AGENT_LABEL}={self._agent_id}"}
        listed = await self._engine.call(
            "list containers", lambda client: client.containers(all=stopped_too, filters=filters)
        )
        # The name counts too: an image made from one of our containers carries its labels.
        return [
            run_id
            for entry in listed
            if f"/{container_name(run_id := entry['Labels'].get(RUN_LABEL, ''))}" in entry["Names"]
        ]

    async def create(self, run_id: str, request: Mapping[str, Any]) -> str:
        try:
            created = await self._engine.call(
                "create the container",
                methodcaller("create_container_from_config", request, container_name(run_id)),
                timeout_s=self._engine.deadlines.slow_s,
            )
        except (NoAnswerError, RefusedError):
            # This call, or an earlier one, may have worked all the same.
            if container := await self.find(run_id):
                return container.id
            raise
        return str(created["Id"])

    async def start(self, run_id: str) -> None:
        """A `NoEngineError` means that the engine was never asked."""
        try:
            await self._engine.call(
                "start the container",
                lambda client: client.start(container_name(run_id)),
                timeout_s=self._engine.deadlines.slow_s,
            )
        except NoEngineError:
            raise
        except NoAnswerError:
            with contextlib.suppress(NoAnswerError):
                container = await self._engine.outlast_restart(lambda: self.find(run_id))
                if container and container.has_started:
                    return
            raise

    async def signal(self, run_id: str, signal: Signals) -> bool:
        """Whether it was running."""
        with unless_refused(_GONE, _CONFLICT):
            await self._engine.call(
                f"send {signal.name} to the container",
                lambda client: client.kill(container_name(run_id), signal.value),
            )
            return True
        return False

    async def pin(self, run_id: str, cpus: CpuSet) -> None:
        """A container that is not there yet is for its maker to move."""
        try:
            with unless_refused(_GONE):
                await self._engine.call(
                    f"move the container to cpus {cpus}",
                    lambda client: client.update_container(
                        container_name(run_id), cpuset_cpus=str(cpus)
                    ),
                )
        except RefusedError:
            container = await self.find(run_id)
            if container and (container.is_running or not container.has_started):
                raise

    async def remove(self, run_id: str) -> None:
        with unless_refused(_GONE, _CONFLICT):  # A conflict is a removal already under way.
            await self._engine.call(
                "remove the container",
                lambda client: client.remove_container(container_name(run_id), v=True, force=True),
                timeout_s=self._engine.deadlines.slow_s,
            )
