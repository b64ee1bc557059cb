"""Jobs for any agent that serves Nomad's API.

Tasks are busybox shells whose first instruction writes the clock to a file, a *stamp*. So a time
of start does not depend on when the agent reports it.
"""

import contextlib
import functools
import json
import random
import secrets
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from benchmarks._processes import BUSYBOX, MARK
from integration.support import podman
from integration.support.engine import IMAGE

T = TypeVar("T")
Task = Mapping[str, Any]

_PATIENCE_S = 120
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(probe: Callable[[], T | None], interval_s: float = 0.05) -> T:
    """The first true result of `probe`."""
    deadline = time.monotonic() + _PATIENCE_S
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting in {probe}")
        time.sleep(interval_s)
    return result


def fetch(url: str, method: str = "GET", body: object = None) -> bytes:
    """Each on a connection of its own, as a command's would be."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    with _DIRECT.open(request, timeout=_PATIENCE_S) as reply:
        content: bytes = reply.read()
        return content


def shell_task(driver: str, name: str, script: str, *, hook: str = "", cores: int = 0) -> Task:
    config = {"command": BUSYBOX, "args": ["sh", "-c", script, MARK]}
    if driver == "docker":
        config |= {"image": IMAGE, "network_mode": "host"}
    elif driver == "podman":
        config |= {"image": podman.IMAGE, "network_mode": "host"}
    return {
        "Name": name,
        "Driver": driver,
        "Config": config,
        "Resources": {"MemoryMB": 32, **({"Cores": cores} if cores else {"CPU": 10})},
        "Lifecycle": {"Hook": hook} if hook else None,
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
    }


def stamp(name: str) -> str:
    return f"echo $EPOCHREALTIME > $NOMAD_ALLOC_DIR/{name}"


def quiet_task(driver: str, *, cores: int = 0) -> Task:
    """It stamps `main`, sleeps, and stamps `signalled` when it is told to stop."""
    script = f"{stamp('main')}; trap '{stamp('signalled')}; exit 0' INT TERM; sleep 86400 & wait"
    return shell_task(driver, "main", script, cores=cores)


@attrs.frozen
class Job:
    address: str
    id: str
    count: int
    submitted_at: float

    def summary(self) -> Mapping[str, int]:
        counts: dict[str, int] = self._get(f"/v1/job/{self.id}/summary")["Summary"]["g"]
        return counts

    def wait(self, state: str) -> float:
        """The time at which the API first showed every allocation in that state."""

        def is_reached() -> bool:
            summary = self.summary()
            if summary["Failed"]:
                allocs = self._get(f"/v1/job/{self.id}/allocations")
                failed = next(alloc for alloc in allocs if alloc["ClientStatus"] == "failed")
                raise RuntimeError(f"an allocation failed: {failed['TaskStates']}")
            return summary[state] == self.count

        return self._time_of(is_reached)

    def stop(self) -> float:
        """How long it took until the API showed it stopped."""

        def is_stopped() -> bool:
            summary = self.summary()
            return not (summary["Running"] or summary["Starting"])

        asked_at = time.time()
        fetch(f"{self.address}/v1/job/{self.id}", "DELETE")
        return self._time_of(is_stopped) - asked_at

    def clocks(self, name: str) -> list[list[float]]:
        """For each allocation, the readings in its file of that name."""

        def read(alloc_id: str) -> list[float]:
            # Nomad answers 200 with an error's text while the file is not there.
            with contextlib.suppress(ValueError, urllib.error.HTTPError):
                text = fetch(f"{self.address}/v1/client/fs/cat/{alloc_id}?path=alloc/{name}")
                return [float(line) for line in text.split()]
            return []

        stubs = self._get(f"/v1/job/{self.id}/allocations")
        return [until(functools.partial(read, stub["ID"])) for stub in stubs]

    def stamped_at(self, name: str) -> float:
        """By the last of its allocations."""
        return max(readings[0] for readings in self.clocks(name))

    def _time_of(self, condition: Callable[[], bool]) -> float:
        until(condition, 0.02 if self.count == 1 else 0.2)
        return time.time()

    def _get(self, path: str) -> Any:
        return json.loads(fetch(self.address + path))


def submit(address: str, tasks: Sequence[Task], *, kind: str = "service", count: int = 1) -> Job:
    """A task that fails stays failed, so that no figure hides a second try."""
    job_id = f"{MARK}-{secrets.token_hex(4)}"
    group = {
        "Name": "g",
        "Count": count,
        "Tasks": tasks,
        "EphemeralDisk": {"SizeMB": 10},
        "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
    }
    spec = {"ID": job_id, "Name": job_id, "Type": kind, "TaskGroups": [group]}
    job = Job(address, job_id, count, time.time())
    fetch(f"{address}/v1/jobs", "POST", {"Job": spec})
    return job


@contextlib.contextmanager
def running(
    address: str, tasks: Sequence[Task], *, kind: str = "service", count: int = 1
) -> Iterator[Job]:
    """A job that is purged when the block ends."""
    time.sleep(random.uniform(0.3, 0.6))  # So as not to fall in step with the agent's timers.
    job = submit(address, tasks, kind=kind, count=count)
    try:
        yield job
    finally:
        job.stop()
        fetch(f"{address}/v1/job/{job.id}?purge=true", "DELETE")
