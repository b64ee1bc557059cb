"""Runs an allocation's checks, and restarts the tasks that keep failing them.

A check runs while the task that it judges does, or for the whole group while a main task does.
It begins afresh, with its `grace`, whenever such a task starts. Consul runs the checks of the
services that it has, so those are run here only while `corelet_register` holds the service back.
"""

import collections
import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

import attrs
import structlog
import trio

from corelet.hooks._interface import AllocControl, AllocHook, AllocSetup
from corelet.hooks.environment._variables import filler_for
from corelet.hooks.services._addresses import Addresses
from corelet.hooks.services._check_requests import filled_check
from corelet.hooks.services._check_results import (
    STATUSES,
    CheckResult,
    CheckResults,
    DeclaredCheck,
    Runs,
    is_held_back,
)
from corelet.hooks.services._probes import Probe, run_probe
from corelet.hooks.services._ready import holds_main_tasks
from corelet.hooks.services._registration import ServiceRegistrar
from corelet.hooks.services._scripts import ScriptResult, run_script
from corelet.hooks.services._verdicts import report_failure, restart_tasks
from corelet.model import Allocation, Node

# While other tasks wait for a check's first success, they do not wait out its whole interval.
EAGER_INTERVAL_S = 0.25
EAGER_SCRIPT_INTERVAL_S = 1.0
# For each allocation, so that one with many checks leaves time and descriptors for the others.
MAX_TRIES_AT_ONCE = 32

log = structlog.get_logger()


@attrs.frozen
class _Plan:
    """How a check is to be run. It begins afresh when this changes."""

    runs: Runs
    is_by_consul: bool


@attrs.frozen
class Checks(AllocHook):
    """Runs each check at its interval, records the results, and applies `check_restart`."""

    _results: CheckResults
    _node: Callable[[], Node]
    _probe: Callable[[Probe], Awaitable[CheckResult]] = run_probe
    # Needed for Consul, scripts, drivers' addresses and services that are held back.
    _services: ServiceRegistrar | None = attrs.field(default=None, kw_only=True)

    async def run_in_background(self, control: AllocControl) -> None:
        alloc_id = control.setup.alloc.id
        if not self._results.declared(control.setup.alloc):
            return
        running: dict[str, tuple[_Plan, trio.CancelScope]] = {}
        limiter = trio.CapacityLimiter(MAX_TRIES_AT_ONCE)

        def arrange() -> None:
            checks = {one.id: one for one in self._results.declared(control.setup.alloc)}
            names = {declared.task_name for declared in checks.values()}
            judged = {name: _runs_judged(name, control) for name in names}
            self._hold_back_restarted(control, list(checks.values()), judged)
            # An update may hold back a service whose checks pass already. It stays listed.
            if all(
                id_ not in checks or plan.runs == judged[checks[id_].task_name]
                for id_, (plan, _) in running.items()
            ):
                for one in {one.service_key: one for one in checks.values()}.values():
                    if one.id in running:
                        self._release(one, control)
            wanted = {
                id_: _Plan(judged[declared.task_name], self._is_by_consul(declared, control))
                for id_, declared in checks.items()
            }
            for id_ in [id_ for id_, (plan, _) in running.items() if wanted.get(id_) != plan]:
                running.pop(id_)[1].cancel()
                self._results.record(alloc_id, id_, None)
            for id_, plan in wanted.items():
                if not plan.runs:
                    self._results.record(alloc_id, id_, None)
                elif id_ not in running:
                    running[id_] = plan, (scope := trio.CancelScope())
                    nursery.start_soon(run, checks[id_], plan, scope)

        async def run(declared: DeclaredCheck, plan: _Plan, scope: trio.CancelScope) -> None:
            with scope:
                if plan.is_by_consul and self._services and self._services.consul:
                    script = functools.partial(self._run_script, declared, control, limiter)
                    await self._services.consul.follow(declared, control, script)
                else:
                    await self._repeat(declared, control, limiter, on_release=arrange)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._results.keep_saved, alloc_id)
            while not control.is_ending:
                arrange()
                await control.wait_changed()
            nursery.cancel_scope.cancel()
        self._results.save(alloc_id)

    async def destroy(self, setup: AllocSetup) -> None:
        self._results.forget(setup.alloc.id)

    def _is_consuls(self, declared: DeclaredCheck) -> bool:
        has_consul = self._services is not None and self._services.consul is not None
        return has_consul and declared.service.provider == "consul"

    def _is_by_consul(self, declared: DeclaredCheck, control: AllocControl) -> bool:
        return self._is_consuls(declared) and not self._is_holding(declared, control.setup.alloc)

    def _is_holding(self, declared: DeclaredCheck, alloc: Allocation) -> bool:
        """Whether the check's service is still waiting to be registered."""
        is_held = is_held_back(alloc, declared.owner, declared.service)
        return is_held and declared.service_key not in self._results.passed(alloc.id)

    def _hold_back_restarted(
        self, control: AllocControl, checks: Sequence[DeclaredCheck], judged: Mapping[str, Runs]
    ) -> None:
        """Hold a service back again if a run in which its checks passed has ended."""
        alloc_id = control.setup.alloc.id
        if not (passed := dict(self._results.passed(alloc_id))):
            return
        present = collections.defaultdict[str, set[tuple[str, int]]](set)
        for declared in checks:
            present[declared.service_key].update(judged[declared.task_name])
        for key, runs in passed.items():
            goes_on = present[key].issuperset(runs)
            self._results.record_passed(
                alloc_id, key, tuple(sorted(present[key])) if goes_on else None
            )
        if self._services and self._results.passed(alloc_id).keys() != passed.keys():
            self._services.refresh(control)

    def _release(self, declared: DeclaredCheck, control: AllocControl) -> bool:
        """Register the check's service if it is held back and its checks pass. Say if so."""
        alloc, key = control.setup.alloc, declared.service_key
        if not self._is_holding(declared, alloc):
            return False
        checks = [pair for pair in self._results.of(alloc) if pair[0].service_key == key]
        if control.is_ending or not all(check.accepts(result) for check, result in checks):
            return False
        runs = {run for check, _ in checks for run in _runs_judged(check.task_name, control)}
        self._results.record_passed(alloc.id, key, tuple(sorted(runs)))
        if self._services:
            self._services.refresh(control)
        return True

    async def _repeat(
        self,
        declared: DeclaredCheck,
        control: AllocControl,
        limiter: trio.CapacityLimiter,
        on_release: Callable[[], None],
    ) -> None:
        alloc, check = control.setup.alloc, declared.check
        probe, interval_s = (
            await self._probe_of(declared, control, limiter),
            check.interval_ns / 1e9,
        )
        is_awaited = self._is_holding(declared, alloc) or any(
            task.name == declared.task_name and holds_main_tasks(task) for task in alloc.group.tasks
        )
        eager_s = EAGER_INTERVAL_S if probe else EAGER_SCRIPT_INTERVAL_S
        limit = check.check_restart.limit if check.check_restart else 0
        grace_s = check.check_restart.grace_ns / 1e9 if check.check_restart else 0
        next_counted, failures, successes = trio.current_time() + grace_s, 0, 0
        is_reported = self._results.latest(alloc.id, declared.id).status == "failure"
        has_passed = False
        while True:
            if probe:
                async with limiter:
                    began = trio.current_time()
                    result = await self._try(probe, alloc, declared)
            else:
                began = trio.current_time()
                result = _of_script(await self._run_script(declared, control, limiter))
            await trio.lowlevel.checkpoint_if_cancelled()  # Else it would count for another run.
            successes = successes + 1 if declared.accepts(result) else 0
            if not 0 < successes < check.success_before_passing:
                self._results.record(alloc.id, declared.id, result)
            if successes and self._release(declared, control):
                on_release()
            if not declared.is_failing(result):
                failures, is_awaited, is_reported, has_passed = 0, False, False, True
            elif began >= next_counted:
                next_counted, failures = began + interval_s, failures + 1
                if 0 < limit <= failures:
                    restart_tasks(declared, result, control)
                # A first failure may be only that the task is not listening yet.
                elif not is_reported and (has_passed or failures > 1):
                    is_reported = True
                    report_failure(declared, result, control)
            await trio.sleep_until(began + (min(interval_s, eager_s) if is_awaited else interval_s))

    async def _try(self, probe: Probe, alloc: Allocation, declared: DeclaredCheck) -> CheckResult:
        """Run the probe once. An internal error fails only this try, and the check goes on."""
        try:
            return await self._probe(probe)
        except Exception as error:
            # Only its type, since its text may quote a header.
            output = f"internal error: {type(error).__name__}. See the agent's log."
            if self._results.latest(alloc.id, declared.id).output != output:
                log.exception("a fault in a check", alloc=alloc.name, check=declared.check.name)
            return CheckResult(status="failure", output=output, time_s=int(time.time()))

    async def _run_script(
        self, declared: DeclaredCheck, control: AllocControl, limiter: trio.CapacityLimiter
    ) -> ScriptResult:
        assert self._services is not None
        alloc, check = control.setup.alloc, declared.check
        # A group's check that names no task is valid only if the group has one.
        name = declared.task_name or alloc.group.tasks[0].name
        running = await self._services.wait_up(alloc.id, name)
        async with limiter:
            fill = filler_for(alloc, self._node(), running.task, running.env)
            argv = [fill(text) for text in (check.command, *check.args)]
            return await run_script(running.control, argv, check.timeout_ns)

    async def _probe_of(
        self, declared: DeclaredCheck, control: AllocControl, limiter: trio.CapacityLimiter
    ) -> Probe | None:
        """Give what to ask over the network, or None for a script."""
        setup, check, running = control.setup, declared.check, None
        if check.type == "script":
            return None
        # Consul gets a check that is filled in from the run, so the same one is tried here.
        needs_run = check.address_mode == "driver" or self._is_consuls(declared)
        if needs_run and declared.owner and self._services:
            running = await self._services.wait_up(setup.alloc.id, declared.task_name)
        async with limiter:  # All of them begin at once.
            fill = filler_for(
                setup.alloc, self._node(), declared.owner, running.env if running else None
            )
            addresses = Addresses(setup, declared.owner, running, fill)
            host, port = addresses.of_check(declared.service, check)
            return Probe(check=filled_check(check, fill), host=host, port=port)


def _runs_judged(task_name: str, control: AllocControl) -> Runs:
    names = [task.name for task in control.setup.alloc.group.tasks if task.lifecycle is None]
    states = control.status.tasks
    return tuple(
        (name, states[name].started_at_ns)
        for name in ([task_name] if task_name else names)
        if name in states and states[name].state == "running"
    )


def _of_script(result: ScriptResult) -> CheckResult:
    status = STATUSES[result.status]
    return CheckResult(status=status, output=result.cause, time_s=int(time.time()))
