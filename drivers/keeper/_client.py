"""The `Keeper` that drivers call, which turns runs and programs into the keeper's requests."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from signal import Signals
from typing import Any

import attrs
import trio

from corelet.drivers._interface import (
    DriverError,
    ExecSession,
    ExitResult,
    Program,
    Started,
    TaskRun,
)
from corelet.drivers.keeper._connection import KeeperConnection
from corelet.drivers.keeper._exec import KeeperExecSession
from corelet.drivers.keeper._process import linux, protocol
from corelet.drivers.keeper._process.protocol import Message
from corelet.drivers.keeper._reports import describe_fault

_END_SESSION_TIMEOUT_S = 10.0


class KeeperClient:
    """Implements `Keeper`. Its calls carry on across the death of a keeper."""

    def __init__(self, connection: KeeperConnection) -> None:
        self._connection = connection

    @property
    def pid(self) -> int:
        return self._connection.pid

    @property
    def reaper_pid(self) -> int:
        """The keeper's parent, which runs only if the keeper is killed."""
        return self._connection.reaper_pid

    @property
    def pids(self) -> list[int]:
        """The keeper, its reaper, and earlier keepers' reapers that still have tasks."""
        earlier = [reaper.pid for reaper in self._connection.earlier_reapers if reaper.exists()]
        return [self.pid, self.reaper_pid, *earlier]

    async def held_run_ids(self) -> frozenset[str]:
        """The runs that the keeper holds, whether or not the agent has a record of them."""
        return await self._list(only_running=False)

    async def running_run_ids(self) -> frozenset[str]:
        """The runs that the keeper launched, and has not seen end."""
        return await self._list(only_running=True)

    async def _list(self, *, only_running: bool) -> frozenset[str]:
        run_ids: list[str] = []
        while True:
            after = run_ids[-1] if run_ids else ""
            request = {"op": "list", "after": after, "only_running": only_running}
            reply, _ = await self._connection.call(request)
            run_ids += reply["runs"]
            if not reply["more"]:
                return frozenset(run_ids)

    async def launch(self, run: TaskRun[Any], program: Program) -> Started:
        self._connection.reports.listen(run.id, run.emit)
        request = {"op": "launch", "run": run.id, "logs": _describe_logs(run)}
        with _memory_file(protocol.encode(_describe(run, program, tty=False))) as fd:
            reply, _ = await self._connection.call(request, [fd])
        return Started(reply["pid"])

    @contextlib.asynccontextmanager
    async def open_logs(self, run: TaskRun[Any]) -> AsyncIterator[tuple[int, int]]:
        with contextlib.ExitStack() as stack:
            ends = []
            for index in range(2):
                keeper_end, task_end = map(stack.enter_context, socket.socketpair())
                await self._capture(run, keeper_end.fileno(), index)
                ends.append(task_end.fileno())
            yield ends[0], ends[1]

    async def capture(self, run: TaskRun[Any], stream_fd: int, *, framed: bool = True) -> None:
        await self._capture(run, stream_fd, None if framed else 0)

    async def capture_fifo(self, run: TaskRun[Any], fifo_fd: int, holds: str) -> None:
        await self._capture(run, fifo_fd, {"stdout": 0, "stderr": 1, "cri": None}[holds])

    async def _capture(self, run: TaskRun[Any], stream_fd: int, only: int | None) -> None:
        self._connection.reports.listen(run.id, run.emit)
        request = {"op": "capture", "run": run.id, "logs": _describe_logs(run), "only": only}
        with _memory_file(b"") as checkpoint_fd:
            await self._connection.call(request, [stream_fd, checkpoint_fd])

    async def wait(self, run: TaskRun[Any]) -> ExitResult:
        return await self.wait_run(run.id)

    async def wait_run(self, run_id: str) -> ExitResult:
        reply, _ = await self._connection.call({"op": "wait", "run": run_id})
        if reply["fault"]:
            return ExitResult(exit_code=None, message=describe_fault(reply["fault"]))
        if reply["status"] is None:
            message = "the task ended while no keeper was watching it"
            return ExitResult(exit_code=None, message=message)
        code = os.waitstatus_to_exitcode(reply["status"])
        exit_code = 128 - code if code < 0 else code
        return ExitResult(exit_code=exit_code, signal=max(0, -code), message=reply["setup_error"])

    async def wait_logged(self, run: TaskRun[Any]) -> None:
        await self._connection.call({"op": "wait_logged", "run": run.id})

    async def signal(self, run: TaskRun[Any], signal: Signals) -> None:
        await self.signal_run(run.id, signal)

    async def signal_run(self, run_id: str, signal: Signals) -> None:
        await self._connection.call({"op": "signal", "run": run_id, "signal": int(signal)})

    async def find(self, run: TaskRun[Any]) -> Started | None:
        self._connection.reports.listen(run.id, run.emit)
        reply, _ = await self._connection.call({"op": "find", "run": run.id})
        return Started(reply["pid"]) if reply["found"] else None

    async def forget(self, run: TaskRun[Any]) -> None:
        await self.forget_run(run.id)

    async def forget_run(self, run_id: str) -> None:
        await self._connection.call({"op": "forget", "run": run_id})
        self._connection.drop_backups(run_id)
        self._connection.reports.forget(run_id)

    @contextlib.asynccontextmanager
    async def exec(
        self, run: TaskRun[Any], program: Program, *, tty: bool
    ) -> AsyncIterator[ExecSession]:
        session_id = f"exec.{os.urandom(8).hex()}"
        request = {"op": "exec", "run": session_id, "parent": run.id}
        try:
            with _memory_file(protocol.encode(_describe(run, program, tty=tty))) as fd:
                _, fds = await self._connection.call(request, [fd])
            if len(fds) != (1 if tty else 3):
                protocol.close_all(fds)
                raise DriverError("cannot run a command in the task: it was killed as it started")
            session = KeeperExecSession(fds, lambda: self.wait_run(session_id))
            async with contextlib.aclosing(session):
                yield session
        finally:
            with (
                trio.CancelScope(shield=True, relative_deadline=_END_SESSION_TIMEOUT_S),
                contextlib.suppress(DriverError),
            ):
                await self._connection.call({"op": "forget", "run": session_id})
            self._connection.reports.forget(session_id)


@contextlib.asynccontextmanager
async def open_keeper(
    directory: Path, *, outlive: bool, launcher: Sequence[str] = ()
) -> AsyncIterator[KeeperClient]:
    """Connect to the keeper in `directory`, or start one.

    Without `outlive`, it kills its tasks and exits when this block or this process ends.
    `launcher` is a command to start each keeper through.
    """
    # Shielded, so that a cancelled caller can still clean up through the keeper.
    serving = trio.CancelScope(shield=True)

    async def serve() -> None:
        with serving:
            await connection.serve()

    failure = None
    connection = KeeperConnection(directory, outlive=outlive, launcher=launcher)
    async with contextlib.aclosing(connection):
        await connection.connect()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve)
            try:
                yield KeeperClient(connection)
            except Exception as error:  # The nursery would wrap it in a group.
                failure = error
            finally:
                serving.cancel()
    if failure:
        raise failure


@contextlib.contextmanager
def _memory_file(content: bytes) -> Iterator[int]:
    with open(linux.memfd_create("corelet"), "wb") as file:
        file.write(content)
        file.flush()
        yield file.fileno()


def _describe_logs(run: TaskRun[Any]) -> Message:
    return {**attrs.asdict(run.logs), "directory": str(run.logs.directory.absolute())}


def _describe(run: TaskRun[Any], program: Program, *, tty: bool) -> Message:
    if not program.argv:
        raise DriverError("cannot run an empty command")
    dirs = run.dirs
    own_dirs = [str(dirs.local.absolute()), str(dirs.root.absolute())]
    network = run.network
    files = {"/etc/resolv.conf": run.resolv_conf, "/etc/hosts": network and network.hosts}
    etc_files = {inside: str(path.absolute()) for inside, path in files.items() if path}
    sandbox = None
    if program.sandbox:
        own_dirs = ["/local", "/"]
        writable = {
            "alloc": dirs.alloc,
            "local": dirs.local,
            "secrets": dirs.secrets,
            "tmp": dirs.root / "tmp",
        }
        sandbox = {
            "root": str(dirs.root.absolute()),
            "binds": dict(program.sandbox.binds),
            "writable": {name: str(path.absolute()) for name, path in writable.items()},
            "capabilities": sorted(program.sandbox.capabilities),
            "devices": run.device_files,
            "etc_files": etc_files,
            "mounts": [(mount.target, str(mount.source), mount.read_only) for mount in run.mounts],
            "host_pid": program.sandbox.host_pid,
            "host_ipc": program.sandbox.host_ipc,
            "huge_page_size": next((size for size, n in run.limits.huge_pages.items() if n), ""),
            "shm_bytes": program.sandbox.shm_bytes,
        }
    return {
        "argv": program.argv,
        "env": {**program.env, **run.cgroup.marker},
        "cwd": str(Path(program.cwd).absolute()),
        "own_dirs": own_dirs,
        "task_dir": str(dirs.root.absolute()),
        "user": program.user,
        "denied_uids": program.denied_uids,
        "denied_gids": program.denied_gids,
        "oom_score_adj": program.oom_score_adj,
        "ulimits": dict(program.ulimits),
        "realtime": (run.limits.realtime_policy, run.limits.realtime_priority),
        "join_files": run.cgroup.join_files,
        "cpus": None if run.cgroup.path else list(run.cpus),
        "netns": network and str(network.path.absolute()),
        "hostname": network and network.hostname,
        "etc_files": etc_files,
        "sandbox": sandbox,
        "tty": tty,
    }
