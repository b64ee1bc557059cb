"""Watches the tasks' real processes from outside, with no help from any agent."""

import contextlib
import threading
from collections import Counter, defaultdict
from pathlib import Path

import attrs

_EVERY_S = 0.1


@attrs.frozen
class Process:
    pid: int
    node: str
    job: str
    alloc_id: str
    alloc_name: str
    version: str


class Observer:
    """A task is one process, `/bin/busybox sleep MARK`, with NODE and VERSION in its `env`."""

    def __init__(self, mark):
        self._command = f"/bin/busybox\0sleep\0{mark}\0".encode()
        self.looks = 0
        self.twice = set()  # Each node and allocation name that had two processes at once.
        self.pids = defaultdict(set)  # By allocation id.
        self._fewest = {}

    def look(self):
        found = set()
        for folder in list(Path("/proc").glob("[0-9]*")):
            with contextlib.suppress(OSError, KeyError):
                if (folder / "cmdline").read_bytes() == self._command:
                    pairs = (folder / "environ").read_text().split("\0")
                    env = dict(pair.partition("=")[::2] for pair in pairs)
                    keys = "NODE", "NOMAD_JOB_ID", "NOMAD_ALLOC_ID", "NOMAD_ALLOC_NAME", "VERSION"
                    found.add(Process(int(folder.name), *(env[key] for key in keys)))
        return found

    def take_fewest(self, job):
        """The fewest of the job's instances that were running at once, since the last call."""
        return self._fewest.pop(job, None)

    @contextlib.contextmanager
    def watching(self, *jobs):
        done = threading.Event()

        def watch():
            while not done.wait(_EVERY_S):
                seen = self.look()
                places = Counter((one.node, one.alloc_name) for one in seen)
                self.twice |= {place for place, count in places.items() if count > 1}
                for one in seen:
                    self.pids[one.alloc_id].add(one.pid)
                for job in jobs:
                    count = len({one.alloc_name for one in seen if one.job == job})
                    self._fewest[job] = min(count, self._fewest.get(job, count))
                self.looks += 1

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
            assert thread.is_alive()
        finally:
            done.set()
            thread.join()
