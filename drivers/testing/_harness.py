"""A driver with a real keeper and real partitions of its own, called as the runtime calls it."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import trio

from corelet.cgroupslib import (
    Partitions,
    Split,
    TaskCgroup,
    allowed_cpus,
    find_foreign_place,
    open_partitions,
    read_topology,
    with_affinity_only_tasks,
    with_foreign_tasks,
)
from corelet.drivers import (
    NO_CPUS,
    CpuSet,
    Driver,
    ExitResult,
    Host,
    Limits,
    LogSpec,
    Started,
    TaskDirs,
    TaskRun,
    decode_config,
)
from corelet.drivers.keeper import open_keeper

_POLL_S = 0.02
_CLEAN_UP_S = 30.0


@attrs.define(eq=False, kw_only=True)
class Harness:
    """Makes runs, and calls a driver on them. With two cpus or more, the highest is reserved."""

    directory: Path
    partitions: Partitions
    host: Host
    driver: Driver[Any, Any] = attrs.field(init=False)
    waiting_for: str = "the driver"  # For the message, if time runs out.
    _make_driver: Callable[[Host], Driver[Any, Any]]
    _task_config: Callable[[str], Mapping[str, Any]]
    _nursery: trio.Nursery
    _serving: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _runs: dict[str, TaskRun[Any]] = attrs.Factory(dict)
    _found: dict[str, TaskCgroup] = attrs.Factory(dict)  # For a driver that chooses cgroups.

    @property
    def split(self) -> Split:
        usable = self.partitions.usable
        reserve = CpuSet.of([max(usable)]) if len(usable) > 1 else NO_CPUS
        return Split(usable - reserve, reserve)

    def replace_driver(self) -> None:
        """Drop the instance without any clean-up, as a crash would, and go on with a new one."""

        async def serve(driver: Driver[Any, Any], scope: trio.CancelScope) -> None:
            with scope:
                await driver.serve()

        self._serving.cancel()
        self._serving = trio.CancelScope()
        self.driver = self._make_driver(self.host)
        self._nursery.start_soon(serve, self.driver, self._serving)

    def new_run(
        self, script: str, *, reserved: bool = False, env: Mapping[str, str] = {}
    ) -> TaskRun[Any]:
        alloc_id = uuid.uuid4()
        run_id, dirs = f"{alloc_id.hex}.0.1", _make_dirs(self.directory / str(alloc_id))
        cpus = self.split.reserve if reserved else NO_CPUS
        cgroup = self.partitions.plan(run_id, reserved=cpus, preferred=NO_CPUS)
        sees_host = self.driver.capabilities.filesystem == "none"

        async def create_child(name: str) -> None:
            self.partitions.create_child(cgroup, name, self.split)

        self._runs[run_id] = TaskRun(
            id=run_id,
            alloc_id=str(alloc_id),
            namespace="default",
            job_id="conformance",
            job_name="conformance",
            group_name="group",
            task_name="task",
            config=decode_config(self.driver.task_config, self._task_config(script)),
            env={
                "PATH": "/usr/bin:/bin",
                "NOMAD_ALLOC_DIR": str(dirs.alloc) if sees_host else "/alloc",
                "NOMAD_TASK_DIR": str(dirs.local) if sees_host else "/local",
                "NOMAD_SECRETS_DIR": str(dirs.secrets) if sees_host else "/secrets",
                **env,
            },
            user="",
            dirs=dirs,
            logs=LogSpec(
                directory=dirs.alloc / "logs", prefix="task", max_files=1, max_file_bytes=10 << 20
            ),
            ports=(),
            limits=Limits(cpu_mhz=100, memory_mb=256),
            node_cpu_mhz=1000 * len(self.partitions.usable),
            node_cpu_count=len(self.partitions.usable),
            cgroup=cgroup,
            cpus=allowed_cpus(cgroup, self.split),
            create_child_cgroup=create_child,
            emit=print,
        )
        return self._runs[run_id]

    async def start(self, run: TaskRun[Any]) -> tuple[TaskRun[Any], int | None]:
        """Start a run. Give it back with its handle, as later calls get it, and its pid."""
        self.waiting_for = "prepare and start to return"
        await self.driver.prepare(run)
        self.partitions.create(run.cgroup, run.limits, self.split)
        started = await self.driver.start(run)
        assert isinstance(started, Started), f"start returned {started!r}, not Started"
        self._runs[run.id] = attrs.evolve(run, handle=started.handle)
        if self.driver.capabilities.cgroup != "given" and started.pid:
            place = find_foreign_place(run.cgroup, started.pid, run.cpus)
            self._found[run.id] = attrs.evolve(run.cgroup, foreign=place)
        return self._runs[run.id], started.pid

    def cgroup_of(self, run: TaskRun[Any]) -> TaskCgroup:
        """The run's cgroup, with the place where its task was found if its driver chooses that."""
        return self._found.get(run.id, run.cgroup)

    async def wait(self, run: TaskRun[Any]) -> ExitResult:
        self.waiting_for = "wait to report the task's end"
        return await self.driver.wait(run)

    async def destroy(self, run: TaskRun[Any]) -> None:
        self.waiting_for = "destroy to return"
        await self.driver.destroy(run)

    async def run_to_end(self, run: TaskRun[Any]) -> TaskRun[Any]:
        run, _ = await self.start(run)
        await self.wait(run)
        await self.destroy(run)
        return run

    def output(self, run: TaskRun[Any], stream: str = "stdout") -> str:
        path = run.logs.directory / f"{run.logs.prefix}.{stream}.0"
        return path.read_text() if path.exists() else ""

    async def wait_output(self, run: TaskRun[Any], text: str) -> None:
        await self.wait_until(lambda: text in self.output(run), f"{text!r} in the task's log")

    async def wait_gone(self, run: TaskRun[Any]) -> None:
        cgroup = self.cgroup_of(run)
        await self.wait_until(lambda: not self.partitions.pids(cgroup), "its processes to end")

    async def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        self.waiting_for = what
        while not condition():  # noqa: ASYNC110
            await trio.sleep(_POLL_S)

    async def clean_up(self) -> None:
        """Remove every run. This does not rely on the driver, which may be the broken part."""
        for run in self._runs.values():
            if errors := self.output(run, "stderr"):
                print(f"The task's stderr:\n{errors[-2000:]}")  # pytest shows it with a failure.
            with trio.move_on_after(_CLEAN_UP_S), contextlib.suppress(Exception):
                await self.driver.destroy(run)
            await self.host.keeper.forget(run)
            self.partitions.kill(self.cgroup_of(run), timeout_s=_CLEAN_UP_S)
            self.partitions.remove(run.cgroup)


@contextlib.asynccontextmanager
async def open_harness(
    make_driver: Callable[[Host], Driver[Any, Any]],
    task_config: Callable[[str], Mapping[str, Any]],
    *,
    timeout_s: float,
) -> AsyncIterator[Harness]:
    failure = None
    async with contextlib.AsyncExitStack() as stack:
        # Not pytest's directory, which a task's user cannot reach.
        directory = Path(tempfile.mkdtemp(prefix="corelet_conformance_"))
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        os.chmod(directory, 0o711)
        (directory / "driver").mkdir(mode=0o700)
        partitions = open_partitions(directory.name, topology=read_topology())
        stack.callback(partitions.tear_down)
        keeper = await stack.enter_async_context(open_keeper(directory / "keeper", outlive=False))
        nursery = await stack.enter_async_context(trio.open_nursery())
        stack.callback(nursery.cancel_scope.cancel)
        harness = Harness(
            directory=directory,
            partitions=with_foreign_tasks(with_affinity_only_tasks(partitions)),
            host=Host(
                agent_id=str(uuid.uuid4()),
                keeper=keeper,
                state_dir=directory / "driver",
                tasks_outlive_agent=True,  # As they do a driver's instance.
            ),
            make_driver=make_driver,
            task_config=task_config,
            nursery=nursery,
        )
        try:
            partitions.apply(harness.split, [])
            harness.replace_driver()
            with trio.move_on_after(timeout_s) as scope:
                yield harness
            assert not scope.cancelled_caught, f"waited {timeout_s:g}s for {harness.waiting_for}"
        except Exception as error:  # The nursery would wrap it in a group.
            failure = error
        finally:
            with trio.CancelScope(shield=True):
                await harness.clean_up()
    if failure:
        raise failure


def _make_dirs(base: Path) -> TaskDirs:
    root, alloc = base / "task", base / "alloc"
    dirs = TaskDirs(root=root, alloc=alloc, local=root / "local", secrets=root / "secrets")
    for path in (base, root, root / "tmp", alloc, alloc / "logs", dirs.local, dirs.secrets):
        path.mkdir()
        path.chmod(0o777)
    return dirs
