"""Follows one check that Consul has: records its status, and applies its `check_restart`.

Only a failure that the check itself found counts. Consul also says "critical" of a check that it
has not run yet, as after its own restart, and of a script's result that lapsed while no agent ran.
"""

import contextlib
import math
import time
from collections.abc import Awaitable, Callable

import attrs
import trio

from corelet.consul import ConsulError
from corelet.hooks._interface import AllocControl
from corelet.hooks.consul._monitor import Observed, Watch
from corelet.hooks.services._check_results import (
    STATUSES,
    CheckResult,
    CheckResults,
    DeclaredCheck,
)
from corelet.hooks.services._scripts import ScriptResult
from corelet.hooks.services._verdicts import report_failure, restart_tasks

_RESEND_S = 0.5


def result_of(observed: Observed, script: ScriptResult | None, *, is_script: bool) -> CheckResult:
    status = STATUSES.get(observed.status)
    if status is None:
        return CheckResult(output=observed.why or "Consul gives it no known status")
    is_scripts = script is not None and script.status == observed.status
    is_found = is_scripts if is_script else observed.has_run
    if status == "failure" and not is_found:
        return CheckResult()
    output = script.cause if script and is_scripts else f"Consul reports it as {observed.status}"
    return CheckResult(status=status, output=output, time_s=int(time.time()))


@attrs.define(eq=False)
class Follower:
    _declared: DeclaredCheck
    _control: AllocControl
    _results: CheckResults
    _watch: Watch
    _script: ScriptResult | None = None  # Its latest result.

    async def follow(self) -> None:
        declared, control, check = self._declared, self._control, self._declared.check
        alloc_id, interval_s = control.setup.alloc.id, check.interval_ns / 1e9
        limit = check.check_restart.limit if check.check_restart else 0
        grace_s = check.check_restart.grace_ns / 1e9 if check.check_restart else 0
        counts_from, failing_since = trio.current_time() + grace_s, math.inf
        is_reported = self._results.latest(alloc_id, declared.id).status == "failure"
        has_passed = False
        await self._watch.changes.wait_until(lambda: self._watch.observed)
        while observed := self._watch.observed:
            result = result_of(observed, self._script, is_script=check.type == "script")
            self._results.record(alloc_id, declared.id, result)
            now = trio.current_time()
            if declared.is_failing(result):
                failing_since = min(failing_since, max(now, counts_from))
            else:
                failing_since = math.inf
            if result.status == "success":
                is_reported, has_passed = False, True
            restart_at = failing_since + interval_s * (limit - 1) if limit else math.inf
            # A first failure may be only that the task is not listening yet.
            report_at = failing_since + (0 if has_passed else interval_s * 2)
            if now >= restart_at:
                restart_tasks(declared, result, control)
                is_reported, restart_at = True, now + interval_s
            elif now >= report_at and not is_reported:
                report_failure(declared, result, control)
                is_reported = True
            with trio.move_on_at(min(restart_at, math.inf if is_reported else report_at)):
                await self._watch.changes.wait()

    async def run_scripts(
        self,
        run: Callable[[], Awaitable[ScriptResult]],
        send: Callable[[ScriptResult], Awaitable[None]],
    ) -> None:
        while True:
            next_at = trio.current_time() + self._declared.check.interval_ns / 1e9
            self._script = script = await run()
            self._watch.changes.announce()
            while True:
                # Once Consul has lost the check, or before it has it, the result is sent again.
                with contextlib.suppress(ConsulError):
                    await send(script)
                with trio.move_on_at(next_at):
                    await trio.sleep(_RESEND_S)
                    await self._watch.changes.wait_until(self._consul_is_behind)
                if trio.current_time() >= next_at:
                    break

    def _consul_is_behind(self) -> bool:
        observed, script = self._watch.observed, self._script
        return bool(observed and script and observed.status not in ("", script.status))
