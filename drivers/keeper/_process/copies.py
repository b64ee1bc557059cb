"""For a data directory that is a copy: takes its running tasks over from the original's keeper.

A task's FIFOs cannot be copied, and its exit status is saved in the original. So the run's folder
becomes a link to the original's. The keeper's directory is two below the data directory, and an
agent holds a lock on the one between.
"""

import contextlib
import os
import select
import signal
from collections.abc import Iterator

from . import journal, linux, reaper
from .journal import JournalEntry
from .protocol import KeeperError

KEEPER_NAME = "corelet-keeper"

_EXIT_TIMEOUT_MS = 10_000


def take_over() -> None:
    tokens = _read_tokens(".")
    for pid, original in list(_other_keepers()) if tokens else ():
        with contextlib.suppress(OSError):
            shared = dict(_read_tokens(original).items() & tokens.items())
            if not shared:
                continue
            os.close(journal.lock(os.path.dirname(original)))  # Raises if an agent still uses it.
            if linux.process_name(pid) == KEEPER_NAME:
                _kill(pid)
            for run_id in shared:
                if not os.path.islink(folder := journal.folder(run_id)):
                    journal.remove(run_id)
                    os.symlink(os.path.join(original, folder), folder)


def with_own_logs(run_id: str, record: JournalEntry) -> JournalEntry:
    """Send further output of a run that was taken over to this data directory."""
    if not (record.logs and os.path.islink(folder := journal.folder(run_id))):
        return record
    original = os.path.normpath(f"{os.readlink(folder)}/../../..")
    logs = os.path.relpath(os.path.realpath(record.logs["directory"]), original)
    return record._replace(logs={**record.logs, "directory": os.path.abspath(f"../../{logs}")})


def _other_keepers() -> Iterator[tuple[int, str]]:
    """The keepers and reapers of our user, each with its directory."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            is_named = linux.process_name(pid) in (KEEPER_NAME, reaper.NAME)
            if is_named and linux.effective_uid(pid) == os.geteuid():
                directory = os.readlink(f"/proc/{pid}/cwd")
                if not os.path.samefile(directory, "."):
                    yield pid, directory


def _read_tokens(directory: str) -> dict[str, str]:
    """Read each run's token. A token is random, so only a copy has the same one."""
    tokens = {}
    for run_id in journal.run_ids():
        with contextlib.suppress(KeeperError):
            if record := journal.load(run_id, directory):
                tokens[run_id] = record.token
    return tokens


def _kill(pid: int) -> None:
    with linux.closing(linux.pidfd_open(pid)) as pidfd:
        linux.pidfd_send_signal(pidfd, signal.SIGKILL)
        poll = select.poll()
        poll.register(pidfd, select.POLLIN)
        poll.poll(_EXIT_TIMEOUT_MS)
