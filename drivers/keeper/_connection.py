"""The agent's connection to whichever keeper is alive, starting one when there is none."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Wakeup
from corelet.drivers._interface import DriverError
from corelet.drivers.keeper._process import linux, protocol
from corelet.drivers.keeper._process.journal import ProcessId
from corelet.drivers.keeper._process.protocol import Message
from corelet.drivers.keeper._reports import RunReports

_MAIN = str(Path(__file__).with_name("_main.py"))
# For the launcher and the interpreter. The keeper's forks enter tasks, so it holds no others.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
_CLOSED = "cannot reach the keeper: the agent is shutting down"
_CONNECT_TIMEOUT_S = 60.0
_EXIT_TIMEOUT_S = 15.0
_WHILE_LOCKED = Backoff(first_s=0.05, most_s=0.05)  # The last keeper still holds the directory.
_AFTER_FAILURE = Backoff(first_s=1, most_s=1)

_log = structlog.get_logger()


@attrs.define(eq=False)
class _Call:
    request: Message
    fds: Sequence[int]
    done: trio.Event = attrs.field(factory=trio.Event)
    reply: Message = attrs.field(factory=dict)
    reply_fds: list[int] = attrs.field(factory=list)


class KeeperConnection:
    """Carries calls to the keeper. One that is not answered is sent again to each new keeper."""

    def __init__(self, directory: Path, *, outlive: bool, launcher: Sequence[str] = ()) -> None:
        self.pid = 0
        self.reaper_pid = 0
        self.earlier_reapers: list[ProcessId] = []
        self.reports = RunReports()
        self._directory = directory.absolute()
        self._outlive = outlive
        self._launcher = launcher
        self._socket: socket.socket | None = None
        self._ids = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._unsent = deque[int]()
        self._has_unsent = Wakeup()
        self._backups: dict[str, dict[str, tuple[Message, list[int]]]] = {}  # By run, then key.
        self._is_closed = False

    async def call(self, request: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
        if self._is_closed:
            raise DriverError(_CLOSED)
        request_id = next(self._ids)
        call = self._calls[request_id] = _Call({**request, "id": request_id}, fds)
        self._unsent.append(request_id)
        self._has_unsent.set()
        try:
            await call.done.wait()
        except BaseException:
            protocol.close_all(call.reply_fds)
            raise
        finally:
            self._calls.pop(request_id, None)
        if "error" in call.reply:
            raise DriverError(call.reply["error"], recoverable=call.reply["recoverable"])
        return call.reply, call.reply_fds

    def drop_backups(self, run_id: str) -> None:
        for _, fds in self._backups.pop(run_id, {}).values():
            protocol.close_all(fds)

    async def connect(self) -> None:
        """Reach a keeper, and hand it what we kept for the last one."""
        try:
            await trio.to_thread.run_sync(_make_private, self._directory)
            with trio.fail_after(_CONNECT_TIMEOUT_S):
                async for _ in _WHILE_LOCKED.tries():
                    if await self._try_to_connect():
                        break
                    await self._start_keeper()
                    if await self._try_to_connect():
                        break
        except (OSError, trio.TooSlowError) as error:
            raise self._failure(str(error) or "it does not answer") from None

    def _failure(self, reason: str) -> DriverError:
        message = f"cannot use the keeper in {self._directory}: {reason}"
        return DriverError(message, recoverable=True)

    async def _start_keeper(self) -> None:
        python = [sys.executable, "-I", "-S", "-X", "utf8"]
        pidfds = [] if self._outlive else [linux.pidfd_open(os.getpid())]
        try:
            started = await trio.run_process(
                [*self._launcher, *python, _MAIN, self._directory, *map(str, pidfds)],
                stdout=subprocess.DEVNULL,
                stdin=subprocess.DEVNULL,
                capture_stderr=True,
                check=False,
                env={name: os.environ[name] for name in _INHERITED if name in os.environ},
                start_new_session=True,
                pass_fds=pidfds,
            )
        finally:
            protocol.close_all(pidfds)
        if started.returncode:
            reason = started.stderr.decode(errors="replace").strip()
            raise self._failure(reason or f"it ended with status {started.returncode}")

    async def _try_to_connect(self) -> bool:
        self._disconnect()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with linux.closing(os.open(self._directory, os.O_PATH | os.O_DIRECTORY)) as directory:
            try:  # The directory's own path may be too long for a socket address.
                self._socket.connect(f"/proc/self/fd/{directory}/{protocol.SOCKET_NAME}")
                hello = await self._say_hello()
            except (FileNotFoundError, ConnectionError, BlockingIOError):
                return False
        for run_id in hello["damaged"]:
            _log.warning("set aside a damaged keeper record", run=run_id, at=str(self._directory))
        if hello["version"] < protocol.VERSION:
            await self._end_older_keeper(hello["pid"])
            return False
        self.pid, self.reaper_pid = hello["pid"], hello["reaper_pid"]
        self.earlier_reapers = [ProcessId(*reaper) for reaper in hello["earlier_reapers"]]
        return True

    async def _say_hello(self) -> Message:
        hello = {"op": "hello", "version": protocol.VERSION, "outlive": self._outlive}
        reply = await self._exchange(hello, ())
        if reply["version"] < protocol.VERSION:  # In its own version, it hands us its backups.
            return await self._exchange({**hello, "version": reply["version"], "outlive": True}, ())
        if reply["version"] > protocol.VERSION:
            raise DriverError(
                f"cannot use the keeper in {self._directory}: it speaks version {reply['version']} "
                f"and this agent version {protocol.VERSION}. Run the corelet that started it, "
                "and stop its jobs first"
            )
        for run_id, key in [
            (run_id, key) for run_id, keys in self._backups.items() for key in keys
        ]:
            if backup := self._backups.get(run_id, {}).get(key):
                await self._exchange(*backup)
        return reply

    async def _end_older_keeper(self, pid: int) -> None:
        """Kill it. That loses nothing: we hold its streams, and its reaper gets its tasks."""
        _log.info("replacing the keeper of an earlier release; its tasks keep running", pid=pid)
        with linux.closing(linux.pidfd_open(pid)) as pidfd:
            if not os.path.samefile(f"/proc/{pid}/cwd", self._directory):  # noqa: ASYNC240
                raise self._failure("an earlier release started it in another pid namespace")
            linux.pidfd_send_signal(pidfd, signal.SIGKILL)
            await trio.lowlevel.wait_readable(pidfd)

    async def _exchange(self, request: Message, fds: Sequence[int]) -> Message:
        """Make one request, while no others are being sent."""
        assert self._socket
        await trio.lowlevel.wait_writable(self._socket)
        protocol.send(self._socket, {**request, "id": 0}, fds)
        reply, reply_fds = await self._receive_reply()
        protocol.close_all(reply_fds)
        return reply

    async def serve(self) -> None:
        """Carry calls and replies, from one keeper to the next."""
        while True:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_calls)
                with contextlib.suppress(OSError):
                    while True:
                        reply, fds = await self._receive_reply()
                        self._answer(reply.get("id", 0), reply, fds)
                nursery.cancel_scope.cancel()
            _log.warning("the keeper is gone; starting another", pid=self.pid)
            await self._reconnect()

    async def _reconnect(self) -> None:
        async for _ in _AFTER_FAILURE.tries():
            try:
                await self.connect()
                break
            except DriverError as error:
                _log.error(str(error))
                self._fail_calls(str(error), keep=("wait", "wait_logged"))

    def _fail_calls(self, reason: str, *, keep: Sequence[str] = ()) -> None:
        for request_id, call in list(self._calls.items()):
            if call.request["op"] not in keep:
                self._answer(request_id, {"error": reason, "recoverable": True}, [])

    def _answer(self, request_id: int, reply: Message, fds: list[int]) -> None:
        if call := self._calls.pop(request_id, None):
            call.reply, call.reply_fds = reply, fds
            call.done.set()
        else:
            protocol.close_all(fds)

    async def _send_calls(self) -> None:
        assert self._socket
        self._unsent = deque(self._calls)
        while True:
            while self._unsent:
                request_id = self._unsent.popleft()
                if (call := self._calls.get(request_id)) is None:
                    continue  # Its caller has left, and closed its descriptors.
                try:
                    protocol.send(self._socket, call.request, call.fds)
                except BlockingIOError:
                    self._unsent.appendleft(request_id)
                    await trio.lowlevel.wait_writable(self._socket)
                except ConnectionError:
                    return
                except Exception as error:
                    reply = {"error": str(self._failure(str(error))), "recoverable": True}
                    self._answer(request_id, reply, [])
            await self._has_unsent.wait()

    async def _receive_reply(self) -> tuple[Message, list[int]]:
        assert self._socket
        while True:
            try:  # A turn of the event loop for each would cost more than the message.
                packet, fds = protocol.receive(self._socket)
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self._socket)
                continue
            if not packet:
                raise ConnectionResetError
            try:
                message = protocol.decode(packet)
                if protocol.BACKUP in message:
                    self._keep_backup(message[protocol.BACKUP], fds)
                elif "report" in message:
                    self.reports.receive(message["report"])
                else:
                    return message, fds
            except Exception:  # It is about one run, and the others still need the connection.
                _log.exception("a fault in reading a message from the keeper")
                protocol.close_all(fds)

    def _keep_backup(self, backup: Message, fds: list[int]) -> None:
        of_run = self._backups.setdefault(backup["run"], {})
        if backup["key"] in of_run:
            protocol.close_all(fds)
        else:
            of_run[backup["key"]] = backup, fds

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    async def aclose(self) -> None:
        """Leave the keeper. One that is not to outlive us has gone on return, with its tasks."""
        self._is_closed = True
        self._fail_calls(_CLOSED)
        with contextlib.ExitStack() as stack:
            for run_id in self._backups:
                stack.callback(self.drop_backups, run_id)
            pidfd = None
            if self.pid and not self._outlive:
                with contextlib.suppress(OSError):
                    pidfd = stack.enter_context(linux.closing(linux.pidfd_open(self.pid)))
            self._disconnect()
            if pidfd is not None:
                with trio.CancelScope(shield=True, relative_deadline=_EXIT_TIMEOUT_S):
                    await trio.lowlevel.wait_readable(pidfd)


def _make_private(directory: Path) -> None:
    """Close the directory, since whoever reaches the socket can run programs as our user."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.stat().st_uid != os.geteuid():
        raise PermissionError("the directory belongs to another user")
    directory.chmod(0o700)
