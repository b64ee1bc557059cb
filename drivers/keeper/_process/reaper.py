"""The keeper's parent, which sleeps unless the keeper is killed.

Only a parent learns how a process ended, before Linux 6.15. A killed keeper's tasks become this
process's children, and it saves their statuses for the next keeper.
"""

import contextlib
import os

from . import journal, linux
from .journal import Process
from .protocol import RefusalError


def reap_after(keeper_pid: int) -> None:
    ended = os.waitid(os.P_PID, keeper_pid, os.WEXITED | os.WNOWAIT)
    assert ended
    with contextlib.suppress(OSError):  # The agent kept the keeper off the reserved cpus.
        os.sched_setaffinity(0, os.sched_getaffinity(keeper_pid))
    os.waitpid(keeper_pid, 0)
    if linux.wait_status(ended) == 0:
        return
    tasks = {}
    for run_id in journal.run_ids():
        with contextlib.suppress(RefusalError):
            if record := journal.load(run_id):
                tasks[record.task] = run_id, record
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT):
            if found := tasks.pop(Process.of_child(ended.si_pid), None):
                journal.save_status(found[0], linux.wait_status(ended))
                found[1].kill()
            os.waitpid(ended.si_pid, 0)
