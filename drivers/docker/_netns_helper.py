"""Puts a container in its allocation's network namespace.

An engine joins a container only to the namespace that another container's first process is in.
So a *network helper* container starts first: the host's `nsenter`, on an empty image, inside the
run's own cgroup. It is killed as soon as the task has started.
"""

import contextlib
import io
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from operator import methodcaller
from signal import Signals

import attrs
import trio

from corelet.drivers import DriverError, NetworkNamespace
from corelet.drivers.docker._config import DockerRun
from corelet.drivers.docker._containers import Containers
from corelet.drivers.docker._engine import Engine, ignoring
from corelet.drivers.docker._request import (
    AGENT_LABEL,
    NETNS_HELPER_SUFFIX,
    RUN_LABEL,
    Json,
    name_resolution,
)

IMAGE = "corelet-empty:1"

_HOST_PROGRAMS = ("/bin", "/lib", "/lib64", "/usr")
_LIFETIME_S = 600  # Past the deadline of a start, so it matters only if the agent is killed.
_ENTRY_DEADLINE_S = 30
_POLL_S = 0.005  # The kernel sends no event when a process changes its namespace.


@attrs.frozen
class NetnsHelpers:
    _engine: Engine
    _containers: Containers
    _agent_id: str
    _importing: trio.Lock = attrs.field(factory=trio.Lock, init=False)

    @contextlib.asynccontextmanager
    async def running(
        self, run: DockerRun, create: Callable[[str, Json], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Run a helper during the block, if the run needs one. `create` confines what it makes."""
        if run.network is None:
            yield
            return
        helper_id = run.id + NETNS_HELPER_SUFFIX
        await self._make_image()
        await create(helper_id, await trio.to_thread.run_sync(self._request, run, run.network))
        await self._containers.start(helper_id)
        await self._wait_inside(helper_id, run.network)
        yield
        await self.kill(run)

    async def kill(self, run: DockerRun) -> None:
        """Kill the helper. Its container stays, because it holds the task's /etc/hosts."""
        if run.network:
            with contextlib.suppress(DriverError):  # It only sleeps, and `remove` ends it too.
                await self._containers.signal(run.id + NETNS_HELPER_SUFFIX, Signals.SIGKILL)

    async def remove(self, run: DockerRun) -> None:
        if run.network:
            await self._containers.remove(run.id + NETNS_HELPER_SUFFIX)

    async def _make_image(self) -> None:
        import tarfile  # Few jobs need it.

        action = f"make the image {IMAGE}"
        async with self._importing:
            with ignoring("gone"):
                await self._engine.call(action, methodcaller("inspect_image", IMAGE))
                return
            archive = io.BytesIO()
            tarfile.TarFile(fileobj=archive, mode="w").close()
            make = methodcaller("import_image_from_data", archive.getvalue(), *IMAGE.split(":"))
            await self._engine.call(action, make)

    def _request(self, run: DockerRun, network: NetworkNamespace) -> Json:
        nsenter, sleep = (shutil.which(name, path=os.defpath) for name in ("nsenter", "sleep"))
        if not (nsenter and sleep):
            raise DriverError(
                "cannot join the container to the group's network: this host lacks nsenter or "
                "sleep. Install util-linux and coreutils."
            )
        binds = {path: path for path in _HOST_PROGRAMS if os.path.exists(path)}
        binds[str(network.path)] = "/netns"
        hostname = run.config.hostname or network.hostname or run.alloc_id[:8]
        settings = name_resolution(run.config)
        settings["ExtraHosts"] = [*settings["ExtraHosts"], f"{hostname}:{network.address}"]
        return {
            "Image": IMAGE,
            "Entrypoint": [nsenter, "--net=/netns", sleep, str(_LIFETIME_S)],
            "Hostname": hostname,  # The task's container takes its name and hosts from this one.
            "StopSignal": "SIGKILL",
            "Labels": {AGENT_LABEL: self._agent_id, RUN_LABEL: run.id + NETNS_HELPER_SUFFIX},
            "HostConfig": {
                **settings,
                "NetworkMode": "none",
                "CapDrop": ["ALL"],
                "CapAdd": ["SYS_ADMIN"],
                "UsernsMode": "host",
                "SecurityOpt": ["label=disable"],
                "Init": False,
                "LogConfig": {"Type": "none"},
                "Mounts": [
                    {"Type": "bind", "Source": source, "Target": target, "ReadOnly": True}
                    for source, target in binds.items()
                ],
            },
        }

    async def _wait_inside(self, helper_id: str, network: NetworkNamespace) -> None:
        helper = await self._containers.find(helper_id)
        with trio.move_on_after(_ENTRY_DEADLINE_S), contextlib.suppress(OSError):
            while helper and helper.is_running:
                if await trio.Path(f"/proc/{helper.pid}/ns/net").samefile(network.path):
                    return
                await trio.sleep(_POLL_S)
        raise DriverError(
            "cannot join the container to the group's network: the engine could not enter "
            f"{network.path}. It must run as root, and see the agent's mounts and processes."
        )
