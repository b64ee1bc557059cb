"""Makes the agent's driver instances, runs their background work, and asks for their health."""

import math
from collections.abc import Sequence
from urllib.parse import quote

import attrs
import structlog
import trio

from corelet.concurrency import Backoff
from corelet.drivers import DriverError, Host
from corelet.model import DriverInfo
from corelet.runtime.plugins._binaries import DriverBinary
from corelet.runtime.plugins._discovery import load_driver_spec
from corelet.runtime.plugins._loaded import LoadedDriver
from corelet.runtime.plugins._spec import PluginSettings

_SERVE_AGAIN = Backoff(first_s=5, most_s=5)
_UNHEALTHY_AFTER_FAULT_S = 30.0  # After a fault in a driver's `serve`.

log = structlog.get_logger()


def _with_own_folder(host: Host, driver: str) -> Host:
    if host.state_dir is None:
        return host
    try:
        (folder := host.state_dir / quote(driver, safe="")).mkdir(parents=True, exist_ok=True)
    except OSError as error:  # A full disk must not keep running tasks from being adopted.
        log.warning(f"cannot make a folder for a driver's state: {error}", driver=driver)
        return attrs.evolve(host, state_dir=None)
    return attrs.evolve(host, state_dir=folder)


@attrs.define(eq=False, kw_only=True)
class Plugins:
    """The agent's drivers. Each is made when it is first needed, or tried again the next time."""

    _host: Host
    _settings: PluginSettings
    _binaries: Sequence[DriverBinary] = ()
    _nursery: trio.Nursery
    _drivers: dict[str, LoadedDriver] = attrs.Factory(dict)
    _serve_failures: dict[str, tuple[float, str]] = attrs.Factory(dict)  # When, and how.

    async def load(self, name: str) -> LoadedDriver:
        if name not in self._drivers:
            spec = await trio.to_thread.run_sync(
                load_driver_spec, name, self._binaries, abandon_on_cancel=True
            )
            host = await trio.to_thread.run_sync(_with_own_folder, self._host, name)
            if name not in self._drivers:
                instance = spec.create(spec.plugin_config_in(self._settings), host)
                self._drivers[name] = LoadedDriver(spec, instance)
                self._nursery.start_soon(self._serve, name)
        return self._drivers[name]

    async def fingerprint(self, name: str) -> DriverInfo:
        try:
            found = await (await self.load(name)).fingerprint()
        except DriverError as error:
            return DriverInfo(detected=True, healthy=False, description=str(error))
        failed_at, failure = self._serve_failures.get(name, (-math.inf, ""))
        if trio.current_time() < failed_at + _UNHEALTHY_AFTER_FAULT_S:
            found = attrs.evolve(found, healthy=False, reason=failure, cause=None)
        return DriverInfo(
            detected=found.detected,
            healthy=found.healthy,
            description=found.reason or ("Healthy" if found.healthy else "it gives no reason"),
            cause=found.cause,
            attributes=dict(found.attributes),
        )

    async def _serve(self, name: str) -> None:
        async for _ in _SERVE_AGAIN.tries():
            try:
                await self._drivers[name].serve()
                return
            except DriverError as error:
                if self._serve_failures.get(name, (0, ""))[1] != str(error):
                    log.error("a driver's background work failed", driver=name, reason=str(error))
                self._serve_failures[name] = trio.current_time(), str(error)
