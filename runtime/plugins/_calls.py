"""Calls a driver's code, and turns its faults and hangs into `DriverError`.

This is the one exception to the rule that every task lives in a nursery. A driver's coroutine runs
in a trio system task, because a nursery would wait for ever on a call that ignores cancellation.
Such a call is *abandoned*: it runs on, while its caller fails the task or the agent exits.
"""

import contextlib
import contextvars
import functools
import os
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from types import UnionType
from typing import Any, TypeVar, TypeVarTuple

import attrs
import outcome
import structlog
import trio

from corelet.descriptors import why_out_of_descriptors
from corelet.drivers import DriverError
from corelet.errors import first_error
from corelet.runtime.plugins._stalls import StallWatch

CANCEL_GRACE_S = 5.0
# Of one method. Each may hold one of trio's 40 threads, which retries would soon use up.
MAX_ABANDONED = 2
_EXIT_GRACE_S = 2.0
# No cleaning up takes this many steps. A call that does is catching `Cancelled` in a loop.
_MAX_CANCELLED_STEPS = 10_000

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

log = structlog.get_logger()


class DriverTimeoutError(DriverError):
    """A call did not return in time."""


@attrs.define(eq=False)
class _Call:
    driver: str
    what: str
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    inner_scope: trio.CancelScope = attrs.Factory(trio.CancelScope)  # Shielded if the call spins.
    cancelled_steps: int = 0
    result: outcome.Outcome[Any] | None = None  # None if it was cancelled.
    ended: trio.Event = attrs.Factory(trio.Event)

    @property
    def name(self) -> str:
        return f"{self.driver}.{self.what}"

    async def run(self, work: Callable[[], Awaitable[Any]]) -> None:
        try:
            with self.scope, self.inner_scope:
                self.result = outcome.Value(await work())
        except BaseException as error:
            self.result = outcome.Error(_as_driver_error(error, self.what))
        _abandoned.discard(self)
        self.ended.set()

    async def cancel(self) -> None:
        self.scope.cancel()
        with trio.CancelScope(shield=True, relative_deadline=CANCEL_GRACE_S):
            await self.ended.wait()
        if not self.ended.is_set():
            _abandoned.add(self)
            log.warning("a driver ignores cancellation", driver=self.driver, call=self.what)


class _StepInstrument(trio.abc.Instrument):
    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if call := task.context.get(_current_call):
            _stalls.enter(call.driver, call.what)
            call.cancelled_steps += call.scope.cancel_called
            if call.cancelled_steps == _MAX_CANCELLED_STEPS:
                call.inner_scope.shield = True  # Or it would spin for as long as the agent runs.

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        _stalls.leave()


_current_call = contextvars.ContextVar[_Call]("driver call")
_abandoned: set[_Call] = set()
_stalls = StallWatch()
_instrument = _StepInstrument()


async def call_driver(
    deadline_s: float,
    method: Callable[[*Ts], Awaitable[T]],
    *arguments: *Ts,
    driver: str,
    returns: type | UnionType = object,
) -> T:
    """Call a method of the named driver. Whatever goes wrong comes out as a `DriverError`."""
    call = _Call(driver, getattr(method, "__name__", "call"))
    if sum(earlier.name == call.name for earlier in _abandoned) >= MAX_ABANDONED:
        message = f"the driver's {call.what} has not returned from earlier calls"
        raise DriverTimeoutError(message, recoverable=True)
    context = contextvars.copy_context()
    context.run(_current_call.set, call)  # Tasks that the driver starts inherit it.
    await trio.lowlevel.checkpoint_if_cancelled()
    trio.lowlevel.add_instrument(_instrument)
    work = functools.partial(method, *arguments)
    trio.lowlevel.spawn_system_task(call.run, work, name=call.name, context=context)
    try:
        with trio.move_on_after(deadline_s):
            await call.ended.wait()
    finally:
        is_late = not call.ended.is_set()
        if is_late:
            await call.cancel()
    if is_late or call.result is None:
        message = f"the driver's {call.what} took over {deadline_s:.0f}s"
        raise DriverTimeoutError(message, recoverable=True)
    value: T = call.result.unwrap()
    expect(value, returns, call.what)
    return value


async def call_own(method: Callable[[*Ts], Awaitable[T]], *arguments: *Ts) -> T:
    """Call a method that is corelet's own. It heeds cancellation, so it needs no task."""
    try:
        return await method(*arguments)
    except Exception as error:
        raise _as_driver_error(error, method.__name__) from None


def expect(value: object, kind: type | UnionType, what: str) -> None:
    if not isinstance(value, kind):
        wanted = getattr(kind, "__name__", None) or str(kind).rpartition(".")[2]
        raise DriverError(f"the driver's {what} returned {value!r:.80}, not {wanted}")


@contextlib.contextmanager
def contained(driver: str, what: str, *let_through: type[Exception]) -> Iterator[None]:
    """Turn the faults of a driver's plain function into `DriverError`. It has no deadline."""
    is_on_loop = trio.lowlevel.in_trio_task()
    if is_on_loop:
        _stalls.enter(driver, what)
    try:
        yield
    except let_through:
        raise
    except (Exception, SystemExit) as error:
        raise _as_driver_error(error, what) from None
    finally:
        if is_on_loop:
            _stalls.leave()


def run_event_loop(main: Callable[[], Awaitable[int | None]]) -> int:
    """Run `main` for its exit status. End the process if an abandoned call holds up the end."""
    status = [1]
    last_resort = threading.Timer(_EXIT_GRACE_S, lambda: os._exit(status[0]))

    async def run() -> int:
        try:
            status[0] = await main() or 0
        except Exception:
            if _abandoned:
                log.exception("cannot go on")
            raise
        finally:
            if _abandoned:
                last_resort.start()
        return status[0]

    try:
        return trio.run(run)
    finally:
        last_resort.cancel()


def _as_driver_error(error: BaseException, what: str) -> DriverError:
    error = first_error(error)
    if isinstance(error, DriverError):
        return error
    if why := why_out_of_descriptors(error):
        return DriverError(f"cannot carry out the driver's {what}: {why}", recoverable=True)
    innermost = traceback.extract_tb(error.__traceback__)[-1:]
    where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in innermost)
    return DriverError(f"the driver's {what} failed with {error!r:.500}{where}")
