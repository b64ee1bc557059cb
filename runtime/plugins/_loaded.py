"""The calls that the runtime makes to a driver, each with its deadline and its type of result."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from signal import Signals
from types import UnionType
from typing import Any, TypeVar

import attrs

from corelet.cgroupslib import NO_CPUS, CpuSet, Partitions, Usage
from corelet.drivers import (
    Capabilities,
    DriverError,
    ExecSession,
    ExitResult,
    Fingerprint,
    KeeperDriver,
    Started,
    TaskRun,
)
from corelet.hooks import redact
from corelet.model import Problem
from corelet.runtime.plugins._calls import call_driver, call_own
from corelet.runtime.plugins._levels import DriverLevels
from corelet.runtime.plugins._spec import AnyDriver, DriverSpec

_START_S = 300.0
_ENGINE_START_S = 1800.0  # Nomad's plugins download a task's image as part of its start.
_CALL_S = 120.0
_QUESTION_S = 20.0
_STATISTICS_S = 2.0

T = TypeVar("T")


@attrs.frozen(eq=False)
class LoadedDriver:
    """An instance of a driver, wrapped so that a fault or a hang becomes a `DriverError`.

    `Driver` says what each call means.
    """

    spec: DriverSpec
    _instance: AnyDriver
    levels: DriverLevels = attrs.field()
    _hidden: Mapping[str, str] = attrs.field(factory=dict, repr=False)

    @levels.default
    def _no_start_yet(self) -> DriverLevels:
        return DriverLevels(self.spec.capabilities)

    @classmethod
    def of(cls, name: str, instance: AnyDriver) -> "LoadedDriver":
        """Wrap an instance that does not come from an entry point."""
        return cls(DriverSpec.of(name, type(instance)), instance)

    def hiding(self, hidden: Mapping[str, str]) -> "LoadedDriver":
        """Give the same driver, with these secrets taken out of the errors of its calls."""
        return attrs.evolve(self, hidden=hidden) if hidden else self

    @property
    def capabilities(self) -> Capabilities:
        return self.spec.capabilities

    def refusals(self, task_config: Any) -> tuple[Problem, ...]:
        return self.spec.refusals(task_config, self._instance.config)

    async def serve(self) -> None:
        await self._call(math.inf, self._instance.serve)

    async def fingerprint(self) -> Fingerprint:
        return await self._call(_QUESTION_S, self._instance.fingerprint, returns=Fingerprint)

    async def why_no_cgroup(self, partitions: Partitions) -> str:
        """Say why the driver's tasks cannot have the cgroups that other tasks get, if so."""
        if not self.spec.may_refuse_cgroups:
            return ""
        sample = partitions.plan("sample", reserved=NO_CPUS, preferred=NO_CPUS)
        if sample.path:
            with contextlib.suppress(DriverError):  # The fault is reported when a task starts.
                ask = self._instance.why_no_cgroup
                return await self._call(_QUESTION_S, ask, sample, returns=str)
        return ""

    async def prepare(self, run: TaskRun[Any]) -> None:
        await self._call(math.inf, self._instance.prepare, run)

    async def start(self, run: TaskRun[Any]) -> Started:
        deadline_s = _START_S if self.capabilities.cgroup == "given" else _ENGINE_START_S
        return await self._call(deadline_s, self._instance.start, run, returns=Started)

    async def recover(self, run: TaskRun[Any]) -> Started | None:
        return await self._call(_CALL_S, self._instance.recover, run, returns=Started | None)

    async def wait(self, run: TaskRun[Any]) -> ExitResult:
        wait = self._instance.wait
        if getattr(wait, "__func__", None) is KeeperDriver.wait:  # Saves 5 kB a running task.
            return await call_own(wait, run)
        result = await self._call(math.inf, wait, run, returns=ExitResult)
        return attrs.evolve(result, message=redact(result.message, self._hidden))

    async def stop(self, run: TaskRun[Any], signal: Signals) -> None:
        await self._call(_CALL_S, self._instance.stop, run, signal)

    async def destroy(self, run: TaskRun[Any]) -> None:
        await self._call(_CALL_S, self._instance.destroy, run)

    async def signal(self, run: TaskRun[Any], signal: Signals, deadline_s: float = _CALL_S) -> None:
        await self._call(deadline_s, self._instance.signal, run, signal)

    @contextlib.asynccontextmanager
    async def exec(
        self, run: TaskRun[Any], argv: Sequence[str], *, tty: bool
    ) -> AsyncIterator[ExecSession]:
        """Open a command's session. It runs in the caller's task, which handles its faults."""
        try:
            async with self._instance.exec(run, argv, tty=tty) as session:
                yield session
        except (DriverError, BaseExceptionGroup) as error:
            self._redact(error)
            raise

    async def statistics(self, run: TaskRun[Any]) -> Usage:
        return await self._call(_STATISTICS_S, self._instance.statistics, run, returns=Usage)

    async def pin(self, run: TaskRun[Any], cpus: CpuSet) -> None:
        await self._call(_CALL_S, self._instance.pin, run, cpus)

    async def resize(self, run: TaskRun[Any]) -> None:
        await self._call(_CALL_S, self._instance.resize, run)

    async def reap(self, live_run_ids: Callable[[], frozenset[str]]) -> None:
        await self._call(_CALL_S, self._instance.reap, live_run_ids)

    async def _call(
        self,
        deadline_s: float,
        method: Callable[..., Awaitable[T]],
        *arguments: object,
        returns: type | UnionType = object,
    ) -> T:
        name = self.spec.name
        try:
            return await call_driver(deadline_s, method, *arguments, returns=returns, driver=name)
        except DriverError as error:
            self._redact(error)
            raise

    def _redact(self, error: BaseException) -> None:
        """Change a `DriverError` in place, so that it keeps its class."""
        if isinstance(error, BaseExceptionGroup):
            for inner in error.exceptions:
                self._redact(inner)
        elif isinstance(error, DriverError) and self._hidden:
            error.args = (redact(str(error), self._hidden),)
            error.__cause__, error.__suppress_context__ = None, True  # They may quote it too.
