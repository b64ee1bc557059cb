"""What the keeper saves for its successor.

`run.ID/` holds `record`, `status` and the FIFOs `stdout` and `stderr`. Nothing is synced to disk:
no record means anything after a reboot.
"""

import contextlib
import fcntl
import os
import signal
import zlib
from typing import NamedTuple

from . import linux, protocol
from .protocol import KeeperError, Message

_PREFIX = "run."
_DAMAGED = "damaged"
_STATUS_BYTES = 16
_ERROR_BYTES = 2000


class ProcessId(NamedTuple):
    """Names one process in this boot: a pid is reused, but not with the same start time."""

    pid: int
    start_ticks: int

    @classmethod
    def of_child(cls, pid: int) -> "ProcessId":
        facts = linux.process_facts(pid)
        assert facts  # Only its parent can reap it.
        return cls(pid, facts.start_ticks)

    def exists(self) -> bool:
        facts = linux.process_facts(self.pid)
        return facts is not None and facts.start_ticks == self.start_ticks

    def open(self) -> int | None:
        """Open a pidfd, unless the process has been reaped."""
        try:
            pidfd = linux.pidfd_open(self.pid)
        except OSError:
            if self.exists():
                raise
            return None
        if self.exists():
            return pidfd
        os.close(pidfd)
        return None

    def kill(self) -> None:
        """Kill the process and the group that it leads."""
        if self.exists():
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(self.pid, signal.SIGKILL)


class JournalEntry(NamedTuple):
    """What is saved of a launch. Its field names are those of the `record` file."""

    boot_id: str
    token: str  # Tells this launch from another attempt at the same run.
    task: ProcessId
    holder: ProcessId | None  # Pid 1 of the task's pid namespace.
    logs: Message | None  # None for an exec session,
    parent: str | None  # which names its task's run here.
    version: int = protocol.VERSION  # Of the keeper that launched it.

    def kill(self) -> None:
        with contextlib.suppress(OSError):  # With no descriptor left, the agent's clean-up kills.
            self.task.kill()
            if self.holder:
                self.holder.kill()


def lock(directory: str = ".") -> int:
    """Take the directory until the descriptor is closed. `BlockingIOError` if another has it."""
    fd = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def folder(run_id: str) -> str:
    return f"{_PREFIX}{run_id}"


def path(run_id: str, name: str = "") -> str:
    return f"{folder(run_id)}/{name}"


def run_ids() -> list[str]:
    return [name.removeprefix(_PREFIX) for name in os.listdir() if name.startswith(_PREFIX)]


def create(run_id: str) -> None:
    os.makedirs(path(run_id), exist_ok=True)


def save(run_id: str, record: JournalEntry) -> None:
    # The status gets its room now, so that a full disk cannot lose it.
    write(path(run_id, "status"), b" " * _STATUS_BYTES)
    body = protocol.encode(record._asdict())
    write(path(run_id, "record.new"), b"%08x %b" % (zlib.crc32(body), body))
    os.rename(path(run_id, "record.new"), path(run_id, "record"))


def write(file: str, data: bytes) -> None:
    with linux.closing(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)) as fd:
        while data:
            data = data[os.write(fd, data) :]


def load(run_id: str, directory: str = ".") -> JournalEntry | None:
    """Read a run's record, if it has one. Raises `KeeperError` for a damaged one."""
    try:
        with open(f"{directory}/{path(run_id, 'record')}", "rb") as file:
            checksum, _, body = file.read(protocol.MAX_MESSAGE_BYTES).partition(b" ")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise KeeperError(f"cannot read the record: {error.strerror}") from None
    if checksum != b"%08x" % zlib.crc32(body):
        raise KeeperError("cannot read the record: its checksum is wrong")
    fields = protocol.decode(body)
    protocol.check_fields(fields, {"boot_id": str, "token": str})
    holder, logs, parent = (fields.get(name) for name in ("holder", "logs", "parent"))
    if not (isinstance(logs, dict | None) and isinstance(parent, str | None)):
        raise KeeperError("cannot read the record: it has another form")
    if logs is not None:
        protocol.check_logs(logs)
    task, holder = _process(fields.get("task")), None if holder is None else _process(holder)
    version = fields["version"] if type(fields.get("version")) is int else 1
    return JournalEntry(fields["boot_id"], fields["token"], task, holder, logs, parent, version)


def _process(saved: object) -> ProcessId:
    match saved:
        case [pid, ticks] if type(pid) is type(ticks) is int and 0 < pid < 2**31:
            return ProcessId(pid, ticks)
    raise KeeperError("cannot read the record: it names no process")


def save_status(run_id: str, status: int) -> None:
    with contextlib.suppress(OSError), open(path(run_id, "status"), "r+b") as file:
        file.write(b"%d %d" % (status, ~status))  # Twice, so that damage cannot read as success.


def load_status(run_id: str) -> int | None:
    with contextlib.suppress(OSError, ValueError), open(path(run_id, "status"), "rb") as file:
        status, inverse = map(int, file.read(_STATUS_BYTES).split())
        if status == ~inverse:
            return status
    return None


def open_setup_error(run_id: str) -> int:
    """Open the place, after the status, where a child writes a line on why it cannot start."""
    return os.open(path(run_id, "status"), os.O_WRONLY | os.O_APPEND)


def load_setup_error(run_id: str) -> str:
    """Give the first line, since the failure of one child makes the other fail too."""
    with contextlib.suppress(OSError), open(path(run_id, "status"), "rb") as file:
        file.seek(_STATUS_BYTES)
        return file.readline(_ERROR_BYTES).decode(errors="replace").strip()
    return ""


def set_aside(run_id: str) -> None:
    with contextlib.suppress(OSError):
        os.makedirs(_DAMAGED, exist_ok=True)
        os.rename(path(run_id, "record"), f"{_DAMAGED}/{run_id}")
    remove(run_id)


def remove(run_id: str) -> None:
    for name in ("record", "record.new", "status", "stdout", "stderr"):
        with contextlib.suppress(OSError):
            os.unlink(path(run_id, name))
    with contextlib.suppress(OSError):
        os.rmdir(os.path.realpath(folder(run_id)))
    with contextlib.suppress(OSError):
        os.unlink(folder(run_id))  # It is a link if the run came from another data directory.
