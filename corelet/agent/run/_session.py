"""`corelet run`: a runtime of its own for some jobs, which leaves nothing behind."""

import contextlib
import os
import signal
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

import attrs
import structlog
import trio

from corelet.agent._data_dir import DataDir, DataDirError
from corelet.agent._drivers import fingerprint_drivers
from corelet.agent._wiring import Runtime, open_runtime
from corelet.agent.config._client import ClientConfig
from corelet.agent.run._console import Console
from corelet.agent.run._job_files import CheckedJob, drivers_of, require_runnable
from corelet.cgroupslib import Claim, Topology, claim_cpus, read_topology, usable_cpus
from corelet.hooks import remove_tree
from corelet.model import Job, Problem
from corelet.runtime import Client, open_watcher, run_event_loop
from corelet.scheduler import FixedControlPlane, place_all
from corelet.store import StoreError

_RUN_DIR_PREFIX = "corelet_run_"
_PARENT_FILE = "cgroup_parent"  # For the run that cleans up after this one, with other settings.
_CLEANUP_DEADLINE_S = 60.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LEVEL_MEANINGS = {
    "host": "reserved cpus are closed to the whole machine",
    "cpuset": "reserved cpus are closed to every other task",
    "affinity": "best effort",
}

log = structlog.get_logger()


def run_jobs(checked: Sequence[CheckedJob], config: ClientConfig) -> int:
    """Run the jobs to their end, and give the exit status."""
    jobs = require_runnable(checked, "run", _find_agent_only_features)
    topology = read_topology()
    cpus = usable_cpus(topology, config.allowed_cpus(topology.cpus))
    tasks = [task for job in jobs for group in job.task_groups for task in group.tasks]
    with claim_cpus(cpus, exclusive=any(task.resources.cores for task in tasks)) as claim:
        return run_event_loop(_Session(jobs, config, topology, claim).run)


def _find_agent_only_features(checked: CheckedJob) -> Iterator[Problem]:
    job = checked.job
    for block, key, name in (
        (job.periodic, "Periodic", "periodic"),
        (job.parameterized_job, "ParameterizedJob", "parameterized"),
    ):
        if block:
            message = (
                f"cannot start a {name} job under `corelet run`, which runs a job once: "
                "start `corelet agent`, and give it the job with `corelet job run`"
            )
            yield Problem((key,), message)
    for index, group in enumerate(job.task_groups):
        policy = group.reschedule_policy
        is_written = checked.file.wire["TaskGroups"][index]["ReschedulePolicy"] is not None
        if is_written and policy and (policy.attempts or policy.unlimited):
            message = (
                "cannot reschedule under `corelet run`, which ends when an allocation fails: "
                "remove the reschedule block, or use restart instead"
            )
            yield Problem(("TaskGroups", index, "ReschedulePolicy"), message)
        for number in (number for number, task in enumerate(group.tasks) if task.vault):
            message = (
                "cannot log in to Vault under `corelet run`, which has no key that Vault trusts: "
                "start `corelet agent`, and give it the job with `corelet job run`"
            )
            yield Problem(("TaskGroups", index, "Tasks", number, "Vault"), message)


def new_run_dir() -> DataDir:
    """Name a temporary data directory. If its user is killed, the next `corelet run` cleans up."""
    return DataDir(Path(tempfile.gettempdir(), _RUN_DIR_PREFIX + uuid.uuid4().hex[:12]))


class _Session:
    def __init__(
        self, jobs: Sequence[Job], config: ClientConfig, topology: Topology, claim: Claim
    ) -> None:
        self._jobs, self._config, self._topology, self._claim = jobs, config, topology, claim
        self._console = Console(on_closed=lambda: self._stop(signal.SIGPIPE))
        self._plan: FixedControlPlane | None = None
        self._client: Client | None = None
        self._stop_signal = 0
        self._was_cut_short = False

    async def run(self) -> int:
        structlog.configure(
            processors=[structlog.processors.format_exc_info, self._console.show_log]
        )
        async with open_watcher() as watcher, trio.open_nursery() as nursery:
            nursery.start_soon(self._console.serve, watcher)
            await nursery.start(self._handle_signals)
            try:
                await self._clean_up_killed_runs()
                await self._run_in(new_run_dir())
            finally:
                await self._console.wait_shown()
            nursery.cancel_scope.cancel()
        if self._plan is not None and self._plan.failed:
            return 1
        return 128 + self._stop_signal if self._was_cut_short else 0

    async def _run_in(self, data: DataDir) -> None:
        with data.locked():
            is_clean = True
            try:
                await trio.Path(data.root).chmod(0o711)
                if self._config.has_cgroup_parent:
                    saved = trio.Path(data.private, _PARENT_FILE)
                    await saved.write_text(self._config.cgroup_parent)
                async with self._open(data) as runtime:
                    await fingerprint_drivers(runtime, drivers_of(self._jobs))
                    allocs = await trio.to_thread.run_sync(place_all, self._jobs, runtime.node)
                    if not self._stop_signal:
                        self._console.expect(allocs, data.allocs)
                        self._show_isolation(runtime)
                        self._plan = FixedControlPlane(allocs, self._console.observe)
                        is_clean = False
                        is_clean = await self._run_plan(runtime, self._plan)
            finally:
                if is_clean:
                    with trio.CancelScope(shield=True):
                        await trio.to_thread.run_sync(remove_tree, data.root)

    @contextlib.asynccontextmanager
    async def _open(self, data: DataDir) -> AsyncIterator[Runtime]:
        """Open a runtime with cgroups of its own, inside the configured parent if there is one."""
        saved = trio.Path(data.private, _PARENT_FILE)
        async with open_runtime(
            attrs.evolve(self._config, cgroup_parent=data.root.name),
            data,
            self._topology,
            outlive=False,
            has_variables=False,
            claim=self._claim,
            on_cpu_change=self._console.show_cpus,
            inside=await saved.read_text() if await saved.exists() else "",
        ) as runtime:
            yield runtime

    def _show_isolation(self, runtime: Runtime) -> None:
        partitions = runtime.context.cores.partitions
        self._console.say(
            f"isolation level {partitions.level}: {_LEVEL_MEANINGS[partitions.level]} "
            f"({partitions.backend} backend, cpus {partitions.usable})"
        )
        for shortfall in runtime.describe_shortfalls():
            self._console.say(shortfall)

    async def _run_plan(self, runtime: Runtime, plan: FixedControlPlane) -> bool:
        """Run the plan to its end, and say whether everything could be removed afterwards."""
        client = self._client = Client(runtime.context, plan)
        async with trio.open_nursery() as nursery:
            await nursery.start(client.serve)
            await plan.wait_all_over()
            await self._console.wait_shown()
            plan.forget_all()
            is_clean = await _wait_empty(client)
            nursery.cancel_scope.cancel()
        return is_clean

    async def _clean_up_killed_runs(self) -> None:
        """Remove what killed runs left, since their containers may be on the cpus we need."""
        for root in await trio.to_thread.run_sync(_earlier_runs):
            data = DataDir(root)
            # The lock is free only if that run is dead.
            with contextlib.suppress(DataDirError, StoreError), data.locked():
                self._console.say(f"cleaning up after a run that was killed: {root}")
                async with self._open(data) as runtime, trio.open_nursery() as nursery:
                    client = Client(runtime.context, FixedControlPlane((), lambda _status: None))
                    await nursery.start(client.serve)
                    client.kill_all()
                    is_clean = await _wait_empty(client)
                    nursery.cancel_scope.cancel()
                if is_clean:
                    await trio.to_thread.run_sync(remove_tree, root)

    async def _handle_signals(self, task_status: trio.TaskStatus[None]) -> None:
        # Under nohup a hang-up is to be ignored. A background job's SIGINT is not: it is a stop.
        hangups = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
        with trio.open_signal_receiver(*_STOP_SIGNALS[: 3 if hangups else 2]) as signals:
            task_status.started()
            self._stop(await anext(signals))
            await anext(signals)
            self._console.say("killing the tasks")
            self._was_cut_short = True
            if self._client is not None:
                self._client.kill_all()
            number = await anext(signals)
        # The next run cleans up what a hung engine keeps this one from removing.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _stop(self, number: int) -> None:
        if self._stop_signal:
            return
        self._stop_signal = number
        self._console.say("stopping the tasks in order; press Ctrl-C again to kill them")
        # A service has no other way to end, but a batch job has not done its work.
        self._was_cut_short = self._plan is None or any(
            alloc.job.is_batch for alloc in self._plan.unfinished()
        )
        if self._plan is not None:
            self._plan.stop_all()


async def _wait_empty(client: Client) -> bool:
    with trio.move_on_after(_CLEANUP_DEADLINE_S):
        await client.wait_empty()
        return True
    log.error("cannot remove everything yet; the next `corelet run` will try again")
    return False


def _earlier_runs() -> list[Path]:
    found = []
    for root in Path(tempfile.gettempdir()).glob(f"{_RUN_DIR_PREFIX}*"):
        with contextlib.suppress(OSError):
            is_ours = not root.is_symlink() and root.lstat().st_uid == os.geteuid()
            # The state is made under the lock, so a run that is only beginning is left alone.
            if is_ours and DataDir(root).state.exists():
                found.append(root)
    return found
