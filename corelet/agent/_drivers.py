"""Keeps each driver's fingerprint up to date, and has drivers remove what no task owns."""

import functools
import math
from collections.abc import Callable, Iterable

import attrs
import structlog
import trio

from corelet.agent._wiring import Runtime
from corelet.agent.config._client import DRIVER_NOT_ALLOWED
from corelet.concurrency import keep_running
from corelet.drivers import DriverError
from corelet.model import NO_CGROUP_ATTRIBUTE, DriverInfo, Node
from corelet.runtime import Client, installed_drivers

HEALTHY_EVERY_S = 15.0
UNHEALTHY_EVERY_S = 5.0
REAP_EVERY_S = 60.0
NOT_ALLOWED = DriverInfo(
    detected=False,
    healthy=False,
    description=DRIVER_NOT_ALLOWED,
)

log = structlog.get_logger()


async def fingerprint_driver(runtime: Runtime, name: str) -> DriverInfo:
    """Ask a driver for its health, and record the answer in the node."""
    plugins, partitions = runtime.plugins, runtime.context.cores.partitions
    info = await plugins.fingerprint(name) if runtime.config.allows_driver(name) else NOT_ALLOWED
    if info.healthy:
        driver = await plugins.load(name)
        level, why = driver.levels.limit.level, driver.levels.limit.why
        if no_cgroup := await driver.why_no_cgroup(partitions):
            level, why = "affinity", no_cgroup
        if why:
            level = "affinity" if partitions.level == "affinity" else level
            weaker = {"isolation": level, NO_CGROUP_ATTRIBUTE: why}
            info = attrs.evolve(info, attributes={**info.attributes, **weaker})
    runtime.local_node.set_driver(name, info)
    return info


async def fingerprint_drivers(runtime: Runtime, names: Iterable[str]) -> None:
    async with trio.open_nursery() as nursery:
        for name in names:
            nursery.start_soon(fingerprint_driver, runtime, name)


async def watch_drivers(
    runtime: Runtime, client: Client, on_change: Callable[[Node], None]
) -> None:
    """Fingerprint and reap each driver, in a task of its own so that a hang holds up no other."""

    async def watch(name: str, nursery: trio.Nursery) -> None:
        known, reap_at = None, -math.inf
        while True:
            info = await fingerprint_driver(runtime, name)
            if info != known:
                known, reap_at = info, -math.inf
                _log_health(name, info)
                on_change(runtime.node)
            if info.healthy and trio.current_time() >= reap_at:
                reap_at = trio.current_time() + REAP_EVERY_S
                nursery.start_soon(_reap, runtime, client, name)
            await trio.sleep(HEALTHY_EVERY_S if info.healthy else UNHEALTHY_EVERY_S)

    async with trio.open_nursery() as nursery:
        for name in installed_drivers(runtime.config.driver_binaries):
            service = functools.partial(watch, name, nursery)
            nursery.start_soon(keep_running, f"the watch on driver {name}", service)


async def _reap(runtime: Runtime, client: Client, name: str) -> None:
    await client.wait_restored()
    try:
        driver = await runtime.plugins.load(name)
        await driver.reap(client.live_run_ids)
    except DriverError as error:
        log.warning("cannot remove what ended tasks left", driver=name, reason=str(error))
    except Exception:
        log.exception("a fault while removing what ended tasks left", driver=name)


def _log_health(name: str, info: DriverInfo) -> None:
    if why := info.attributes.get(NO_CGROUP_ATTRIBUTE):
        level = info.attributes.get("isolation")
        say = log.warning if level == "affinity" else log.info
        say(f"driver is healthy, at isolation level {level}", driver=name, reason=why)
    elif info.healthy:
        log.info("driver is healthy", driver=name)
    elif info.detected:
        log.warning("driver is unhealthy", driver=name, reason=info.description)
    else:
        log.info("driver is not available", driver=name, reason=info.description)
