"""Finds drivers by their entry points, and imports each when it is first needed."""

import concurrent.futures
import difflib
import functools
import importlib.metadata
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import attrs
import structlog

from corelet.drivers import DriverError, why_not_a_driver
from corelet.runtime.plugins._binaries import DriverBinary
from corelet.runtime.plugins._spec import DriverSpec

ENTRY_POINT_GROUP = "corelet.drivers"
IMPORT_DEADLINE_S = 20.0
OWN_PACKAGE = "corelet"

T = TypeVar("T")

log = structlog.get_logger()


class DaemonCall(Generic[T]):
    """Runs a driver's blocking code in a thread, which neither a caller nor the exit waits for."""

    def __init__(self, work: Callable[[], T], deadline_s: float) -> None:
        self._give_up_at = time.monotonic() + deadline_s
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        threading.Thread(target=self._run, args=[work], name="plugin", daemon=True).start()

    def wait_done(self) -> bool:
        """Wait until the deadline at most, and say whether the work has ended."""
        left_s = max(self._give_up_at - time.monotonic(), 0)
        done, _ = concurrent.futures.wait([self._future], min(left_s, threading.TIMEOUT_MAX))
        return bool(done)

    def result(self) -> T:
        return self._future.result(0)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)


@attrs.define(eq=False, kw_only=True)
class DriverEntryPoint:
    """One package's claim to a driver's name."""

    name: str
    package: str
    version: str
    refusal: str = ""  # Why it may not have the name.
    spec: DriverSpec | None = None  # Once it is imported, and found sound.
    _entry_point: importlib.metadata.EntryPoint
    _importing: DaemonCall[str | None] | None = None
    _lock: threading.Lock = attrs.Factory(threading.Lock)

    def load_spec(self) -> DriverSpec:
        """Import the driver, which blocks, and describe it. A failed import is not tried again."""
        if reason := self.refusal or self._wait_imported():
            raise DriverError(f'cannot use driver "{self.name}" from {self.package}: {reason}')
        assert self.spec is not None
        return self.spec

    def _wait_imported(self) -> str | None:
        with self._lock:
            if self._importing is None:
                deadline_s = math.inf if self.package == OWN_PACKAGE else IMPORT_DEADLINE_S
                self._importing = DaemonCall(self._import_and_check, deadline_s)
        if not self._importing.wait_done():
            return f"its import has not ended after {IMPORT_DEADLINE_S:g}s"
        return self._importing.result()

    def _import_and_check(self) -> str | None:
        try:
            found = self._entry_point.load()
            reason = why_not_a_driver(found)
            self.spec = None if reason else DriverSpec.of(self.name, found)
        except BaseException as error:
            return (
                f"importing {self._entry_point.value} failed with {error!r:.500}. "
                "Repair the package, and restart corelet"
            )
        return reason


@functools.cache
def driver_entry_points() -> tuple[DriverEntryPoint, ...]:
    """List every claim by name, with the one that counts first. This imports no driver."""
    found = sorted(
        _read_entry_points(),
        key=lambda point: (point.name, point.package != OWN_PACKAGE, point.package),
    )
    for point in found:
        others = [other.package for other in found if other.name == point.name and other != point]
        if OWN_PACKAGE in others:
            point.refusal = "a built-in driver has that name. Uninstall the package, or rename it"
        elif others and point.package != OWN_PACKAGE:
            point.refusal = f"the name is also claimed by {', '.join(others)}. Keep only one"
    return tuple(found)


DriverSource = DriverEntryPoint | DriverBinary


def driver_sources(binaries: Sequence[DriverBinary] = ()) -> tuple[DriverSource, ...]:
    """List the entry points, and then the binaries, which get only names that nothing else has."""
    sources: tuple[DriverSource, ...] = (*driver_entry_points(), *binaries)
    for binary in binaries:
        if others := [one.package for one in sources if one.name == binary.name and one != binary]:
            binary.refusal = f"the name is also claimed by {', '.join(others)}. Keep only one"
    return sources


def installed_drivers(binaries: Sequence[DriverBinary] = ()) -> Mapping[str, DriverSource]:
    return {source.name: source for source in reversed(driver_sources(binaries))}


def load_driver_spec(name: str, binaries: Sequence[DriverBinary] = ()) -> DriverSpec:
    """Describe the driver of that name. This blocks while it imports."""
    installed = installed_drivers(binaries)
    if name not in installed:
        close = difflib.get_close_matches(name, installed, n=1)
        fix = f'Did you mean "{close[0]}"?' if close else f"Use {', '.join(sorted(installed))}."
        raise DriverError(f'cannot use driver "{name}": it is not installed. {fix}')
    return installed[name].load_spec()


def _read_entry_points() -> Iterator[DriverEntryPoint]:
    """Read package by package, since `entry_points()` fails whole on one damaged file."""
    seen = set()
    for package in importlib.metadata.distributions():
        try:
            points = package.entry_points.select(group=ENTRY_POINT_GROUP)
            name = re.sub(r"[-_.]+", "-", package.name).lower() if points else ""
        except (TypeError, ValueError, KeyError) as error:
            where = package.locate_file("")
            log.warning("cannot read a package's entry points", folder=where, reason=repr(error))
            continue
        if name not in seen:  # As with imports, the first on the path hides the rest.
            seen.add(name)
            for point in points:
                yield DriverEntryPoint(
                    name=point.name, package=name, version=package.version, entry_point=point
                )
