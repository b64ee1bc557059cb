"""The life of one run inside the keeper."""

import contextlib
import functools
import os
import signal
import socket
import stat
import time
from collections.abc import Callable

from . import access, child, faults, journal, linux, protocol, reaper
from .fifo_stream import FifoStream
from .journal import JournalEntry, ProcessId
from .logs import STREAMS, RotatedLog
from .loop import EventLoop
from .losses import LossReporter
from .protocol import KeeperError, Message
from .sandbox import attempting
from .sources import FifoSource, FramedSource, Source, drain

Backup = tuple[Message, list[int]]

_REAP_TIMEOUT_S = 2.0  # For another process to reap an adopted task and save its status.
_OWN_REAPER_TIMEOUT_S = 30.0  # One of ours will, but may be busy with another task's output.
_REAP_POLL_S = 0.005


class KeptRun:
    """A run that the keeper holds: a process or captured streams, and their logs."""

    def __init__(
        self, run_id: str, loop: EventLoop, on_report: Callable[["KeptRun"], None]
    ) -> None:
        self.id = run_id
        self.record: JournalEntry | None = None
        self.is_running = False
        self.status: int | None = None  # A wait status. None after the end means unknown.
        self.error = ""  # Why it never started.
        self.fault = ""  # What went wrong in serving it, for which it was killed.
        self.session_fds: list[int] = []
        self.streams: dict[str, FramedSource | FifoStream] = {}
        self._loop = loop
        self._log_spec: Message = {}
        self._logs: list[RotatedLog] = []
        self._send_report = functools.partial(on_report, self)
        self._losses = LossReporter(loop, self._logs, self._send_report)
        self._fifos: list[FifoSource] = []
        self._pidfd: int | None = None
        self._setup: socket.socket | None = None
        self._waiters: list[tuple[Callable[[], bool], Callable[[], object]]] = []

    @property
    def is_starting(self) -> bool:
        return self._setup is not None

    @property
    def parent(self) -> str | None:
        return self.record.parent if self.record else None

    def report(self) -> Message | None:
        totals = self._losses.totals()
        is_needed = totals["lost_bytes"] or self.fault
        return {"run": self.id, "fault": self.fault, **totals} if is_needed else None

    def setup_error(self) -> str:
        """Why the run never began, if its keeper died before it could be told."""
        return journal.load_setup_error(self.id) if self.status else ""

    def guarded(self, step: Callable[[], object], fd: int | None = None) -> None:
        """Call `step`. A fault ends this run and no other, and `fd` is then not watched."""
        try:
            step()
        except Exception as error:
            faults.log(error)
            if fd is not None:
                self._loop.unwatch(fd)
            self._give_up(repr(error)[:500])

    def _give_up(self, fault: str) -> None:
        self.fault = self.fault or fault
        if self.record and self.is_running:
            self.record.kill()
        self.is_running = False
        if self.is_starting:
            self.error = f"cannot start the task: a fault in the keeper: {fault}"
            self._end_setup()
        for key in list(self.streams):
            self._close_stream(key)
        self._send_report()
        self._notify()

    def _watch(self, fd: int, step: Callable[[], object]) -> None:
        self._loop.watch(fd, lambda: self.guarded(step, fd))

    def when(self, condition: Callable[[], bool], action: Callable[[], object]) -> None:
        self._waiters.append((condition, action))
        self._notify()

    def _notify(self) -> None:
        while ready := next((waiter for waiter in self._waiters if waiter[0]()), None):
            self._waiters.remove(ready)
            ready[1]()

    def backups(self) -> list[Backup]:
        """What must stay open if this keeper dies, as requests to the next."""
        capture = {"op": "capture", "run": self.id, "logs": self._log_spec}
        found: list[Backup] = [
            ({**capture, "key": key, "only": stream.only}, [stream.fd, stream.checkpoint_fd])
            for key, stream in self.streams.items()
        ]
        if self._pidfd is not None and self._fifos:
            fds = [self._pidfd, *(fifo.fd for fifo in self._fifos)]
            found.append(({"op": "adopt", "run": self.id, "key": "process"}, fds))
        return found

    def open_logs(self, logs: Message) -> None:
        """Make the first files now, so that a task does not start with nowhere to write."""
        self._use_logs(logs)
        for log in self._logs:
            with attempting(f"write logs in {logs['directory']}"):
                if not log.disabled:
                    log.open()

    def _use_logs(self, logs: Message) -> None:
        if not self._logs:
            self._log_spec = logs
            self._logs += [RotatedLog(logs, stream) for stream in STREAMS]

    def _open_fifos(self) -> None:
        for stream, log in zip(STREAMS, self._logs, strict=True):
            fifo = FifoSource(journal.path(self.id, stream), log)
            self._fifos.append(fifo)
            self._watch(fifo.fd, functools.partial(self._pump_fifo, fifo))

    def _pump_fifo(self, fifo: FifoSource) -> None:
        self._loop.note_output(fifo.pump())
        self._losses.check()

    def fork(self, spec: child.LaunchSpec, parent: "KeptRun | None") -> None:
        """Make the processes and record them. They wait for `release`."""
        if parent is None:
            journal.create(self.id)
            self._open_fifos()
            forked = child.fork(spec)
        else:
            forked = parent._fork_inside(spec)
        self._setup = forked.status
        self.is_running = True
        self.record = JournalEntry(
            boot_id=linux.boot_id(),
            token=spec.token,
            task=ProcessId.of_child(forked.task),
            holder=ProcessId.of_child(forked.holder) if forked.holder else None,
            logs=self._log_spec or None,
            parent=parent.id if parent else None,
        )
        self._pidfd = linux.pidfd_open(forked.task)
        try:
            if parent:
                journal.create(self.id)
            journal.save(self.id, self.record)
        except OSError:
            if parent is None:  # A session may be just what is needed to clear a full disk.
                raise

    def _fork_inside(self, spec: child.LaunchSpec) -> child.Forked:
        record = self.record
        inside = (record.holder or record.task).open() if record and self.is_running else None
        if record is None or inside is None:
            raise KeeperError("cannot run a command in the task: it is not running")
        with linux.closing(inside):
            if spec.program["cpus"] is not None:  # It may have been moved since its start.
                spec.program["cpus"] = os.sched_getaffinity(record.task.pid)
            return child.fork(spec, inside=inside)

    def release(self) -> None:
        assert self._setup
        self._setup.setblocking(False)
        with contextlib.suppress(OSError):
            self._setup.send(b"!")
        self._watch(self._setup.fileno(), self._read_setup)

    def _read_setup(self) -> None:
        assert self._setup
        try:
            packet, fds = protocol.receive(self._setup)
        except BlockingIOError:
            return
        self.session_fds += fds
        if packet:
            self.error = protocol.decode(packet).get("error", "")
        if self.error or not packet:
            self._end_setup()
            self._notify()

    def _end_setup(self) -> None:
        if self._setup:
            self._loop.unwatch(self._setup.fileno())
            self._setup.close()
            self._setup = None

    def restore(self, record: JournalEntry) -> None:
        """Take over an earlier keeper's run. Its process is not our child."""
        self.record = record
        if record.logs:
            self._use_logs(record.logs)
            with contextlib.suppress(OSError):  # The task matters more than its output.
                self._open_fifos()
        self.is_running = True
        self._pidfd = record.task.open()
        if self._pidfd is None:
            self._collect(deadline=0)
        else:
            self._watch(self._pidfd, self._adopted_task_ended)
            if record.version == 1 and record.logs:
                with contextlib.suppress(OSError):
                    self._admit_user(record.task.pid)

    def _admit_user(self, pid: int) -> None:
        """Version 1 left allocations open to all. This task must still get in once it is closed."""
        alloc_dir = os.path.dirname(os.path.dirname(self._log_spec["directory"]))  # alloc/logs
        task_dir = os.path.join(alloc_dir, self._log_spec["prefix"])
        sees_host = os.path.samefile(f"/proc/{pid}/root", "/")
        (access.admit if sees_host else access.keep_own)(task_dir, linux.effective_uid(pid))

    def _adopted_task_ended(self) -> None:
        assert self.record and self._pidfd is not None
        self._loop.unwatch(self._pidfd)
        with contextlib.suppress(OSError):  # It was there a moment ago, so the group is its own.
            os.killpg(self.record.task.pid, signal.SIGKILL)
        is_ours = reaper.reaper_of(self.record.task)
        self._collect(time.monotonic() + (_OWN_REAPER_TIMEOUT_S if is_ours else _REAP_TIMEOUT_S))

    def _collect(self, deadline: float) -> None:
        assert self.record
        if not self.is_running:
            return
        is_reaped = not self.record.task.exists()
        status = journal.load_status(self.id)
        if status is None and self._pidfd is not None:
            status = linux.reaped_status(self._pidfd)
        if status is None and not is_reaped and time.monotonic() < deadline:
            self._loop.later(_REAP_POLL_S, lambda: self.guarded(lambda: self._collect(deadline)))
        else:
            self.ended(status)

    def learn_status(self, pidfd: int) -> None:
        """Ask the agent's backup pidfd how the task ended while there was no keeper."""
        unknown = not self.is_running and self.status is None
        if unknown and (status := linux.reaped_status(pidfd)) is not None:
            self.ended(status)

    def ended(self, status: int | None) -> None:
        """Record the task's end. Our own child is reaped only later, so its pid is not reused."""
        assert self.record
        if status is not None:
            journal.save_status(self.id, status)
        self.record.kill()
        for fifo in self._fifos:
            drain(fifo)
        self._losses.flush()
        self.is_running, self.status = False, status
        self._notify()

    def signal(self, number: int) -> None:
        if self.is_running and self._pidfd is not None:
            with attempting("signal the task"), contextlib.suppress(ProcessLookupError):
                linux.pidfd_send_signal(self._pidfd, number)

    def capture(self, logs: Message, only: int | None, stream_fd: int, checkpoint_fd: int) -> None:
        facts = os.fstat(stream_fd)
        source = FifoStream if stat.S_ISFIFO(facts.st_mode) else FramedSource
        if source is FramedSource and not stat.S_ISSOCK(facts.st_mode):
            raise KeeperError("cannot log the task's output: the stream must be a socket or a FIFO")
        key = str(facts.st_ino)
        if key not in self.streams:
            self._use_logs(logs)
            with attempting("log the task's output"):
                stream = source(stream_fd, checkpoint_fd, self._logs, only)
            self.streams[key] = stream
            for log in self._logs:
                log.position()  # Makes the file, so that a silent task has a log to follow.
            self._watch(stream.fd, lambda: self._pump_stream(key))

    def _pump_stream(self, key: str) -> None:
        self._loop.note_output(self.streams[key].pump())
        self._losses.check()
        if self.streams[key].ended:
            self._close_stream(key)
            self._notify()

    def _close_stream(self, key: str) -> None:
        stream = self.streams.pop(key)
        self._loop.unwatch(stream.fd)
        stream.close()

    def close(self) -> None:
        """Log what is left, let go of everything, and answer whoever still waits."""
        if self.record and self.is_running:
            self.record.kill()
        self.is_running = False
        self._end_setup()
        sources: list[Source] = [*self.streams.values(), *self._fifos]
        for source in sources:
            try:
                drain(source)
            except Exception as error:  # The run must go all the same.
                faults.log(error)
        self._losses.flush()
        for key in list(self.streams):
            self._close_stream(key)
        for fifo in self._fifos:
            self._loop.unwatch(fifo.fd)
            fifo.close()
        if self._pidfd is not None:
            self._loop.unwatch(self._pidfd)
            os.close(self._pidfd)
        protocol.close_all(self.session_fds)
        self._fifos, self.session_fds, self._pidfd = [], [], None
        for log in self._logs:
            log.close()
        journal.remove(self.id)
        self._notify()
