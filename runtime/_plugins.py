"""Finds drivers by name, and keeps their faults away from the agent."""

import difflib
import functools
import importlib.metadata
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, TypeVarTuple

import attrs
import structlog
import trio

from corelet.drivers import Driver, DriverError, Host
from corelet.model import DriverInfo

ENTRY_POINT_GROUP = "corelet.drivers"
FINGERPRINT_DEADLINE_S = 20.0

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
AnyDriver = Driver[Any, Any]

log = structlog.get_logger()


@functools.cache
def installed_drivers() -> Mapping[str, importlib.metadata.EntryPoint]:
    return {point.name: point for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


def load_driver_class(name: str) -> type[AnyDriver]:
    """Blocks while it imports."""
    installed = installed_drivers()
    if name not in installed:
        close = difflib.get_close_matches(name, installed, n=1)
        fix = f'Did you mean "{close[0]}"?' if close else f"Use {', '.join(sorted(installed))}."
        raise DriverError(f'cannot use driver "{name}": it is not installed. {fix}')
    driver_class: type[AnyDriver] = installed[name].load()
    return driver_class


async def call_driver(
    deadline_s: float, method: Callable[[*Ts], Awaitable[T]], *arguments: *Ts
) -> T:
    """Whatever goes wrong in the call comes out as a `DriverError`."""
    name = getattr(method, "__name__", "call")
    try:
        with trio.move_on_after(deadline_s):
            return await method(*arguments)
    except DriverError:
        raise
    except Exception as error:
        log.exception("a driver raised an unexpected error", call=name)
        raise DriverError(f"the driver's {name} failed: {error!r}") from error
    raise DriverError(f"the driver's {name} took over {deadline_s:.0f}s", recoverable=True)


@attrs.define(eq=False, kw_only=True)
class Plugins:
    """The agent's driver instances, each made when it is first needed."""

    _host: Host
    _configure: Callable[[str, type[AnyDriver]], Any]  # Gives a driver's plugin configuration.
    _nursery: trio.Nursery
    _drivers: dict[str, AnyDriver] = attrs.Factory(dict)

    async def get(self, name: str) -> AnyDriver:
        if name not in self._drivers:
            driver_class = await trio.to_thread.run_sync(load_driver_class, name)
            if name not in self._drivers:
                driver = driver_class(self._configure(name, driver_class), self._host)
                self._drivers[name] = driver
                self._nursery.start_soon(self._serve, name, driver)
        return self._drivers[name]

    def loaded(self) -> Mapping[str, AnyDriver]:
        return dict(self._drivers)

    async def fingerprint(self, name: str) -> DriverInfo:
        try:
            driver = await self.get(name)
            found = await call_driver(FINGERPRINT_DEADLINE_S, driver.fingerprint)
        except DriverError as error:
            return DriverInfo(detected=True, healthy=False, description=str(error))
        return DriverInfo(
            detected=found.detected,
            healthy=found.healthy,
            description=found.reason or "Healthy",
            attributes=found.attributes,
        )

    async def _serve(self, name: str, driver: AnyDriver) -> None:
        try:
            await driver.serve()
        except Exception:
            log.exception("a driver's background work failed", driver=name)
