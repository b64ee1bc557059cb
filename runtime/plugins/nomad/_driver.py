"""The driver interface, carried out by a plugin of Nomad's."""

import base64
import contextlib
import ipaddress
import json
import os
import pwd
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from signal import Signals
from typing import ClassVar

import trio

from corelet.cgroupslib import read_topology
from corelet.drivers import (
    INTERFACE_VERSION,
    Driver,
    DriverError,
    ExecSession,
    ExitResult,
    Fingerprint,
    Host,
    Started,
    StartInDoubtError,
    TaskRun,
    Usage,
)
from corelet.drivers.keeper import admit
from corelet.runtime.plugins.grpc import GrpcError, Message
from corelet.runtime.plugins.nomad import _protocol as protocol
from corelet.runtime.plugins.nomad import _requests as requests
from corelet.runtime.plugins.nomad._exec import PluginExecSession
from corelet.runtime.plugins.nomad._fifos import Fifos
from corelet.runtime.plugins.nomad._quirks import Quirks
from corelet.runtime.plugins.nomad._schema import SchemaConfig
from corelet.runtime.plugins.nomad._statistics import Meter
from corelet.runtime.plugins.nomad._supervisor import Connection, Supervisor
from corelet.runtime.plugins.nomad._task import PluginTask
from corelet.terminal import one_line

MAX_ATTRIBUTES = 256
_FIRST_HEALTH_S = 15.0
_UNTIL_KILLED_S = 7 * 24 * 3600  # The runtime has its own timeout, and then sends SIGKILL.

Run = TaskRun[SchemaConfig]


class NomadDriver(Driver[SchemaConfig, SchemaConfig]):
    """The base of the class that `describe_binary` makes for each plugin."""

    interface_version = INTERFACE_VERSION
    name: ClassVar[str]
    command: ClassVar[Sequence[str]]
    abilities: ClassVar[Message]  # The plugin's own `Capabilities`.
    quirks: ClassVar[Quirks]

    def __init__(self, config: SchemaConfig, host: Host) -> None:
        super().__init__(config, host)
        self._folder = (host.state_dir or Path(tempfile.mkdtemp(prefix="corelet_"))).absolute()
        self._runs_folder = self._folder / "runs"
        self._tasks: dict[str, PluginTask] = {}  # By the id that the plugin knows them by.
        self._meters: dict[str, Meter] = {}
        self._supervisor = Supervisor(
            name=self.name,
            command=self.command,
            settings=lambda: requests.settings_fields(config, read_topology(), host.mhz_per_cpu),
            host=host,
            on_event=self._pass_on,
            has_tasks=lambda: any(self._runs_folder.glob("*")),
        )

    async def serve(self) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                await trio.Path(self._folder).mkdir(mode=0o700, exist_ok=True)
                await self._supervisor.serve(self._folder)
        finally:
            if self.host.state_dir is None:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _pass_on(self, event: Message) -> None:
        if task := self._tasks.get(event.id):
            task.run.emit(one_line(event.message[:1000]))

    async def fingerprint(self) -> Fingerprint:
        with trio.move_on_after(_FIRST_HEALTH_S):
            await self._supervisor.wait_tried()
        if (found := self._supervisor.fingerprint) is None:
            why = self._supervisor.why_down or "it has not reported its health yet"
            return Fingerprint(healthy=False, reason=f"its plugin is not running: {why}")
        prefix = f"driver.{self.name}."
        names = sorted(name for name in found.attributes if name.startswith(prefix))
        reason = ": ".join(filter(None, (found.reason, found.error)))
        return Fingerprint(
            healthy=self._supervisor.is_healthy,
            detected=found.health != protocol.UNDETECTED,
            reason="" if self._supervisor.is_healthy else one_line(reason[:500]),
            attributes={
                one_line(name.removeprefix(prefix)[:200]): _text_of(found.attributes[name])
                for name in names[:MAX_ATTRIBUTES]
            },
        )

    async def _task(self, run: Run) -> PluginTask:
        new = PluginTask(run=run, folder=self._runs_folder / run.id, supervisor=self._supervisor)
        task = self._tasks.setdefault(new.id, new)
        task.run = run
        if run.handle and not task.handle:
            task.handle = base64.b64decode(json.loads(run.handle)["plugin"])
        await task.load()
        return task

    def _fifos(self, task: PluginTask) -> Fifos:
        private = task.folder if self.capabilities.filesystem == "image" else None
        return Fifos.of(task.run, private, is_cri=self.quirks.logs_in_cri_format)

    async def start(self, run: Run) -> Started:
        if self.abilities.wants_dynamic_users and not run.user:
            raise DriverError(
                f"cannot start the task with no user: the {self.name} plugin asks for one that is "
                "made up for it, which corelet does not do. Set the task's `user`"
            )
        if not run.cpus:  # To a plugin, that would mean all of them.
            raise DriverError("cannot start the task: it has no cpu", recoverable=True)
        connection = await self._supervisor.connected()
        if not self._supervisor.is_healthy:
            why = (await self.fingerprint()).reason
            raise DriverError(
                f"cannot start the task: its driver is unhealthy: {why}", recoverable=True
            )
        task = await self._task(run)
        try:
            return await self._start(task, connection)
        except DriverError as error:
            if not (self.quirks.cleared_the_way and self.quirks.cleared_the_way in str(error)):
                raise
        return await self._start(task, connection)

    async def _start(self, task: PluginTask, connection: Connection) -> Started:
        try:
            request = await self._prepare_start(task, connection)
            await task.note_start(connection)
        except OSError as error:
            raise DriverError(f"cannot start the task: {error}", recoverable=True) from None
        try:
            return _started(task, _handle_of(await task.start(connection, request)))
        except DriverError as error:
            if self.quirks.lost_the_task and self.quirks.lost_the_task in str(error):
                raise StartInDoubtError(f"{error}. The task may have run") from None
            raise

    async def _prepare_start(self, task: PluginTask, connection: Connection) -> Message:
        """Make what the task needs, and the request for it."""
        run, fifos = task.run, self._fifos(task)
        has_image = self.capabilities.filesystem == "image"
        await trio.Path(task.folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        await trio.to_thread.run_sync(fifos.remove)
        await fifos.capture(run, self.host.keeper)
        if run.user and not has_image:
            await trio.to_thread.run_sync(_let_user_in, run)
        resolv_conf = await trio.Path(run.resolv_conf).read_text() if run.resolv_conf else ""
        try:
            fields = requests.task_fields(
                run,
                quirks=self.quirks,
                node_id=self.host.agent_id,
                fifos=fifos.paths,
                resolv_conf=resolv_conf,
                mounts_hosts_file=has_image and self.capabilities.mounts,
                plugin_cpu_count=connection.process.cpu_count,
            )
            return protocol.messages.Task(**fields)
        except ValueError:  # Its text would quote a value, which may be a secret.
            raise DriverError(
                "cannot start the task: its environment or config has text that is not UTF-8, "
                "which a plugin cannot be sent. Encode that value, as with base64"
            ) from None

    async def recover(self, run: Run) -> Started | None:
        task = await self._task(run)
        if task.record is None:
            return None
        with contextlib.suppress(OSError):  # The task matters more than its output.
            await self._fifos(task).capture(run, self.host.keeper)
        if not await task.settle_start():
            raise StartInDoubtError("the agent or the plugin ended while the task was starting")
        return _started(task, run.handle)

    async def wait(self, run: Run) -> ExitResult:
        return await (await self._task(run)).wait()

    async def stop(self, run: Run, signal: Signals) -> None:
        task = await self._task(run)
        if self.capabilities.signal:  # `StopTask` may ignore the signal, and report a false end.
            await task.signal(signal)
        else:
            self._nursery.start_soon(_stop_task, task, signal)

    async def signal(self, run: Run, signal: Signals) -> None:
        await (await self._task(run)).signal(signal)

    async def destroy(self, run: Run) -> None:
        task = await self._task(run)
        await task.destroy(lambda: self._nursery.start_soon(_stop_task, task, Signals.SIGKILL))
        await self.host.keeper.forget(run)
        await trio.to_thread.run_sync(self._fifos(task).remove)
        await trio.to_thread.run_sync(task.remove_folder)
        self._tasks.pop(task.id, None)
        self._meters.pop(task.id, None)

    @contextlib.asynccontextmanager
    async def exec(self, run: Run, argv: Sequence[str], *, tty: bool) -> AsyncIterator[ExecSession]:
        if not argv:
            raise DriverError("cannot run an empty command")
        task = await self._task(run)
        channel = (await task.attach()).channel
        with contextlib.ExitStack() as stack:
            try:
                call = stack.enter_context(channel.open(protocol.EXEC_TASK_STREAMING))
                session = PluginExecSession(channel, call, task.id, argv)
                await session.begin(tty=tty)
            except (GrpcError, ValueError) as error:
                raise DriverError(f"cannot run a command in the task: {error}") from None
            stack.callback(session.close)
            self._nursery.start_soon(session.relay, tty)
            yield session

    async def statistics(self, run: Run) -> Usage:
        if run.cgroup.foreign and run.cgroup.foreign.kind != "unseen":
            raise DriverError("the kernel's counters for the task are the exact ones")
        task = await self._task(run)
        channel = (await task.attach()).channel
        return await self._meters.setdefault(task.id, Meter()).read(channel, task.id)

    async def reap(self, live_run_ids: Callable[[], frozenset[str]]) -> None:
        """Remove the records of runs that were stopped without this driver."""
        for folder in await trio.to_thread.run_sync(lambda: list(self._runs_folder.glob("*"))):
            if folder.name not in live_run_ids():
                await trio.to_thread.run_sync(shutil.rmtree, folder, True)


async def _stop_task(task: PluginTask, signal: Signals) -> None:
    timeout = {"seconds": 0 if signal == Signals.SIGKILL else _UNTIL_KILLED_S}
    try:
        await task.call(protocol.STOP_TASK, timeout=timeout, signal=signal.name)
    except DriverError:
        if task.process:
            task.process.send(signal)


def _let_user_in(run: Run) -> None:
    with contextlib.suppress(KeyError):  # The plugin says what is wrong with the name.
        uid = int(run.user) if run.user.isdecimal() else pwd.getpwnam(run.user).pw_uid
        admit(os.path.abspath(run.dirs.root), uid)


def _handle_of(reply: Message) -> str:
    """The plugin's handle, with the task's address, which a plugin gives only at the start."""
    network = reply.network
    try:
        address = str(ipaddress.ip_address(network.address))
    except ValueError:
        address = ""
    place = {"address": address, "ports": dict(network.ports), "advertises": network.advertises}
    return json.dumps({"plugin": base64.b64encode(reply.handle).decode(), "network": place})


def _started(task: PluginTask, handle: str) -> Started:
    return Started(task.live_pid, handle=handle, **json.loads(handle)["network"] if handle else {})


def _text_of(attribute: Message) -> str:
    value = getattr(attribute, attribute.WhichOneof("choice") or "text")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return one_line(f"{text}{attribute.unit}"[:1000])
