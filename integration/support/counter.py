"""A task that counts, to show that a fault cost it no restart, no cpu and no line of output."""

import contextlib
import uuid
from pathlib import Path

import attrs

from integration.support.agent import ApiError, has_ended, wait_until
from integration.support.running import job, mask_of, pids_of, task

CLEAN_START = ["Received", "Task Setup", "Started"]
ONE_CORE = "resources { cores = 1 }"
NOISE = "has been noisy for a minute"
NO_RESCHEDULING = "reschedule {\n attempts = 0\n unlimited = false\n}"
NOTE = "echo $NOMAD_TASK_NAME >> $NOMAD_ALLOC_DIR/trace"
# Counts until it is told to end, and then says how far it got.
COUNTER = """
    trap 'exit 1' INT TERM
    i=0
    until [ -e $NOMAD_ALLOC_DIR/end ]; do echo $((i += 1)); usleep 20000; done
    echo $i > $NOMAD_ALLOC_DIR/total
    exit 42
"""


@attrs.define
class Counter:
    """A running job of one COUNTER task."""

    agent: object
    job_id: str
    alloc_id: str
    pid: int
    cpus: set

    @classmethod
    def start(cls, agent, driver="raw_exec", body=""):
        agent.wait_driver(driver)
        name = f"count-{uuid.uuid4().hex[:8]}"
        alloc = agent.run(
            job(name, task("main", COUNTER, driver=driver, body=body), group=NO_RESCHEDULING)
        )
        (pid,) = wait_until(lambda: shells_of(name))
        return cls(agent, name, alloc["ID"], pid, mask_of(pid))

    @property
    def folder(self):
        return self.agent.data_dir / "alloc" / self.alloc_id / "alloc"

    def state(self):
        return self.agent.get(f"/v1/allocation/{self.alloc_id}")["TaskStates"]["main"]

    def events(self):
        """Tests that run beside this one can make its core noisy."""
        events = (one for one in self.state()["Events"] if NOISE not in one["DisplayMessage"])
        return [event["Type"] for event in events if event["Type"] != "Driver"]

    def check_undisturbed(self):
        # A signal goes through the driver, so its success proves that the task was adopted.
        wait_until(self._signal, "the task to be adopted")
        log = self.folder / "logs/main.stdout.0"
        size = log.stat().st_size
        wait_until(lambda: log.stat().st_size > size, "more output")
        assert shells_of(self.job_id) == [self.pid]
        assert mask_of(self.pid) == self.cpus
        assert [event for event in self.events() if event != "Signaling"] == CLEAN_START
        assert [one["ClientStatus"] for one in self.agent.allocs(self.job_id)] == ["running"]

    def end(self):
        (self.folder / "end").touch()
        wait_until(lambda: has_ended(self.pid), "the task to end")

    def terminated(self):
        self.agent.wait_alloc(self.job_id, "failed")
        (event,) = [event for event in self.state()["Events"] if event["Type"] == "Terminated"]
        return event

    def check_end(self):
        assert self.terminated()["ExitCode"] == 42
        total = int((self.folder / "total").read_text())
        lines = self.agent.logs(self.alloc_id, "main").splitlines()
        assert lines == [str(number) for number in range(1, total + 1)]

    def _signal(self):
        with contextlib.suppress(ApiError):
            body = {"Task": "main", "Signal": "SIGWINCH"}
            self.agent.call("PUT", f"/v1/client/allocation/{self.alloc_id}/signal", body)
            return True
        return False


def shells_of(job_id):
    """The job's processes that none of its others started: one for each copy of a task."""
    parents = {}
    for pid in pids_of(job_id):
        with contextlib.suppress(OSError):
            parents[pid] = int(stat_of(pid)[1])
    return [pid for pid, parent in parents.items() if parent not in parents]


def stat_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
