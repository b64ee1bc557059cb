"""What `corelet plugins` shows: each installed driver, as an agent started now would find it."""

import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs
import trio

from corelet.agent._drivers import NOT_ALLOWED
from corelet.agent.config._client import ClientConfig
from corelet.drivers import Host
from corelet.drivers.keeper import open_keeper
from corelet.model import DriverInfo
from corelet.runtime import DriverSource, Plugins, driver_sources, run_event_loop


@attrs.frozen(kw_only=True)
class PluginRow:
    name: str
    package: str
    version: str
    filesystem: str | None  # None if the driver was not loaded.
    capabilities: tuple[str, ...]
    healthy: bool
    reason: str
    attributes: Mapping[str, str]


def report_plugins(config: ClientConfig, show: Callable[[Sequence[PluginRow]], None]) -> None:
    """Fingerprint each driver, and call `show` before shutting them down, which can hang."""

    found: dict[DriverSource, DriverInfo] = {}

    async def examine(plugins: Plugins, point: DriverSource) -> None:
        if point.refusal:
            found[point] = DriverInfo(detected=True, healthy=False, description=point.refusal)
        elif config.allows_driver(point.name):
            found[point] = await plugins.fingerprint(point.name)

    async def report() -> None:
        # With an id and a keeper of their own, the drivers disturb no running agent.
        with tempfile.TemporaryDirectory(prefix="corelet_plugins_") as folder:
            keeping = open_keeper(Path(folder), outlive=False)
            async with keeping as keeper, trio.open_nursery() as background:
                host = Host(agent_id=str(uuid.uuid4()), keeper=keeper, chroot_env=config.chroot_env)
                plugins = Plugins(
                    host=host,
                    settings=config.plugins,
                    binaries=config.driver_binaries,
                    nursery=background,
                )
                points = driver_sources(config.driver_binaries)
                async with trio.open_nursery() as nursery:
                    for point in points:
                        nursery.start_soon(examine, plugins, point)
                show([_row(point, found.get(point, NOT_ALLOWED)) for point in points])
                background.cancel_scope.cancel()

    run_event_loop(report)


def _row(point: DriverSource, info: DriverInfo) -> PluginRow:
    capabilities = point.spec.capabilities if point.spec else None
    return PluginRow(
        name=point.name,
        package=point.package,
        version=point.version,
        filesystem=capabilities.filesystem if capabilities else None,
        capabilities=capabilities.optional_calls if capabilities else (),
        healthy=info.healthy,
        reason="" if info.healthy else info.description,
        attributes=info.attributes,
    )
