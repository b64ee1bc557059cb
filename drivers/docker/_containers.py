"""This agent's containers, found by their runs' ids. One that has gone is never an error."""

import contextlib
from collections.abc import Mapping
from operator import methodcaller
from signal import Signals
from typing import Any

import attrs
import trio

from corelet.drivers import CpuSet
from corelet.drivers.docker._engine import (
    Engine,
    EngineError,
    NoAnswerError,
    NoEngineError,
    ignoring,
)
from corelet.drivers.docker._events import EXIT_CODE_ATTRIBUTE
from corelet.drivers.docker._request import (
    AGENT_LABEL,
    ALLOC_LABEL,
    RUN_LABEL,
    TASK_LABEL,
    container_name,
)

_BUILT_IN_NETWORKS = ("bridge", "host", "none")


@attrs.frozen(kw_only=True)
class Container:
    """What the engine says of one container when it is inspected."""

    id: str
    has_started: bool
    is_running: bool
    pid: int
    exit_code: int
    oom_killed: bool
    error: str
    cpus: CpuSet  # What the engine holds it to. Empty for any.
    address: str = ""  # On a user-defined network.
    ipv6_address: str = ""  # On any network.
    bridge_address: str = ""  # On the engine's default bridge.
    image_id: str = ""
    hides_exit_code: bool = False  # In its events, a label takes the code's place.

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
            address=_own_address(inspection),
            ipv6_address=_ipv6_address(inspection),
            bridge_address=_bridge_address(inspection),
            image_id=inspection["Image"],
            hides_exit_code=EXIT_CODE_ATTRIBUTE in (inspection["Config"]["Labels"] or {}),
        )


def _bridge_address(inspection: Mapping[str, Any]) -> str:
    networks = inspection["NetworkSettings"]["Networks"] or {}
    return str(networks.get("bridge", {}).get("IPAddress") or "")


def _own_address(inspection: Mapping[str, Any]) -> str:
    networks = inspection["NetworkSettings"]["Networks"] or {}
    # Somebody may have connected it to further networks, so the one that the job names is first.
    named = inspection["HostConfig"]["NetworkMode"]
    if named in (*_BUILT_IN_NETWORKS, "default"):
        return ""
    for name in sorted(networks, key=lambda name: name != named):
        address = networks[name].get("IPAddress") or networks[name].get("GlobalIPv6Address")
        if address and name not in _BUILT_IN_NETWORKS:
            return str(address)
    return ""


def _ipv6_address(inspection: Mapping[str, Any]) -> str:
    networks = inspection["NetworkSettings"]["Networks"] or {}
    named = inspection["HostConfig"]["NetworkMode"]
    names = sorted(networks, key=lambda name: name != named)
    return next(filter(None, (networks[name].get("GlobalIPv6Address") for name in names)), "")


@attrs.frozen(kw_only=True)
class ListedContainer:
    run_id: str
    alloc_id: str
    task_name: str
    is_running: bool
    volumes: tuple[str, ...]  # Docker's own, by name.

    @classmethod
    def from_listing(cls, entry: Mapping[str, Any]) -> "ListedContainer":
        labels = entry["Labels"]
        return cls(
            run_id=labels.get(RUN_LABEL, ""),
            alloc_id=labels.get(ALLOC_LABEL, ""),
            task_name=labels.get(TASK_LABEL, ""),
            is_running=entry["State"] in ("running", "paused", "restarting"),
            volumes=tuple(mount["Name"] for mount in entry["Mounts"] or () if mount.get("Name")),
        )


@attrs.frozen
class Containers:
    """The engine's calls on containers."""

    _engine: Engine
    _agent_id: str

    async def find(self, run_id: str) -> Container | None:
        with ignoring("gone"):
            inspection = await self._call("inspect the container", "inspect_container", run_id)
            if (inspection["Config"]["Labels"] or {}).get(AGENT_LABEL) == self._agent_id:
                return Container.from_inspection(inspection)
        return None

    async def listed(self, *, stopped_too: bool) -> list[ListedContainer]:
        filters: Any = {"label": f"{AGENT_LABEL}={self._agent_id}"}
        listed = await self._engine.call(
            "list containers", lambda client: client.containers(all=stopped_too, filters=filters)
        )
        # The name counts too: an image made from one of our containers carries its labels.
        return [
            ListedContainer.from_listing(entry)
            for entry in listed
            if f"/{container_name(entry['Labels'].get(RUN_LABEL, ''))}" in entry["Names"]
        ]

    async def create(self, run_id: str, request: Mapping[str, Any]) -> str:
        try:
            created = await self._engine.call(
                "create the container",
                methodcaller("create_container_from_config", request, container_name(run_id)),
                timeout_s=self._engine.deadlines.slow_s,
            )
        except (NoAnswerError, EngineError):
            # This call, or an earlier one, may have worked all the same.
            if container := await self.find(run_id):
                return container.id
            raise
        return str(created["Id"])

    async def start(self, run_id: str) -> None:
        """Start a container. A `NoEngineError` means that the engine was never asked."""
        try:
            await self._call("start the container", "start", run_id, is_slow=True)
        except NoEngineError:
            raise
        except NoAnswerError:
            with contextlib.suppress(NoAnswerError):
                container = await self._engine.retry_while_away(lambda: self.find(run_id))
                if container and container.has_started:
                    return
            raise

    async def signal(self, run_id: str, signal: Signals | str) -> bool:
        """Send a signal, and say whether the container ran. Text is as in `SIGRTMIN+3`."""
        name, value = (signal, signal) if isinstance(signal, str) else (signal.name, signal.value)
        with ignoring("gone", "conflict"):
            await self._call(f"send {name} to the container", "kill", run_id, signal=value)
            return True
        return False

    async def send_default_stop_signal(self, run_id: str) -> None:
        """Send the image's `STOPSIGNAL`, or else SIGTERM.

        The container's own setting will not do: it may be a `kill_signal` that the job has dropped.
        """
        container = await self.find(run_id)
        if not (container and container.is_running):
            return
        with ignoring("invalid", "gone"):
            image = await self._engine.call(
                "inspect the container's image", methodcaller("inspect_image", container.image_id)
            )
            if named := (image.get("Config") or {}).get("StopSignal"):
                await self.signal(run_id, str(named))
                return
        await self.signal(run_id, Signals.SIGTERM)

    async def stop(self, run_id: str, *, grace_s: int) -> None:
        """Have the engine send its stop signal, and SIGKILL after `grace_s`, even if we exit."""
        with ignoring("unchanged", "gone"):
            stream = (
                await self._engine.open(  # Through the SDK it would hold one of the few threads.
                    "stop the container",
                    "POST",
                    f"/containers/{container_name(run_id)}/stop",
                    query={"t": grace_s},
                    timeout_s=grace_s + self._engine.deadlines.quick_s,
                )
            )
            await trio.aclose_forcefully(stream)

    async def pin(self, run_id: str, cpus: CpuSet) -> None:
        """Move a container to `cpus`. One that is not there yet is moved once it is made."""
        try:
            with ignoring("gone"):
                action = f"move the container to cpus {cpus}"
                await self._call(action, "update_container", run_id, cpuset_cpus=str(cpus))
        except EngineError:
            container = await self.find(run_id)
            if container and (container.is_running or not container.has_started):
                raise

    async def resize(self, run_id: str, fields: Mapping[str, Any]) -> None:
        with ignoring("gone"):
            await self._call("resize the container", "update_container", run_id, **fields)

    async def memory_in_use(self, run_id: str) -> int:
        """The bytes that the kernel cannot take back, in the words of either cgroup version."""
        reply = await self._call("measure the container", "stats", run_id, stream=False)
        memory = reply.get("memory_stats") or {}
        counters = memory.get("stats") or {}
        cache = sum(counters.get(name, 0) for name in ("active_file", "inactive_file"))
        return int(memory.get("usage", 0) - cache)

    async def remove(self, run_id: str, *, force: bool = True) -> None:
        """Remove a container. With `force`, also one that runs, and its anonymous volumes."""
        with ignoring("gone", "conflict"):  # It runs, or a removal is already under way.
            action = "remove the container"
            await self._call(action, "remove_container", run_id, is_slow=True, v=force, force=force)

    async def _call(
        self, action: str, method: str, run_id: str, *, is_slow: bool = False, **options: object
    ) -> Any:
        """Call the SDK's method of that name on a run's container."""
        timeout_s = self._engine.deadlines.slow_s if is_slow else None
        request = methodcaller(method, container_name(run_id), **options)
        return await self._engine.call(action, request, timeout_s=timeout_s)
