"""The keeper's table of runs, and its answer to each request."""

import contextlib
import functools
import itertools
import json
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import child, copies, init_program, journal, linux, protocol, reaper
from .connection import AgentConnection
from .journal import ProcessId
from .loop import EventLoop
from .protocol import KeeperError, Message
from .run import KeptRun

_FIRST_AGENT_TIMEOUT_S = 30.0
_KILL_TIMEOUT_S = 5.0  # A process stuck in the kernel must not hold up its agent for ever.
# Enough for one more run, and then for those that are running to rotate their logs and to end.
_FREE_DESCRIPTORS = 32
_LIST_BYTES = protocol.MAX_MESSAGE_BYTES - 100  # The rest is for the reply's other fields.


class AgentRequest(NamedTuple):
    """One request, and the agent to answer."""

    agent: AgentConnection
    fields: Message
    fds: list[int]  # Closed when its handler returns.

    def reply(self, fds: Sequence[int] = (), **results: object) -> None:
        self.agent.send({"id": self.fields["id"], **results}, fds)


class KeeperServer:
    """Serves agents until none is connected and no run is left."""

    def __init__(self, listener: socket.socket, file_limit: tuple[int, int]) -> None:
        self._listener = listener
        self._file_limit = file_limit
        self._loop = EventLoop()
        self._runs: dict[str, KeptRun] = {}
        self._children: dict[int, KeptRun] = {}
        self._agents: set[AgentConnection] = set()
        self._damaged: list[str] = []
        self._expects_agent = True
        self._dies_with_agent = False
        self._has_had_hello = False

    def serve(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._loop.watch(woken, lambda: self._reap(woken))
        self._loop.watch(self._listener.fileno(), self._accept)
        self._loop.later(_FIRST_AGENT_TIMEOUT_S, self._stop_expecting)
        init_program.remove_if_stale()
        self._restore()
        while self._runs or self._agents or self._expects_agent:
            self._loop.turn()
        if self._dies_with_agent:
            _kill_descendants()
        with contextlib.suppress(OSError):
            os.unlink(protocol.SOCKET_NAME)

    def end_with(self, agent_pidfd: int) -> None:
        """End with that agent, even if it dies before it can say `hello`."""

        def agent_ended() -> None:
            self._loop.unwatch(agent_pidfd)
            if not self._has_had_hello:
                self._expects_agent, self._dies_with_agent = False, True
                for run in list(self._runs.values()):
                    self._drop(run)

        self._loop.watch(agent_pidfd, agent_ended)

    def _stop_expecting(self) -> None:
        self._expects_agent = False

    def _new_run(self, run_id: str) -> KeptRun:
        return KeptRun(run_id, self._loop, self._report)

    def _report(self, run: KeptRun) -> None:
        if report := run.report():
            for agent in self._agents:
                if agent.outlive is not None:
                    agent.send({"report": report})

    def _restore(self) -> None:
        copies.take_over()
        for run_id in journal.run_ids():
            try:
                record = journal.load(run_id)
            except KeeperError:
                journal.set_aside(run_id)
                self._damaged.append(run_id)
                continue
            if record and record.boot_id == linux.boot_id():
                run = self._runs[run_id] = self._new_run(run_id)
                run.guarded(functools.partial(run.restore, copies.with_own_logs(run_id, record)))
            else:
                journal.remove(run_id)

    def _reap(self, woken: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(woken, 4096)
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                run = self._children.pop(ended.si_pid, None)
                try:
                    if run and run.is_running:
                        run.guarded(functools.partial(run.ended, linux.wait_status(ended)))
                finally:
                    os.waitpid(ended.si_pid, 0)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            sock, _ = self._listener.accept()
            self._agents.add(AgentConnection(sock, self._loop, self._handle, self._agent_left))
            self._stop_expecting()

    def _agent_left(self, agent: AgentConnection) -> None:
        self._agents.remove(agent)
        if agent.outlive is not None:
            self._dies_with_agent = not agent.outlive
        for run in list(self._runs.values()):
            if agent.outlive is False or (run.parent and not self._agents):
                self._drop(run)

    def _handle(self, agent: AgentConnection, packet: bytes, fds: list[int]) -> None:
        request_id = None
        try:
            fields = protocol.decode(packet)
            request_id = fields["id"] if type(fields.get("id")) is int else None
            is_new = str(fields.get("run")) not in self._runs
            if is_new and fields.get("op") in ("launch", "exec", "capture"):
                _require_descriptors()  # First, as with none the request's own have not come.
            protocol.check_request(fields, len(fds))
            if agent.outlive is None and fields["op"] != "hello":
                raise KeeperError(f"cannot do {fields['op']}: no `hello` has been accepted")
            getattr(self, f"_on_{fields['op']}")(AgentRequest(agent, fields, fds))
        except Exception as error:  # No request may cost the other tasks their keeper.
            recoverable = isinstance(error, OSError)  # A full disk, or no pids or files left.
            known = isinstance(error, KeeperError)
            text = str(error) if known else f"cannot serve the task in the keeper: {error}"
            agent.send({"id": request_id, "error": text[:2000], "recoverable": recoverable})

    def _on_hello(self, request: AgentRequest) -> None:
        damaged = []
        if request.fields["version"] == protocol.VERSION:
            request.agent.outlive, self._has_had_hello = request.fields["outlive"], True
            damaged, self._damaged = self._damaged[:100], []
            for run in self._runs.values():
                self._send_backups(run, request.agent)
                self._report(run)
        tasks = [run.record.task for run in self._runs.values() if run.record]
        reapers = {reaper.reaper_of(task) for task in tasks if task.pid not in self._children}
        request.reply(
            version=protocol.VERSION,
            pid=os.getpid(),
            reaper_pid=os.getppid(),
            earlier_reapers=sorted(filter(None, reapers))[:100],
            damaged=damaged,
        )

    def _send_backups(self, run: KeptRun, agent: AgentConnection) -> None:
        for backup, fds in run.backups():
            agent.send({protocol.BACKUP: backup}, fds)

    def _on_launch(self, request: AgentRequest) -> None:
        run = self._runs.get(request.fields["run"]) or self._start(request, None)
        run.when(lambda: not run.is_starting, lambda: self._answer_start(request, run))

    def _on_exec(self, request: AgentRequest) -> None:
        parent = self._runs.get(request.fields["parent"])
        if parent is None:
            raise KeeperError("cannot run a command in the task: it is not running")
        if request.fields["run"] in self._runs:
            raise KeeperError("cannot run a command in the task: the keeper restarted. Try again")
        run = self._start(request, parent)
        run.when(lambda: not run.is_starting, lambda: self._answer_start(request, run))

    def _start(self, request: AgentRequest, parent: KeptRun | None) -> KeptRun:
        run = self._new_run(request.fields["run"])
        (program_fd,) = request.fds
        program = json.loads(os.pread(program_fd, os.fstat(program_fd).st_size, 0))
        spec = child.LaunchSpec(
            run.id, os.urandom(8).hex(), program, self._file_limit, bool(parent)
        )
        try:
            if parent is None:
                run.open_logs(request.fields["logs"])
                if program["sandbox"]:
                    init_program.install()
            run.fork(spec, parent)
            self._send_backups(run, request.agent)  # Before the task can write or end.
        except BaseException:
            run.close()
            raise
        assert run.record
        self._runs[run.id] = self._children[run.record.task.pid] = run
        run.release()
        return run

    def _answer_start(self, request: AgentRequest, run: KeptRun) -> None:
        if run.error:
            self._drop(run, lambda: request.reply(error=run.error, recoverable=False))
            return
        request.reply(run.session_fds, pid=_pid(run))
        protocol.close_all(run.session_fds)
        run.session_fds = []

    def _on_capture(self, request: AgentRequest) -> None:
        run = self._run_of(request)
        run.capture(request.fields["logs"], request.fields.get("only"), *request.fds)
        self._runs[run.id] = run
        self._send_backups(run, request.agent)
        request.reply()

    def _on_adopt(self, request: AgentRequest) -> None:
        run = self._runs.get(request.fields["run"])
        if run and run.record:
            run.learn_status(request.fds[0])
        request.reply()

    def _run_of(self, request: AgentRequest) -> KeptRun:
        """Find the request's run. An unknown one is given as empty, with an unknown end."""
        return self._runs.get(request.fields["run"]) or self._new_run(request.fields["run"])

    def _on_list(self, request: AgentRequest) -> None:
        tasks = [run for run in self._runs.values() if not run.parent]
        if request.fields["only_running"]:
            tasks = [run for run in tasks if run.is_running]
        later = sorted(run.id for run in tasks if run.id > request.fields["after"])
        sizes = itertools.accumulate(len(run_id) + len('"",') for run_id in later)
        count = sum(size <= _LIST_BYTES for size in sizes)
        request.reply(runs=later[:count], more=count < len(later))

    def _on_find(self, request: AgentRequest) -> None:
        run = self._run_of(request)

        def answer() -> None:
            request.reply(found=bool(run.record or run.streams) and not run.error, pid=_pid(run))

        run.when(lambda: not run.is_starting, answer)

    def _on_wait(self, request: AgentRequest) -> None:
        run = self._run_of(request)

        def answer() -> None:
            request.reply(status=run.status, fault=run.fault, setup_error=run.setup_error())

        run.when(lambda: not run.is_running, answer)

    def _on_wait_logged(self, request: AgentRequest) -> None:
        run = self._run_of(request)
        run.when(lambda: not run.streams, request.reply)

    def _on_signal(self, request: AgentRequest) -> None:
        self._run_of(request).signal(request.fields["signal"])
        request.reply()

    def _on_forget(self, request: AgentRequest) -> None:
        self._drop(self._run_of(request), request.reply)

    def _drop(self, run: KeptRun, then: Callable[[], object] = lambda: None) -> None:
        """Kill a run and its sessions, and once it has ended let go of it."""

        def close() -> None:
            if self._runs.get(run.id) is run:
                del self._runs[run.id]
                run.close()

        for session in [other for other in self._runs.values() if other.parent == run.id]:
            self._drop(session)
        if run.record and run.is_running:
            run.record.kill()
            self._loop.later(_KILL_TIMEOUT_S, close)
        run.when(lambda: not run.is_running, close)
        run.when(lambda: self._runs.get(run.id) is not run, then)


def _require_descriptors() -> None:
    taken: list[int] = []
    try:
        while len(taken) < _FREE_DESCRIPTORS:
            taken.append(os.dup(0))
    except OSError:
        raise OSError(
            "it is near its limit on open files. Stop some tasks, or raise the limit (LimitNOFILE "
            "under systemd), which holds from the next keeper on"
        ) from None
    finally:
        protocol.close_all(taken)


def _pid(run: KeptRun) -> int | None:
    return run.record.task.pid if run.record and run.is_running else None


def _kill_descendants() -> None:
    """Kill every descendant. As a subreaper we inherit the children of each one killed."""
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                facts = linux.process_facts(pid)
                if facts and facts.parent == os.getpid():
                    ProcessId(pid, facts.start_ticks).kill()
            time.sleep(0.005)
