"""An agent under a cap, with an owner and a shared task that nothing may disturb."""

import contextlib
import os
import re
import uuid
from pathlib import Path

import attrs

from integration.chaos.leftovers import count_descriptors
from integration.chaos.observer import CORES, MARK, observing
from integration.stress.cap import LONGEST_S, open_cap
from integration.support.agent import open_agent, wait_until
from integration.support.counter import NO_RESCHEDULING, ONE_CORE, Counter
from integration.support.running import job, task
from tests.support import require

# Far below what any of the unruly would cost if it were kept.
MOST_GROWTH_MB = 40


@attrs.frozen
class Scene:
    agent: object
    cap: object
    mark: str
    bystanders: list

    @property
    def pids(self):
        return [self.agent.process.pid, *self.agent.helpers("keeper")]

    def submit(self, script, *, driver="raw_exec", body=""):
        """A shared task. Returns the job's id."""
        self.cap.verify([*self.pids, *(one.pid for one in self.bystanders)])
        return self.agent.submit(self.describe(script, driver=driver, body=body))

    def describe(self, script, *, driver="raw_exec", body="", cores=0):
        main = task("main", script, driver=driver, body=_marked(self.mark, cores) + body)
        return job(f"unruly-{uuid.uuid4().hex[:8]}", main, group=NO_RESCHEDULING)

    def state(self, job_id):
        states = (alloc["TaskStates"] or {} for alloc in self.agent.allocs(job_id))
        return next(states, {}).get("main", {"Events": [], "Restarts": 0, "State": "pending"})

    def folder(self, job_id):
        (alloc,) = wait_until(lambda: self.agent.allocs(job_id), "an allocation")
        return self.agent.data_dir / "alloc" / alloc["ID"] / "alloc"

    def check_bystanders(self):
        """Through the API, which so has to answer."""
        for counter in self.bystanders:
            counter.check_undisturbed()

    @contextlib.contextmanager
    def bounded(self):
        """The agent and the keeper live through the block, in little more memory than before."""
        pids = self.pids
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak so far.
        before = [peak_mb(pid) for pid in pids]
        yield
        assert self.pids == pids and self.agent.is_running
        growth = [peak_mb(pid) - earlier for pid, earlier in zip(pids, before, strict=True)]

        assert max(growth) < MOST_GROWTH_MB, f"the agent and the keeper grew by {growth} MB"

    @contextlib.contextmanager
    def leaking_no_descriptor(self):
        before = count_descriptors(self.agent)
        yield
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not count_descriptors(self.agent) - before)
        leaked = count_descriptors(self.agent) - before
        assert not leaked, f"descriptors were left open: {leaked}"

    def remove(self, job_id):
        folder = self.folder(job_id)
        self.agent.call("DELETE", f"/v1/job/{job_id}?purge=true")
        wait_until(lambda: not folder.exists(), "the allocation to be removed")


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def _marked(mark, cores):
    return f'env {{\n{MARK} = "{mark}"\n{CORES} = "{cores}"\n}}\n'


@contextlib.contextmanager
def open_scene(*, longest_s=LONGEST_S, **options):
    """At its end, the bystanders must have kept their cpus and all their output."""
    require(len(os.sched_getaffinity(0)) > 1, "an owner and its neighbours need two cpus")
    mark = uuid.uuid4().hex
    with open_agent(**options) as agent, open_cap(agent, longest_s=longest_s) as cap:
        try:
            with observing(mark, pause_s=0.05) as seen:
                bodies = _marked(mark, 1) + ONE_CORE, _marked(mark, 0)
                scene = Scene(agent, cap, mark, [Counter.start(agent, body=one) for one in bodies])
                yield scene
                scene.check_bystanders()
            assert seen["findings"] == []
            assert seen["comparisons"]
            for counter in scene.bystanders:
                counter.end()
                counter.check_end()
        finally:
            if agent.is_running:
                agent.purge()  # While the cap still holds.
