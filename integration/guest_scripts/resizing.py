"""A task that lends is resized beside a shared task and a borrower, while an observer watches.

It runs on a machine with six cpus or more, and prints what the kernel showed as JSON.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import uuid
from pathlib import Path

from corelet.cgroupslib import CpuSet
from integration.support.agent import open_agent, wait_until
from integration.support.counter import shells_of
from integration.support.running import IDLE, LOOP, job, mask_of, task

SAYS_ITS_SIZE = (
    "trap 'exit 0' INT TERM; trap '. $CORELET_SIZE_FILE; "
    f"echo told $NOMAD_CPU_CORES $NOMAD_MEMORY_LIMIT' HUP; echo ready; {LOOP}"
)
META = 'corelet_resize = "live"\ncorelet_resize_signal = "SIGHUP"\ncorelet_lend = "idle"'


class Resizable:
    """One job whose task says each size that it is told."""

    def __init__(self, agent, driver, cores, memory_mb, script=SAYS_ITS_SIZE):
        self.agent, self.driver, self.script = agent, driver, script
        self.name = f"db-{uuid.uuid4().hex[:8]}"
        agent.wait_driver(driver)
        self.alloc_id = agent.run(self.text(cores, memory_mb))["ID"]
        wait_until(lambda: "ready" in agent.logs(self.alloc_id, "t"), "the task's handlers")
        self.pid = shells_of(self.name)[0]

    def text(self, cores, memory_mb):
        body = f"resources {{\ncores = {cores}\nmemory = {memory_mb}\n}}\nmeta {{\n{META}\n}}"
        return job(self.name, task("t", self.script, driver=self.driver, body=body), type="service")

    def ask(self, cores, memory_mb):
        self.agent.submit(self.text(cores, memory_mb))

    def wait_told(self, memory_mb):
        """Gives the cpus that the task found in its file."""

        def find():
            lines = map(str.split, self.agent.logs(self.alloc_id, "t").splitlines())
            return [words[1] for words in lines if words[::2] == ["told", str(memory_mb)]]

        try:
            return sorted(CpuSet.parse(wait_until(find, f"a resize to {memory_mb} MB")[-1]))
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.messages()}") from None

    def messages(self):
        events = self.agent.allocs(self.name)[-1]["TaskStates"]["t"]["Events"]
        return "\n".join(event["DisplayMessage"] for event in events)

    def memory_limits_mb(self):
        """The hard limits of the process's cgroup, and of each above it."""
        lines = [
            line.split(":", 2) for line in Path(f"/proc/{self.pid}/cgroup").read_text().split()
        ]
        places = {controllers: path for _, controllers, path in lines}
        if "memory" in places:
            own, name = Path(f"/sys/fs/cgroup/memory{places['memory']}"), "memory.limit_in_bytes"
        else:
            own, name = Path(f"/sys/fs/cgroup{places['']}"), "memory.max"
        texts = (path.read_text() for one in (own, *own.parents) if (path := one / name).exists())
        return sorted({int(text) >> 20 for text in texts if len(text) < 15 and text != "max\n"})


@contextlib.contextmanager
def watching_for_overlap(owner, neighbour):
    """Give the list of moments at which both had a cpu, with a count of looks at its head."""
    found, is_over = [0], threading.Event()

    def watch():
        while not is_over.wait(0.002):
            # Each cpu changes hands once in a resize, so one that the owner has both before and
            # after the neighbour is read was in both at once.
            if common := mask_of(owner) & mask_of(neighbour) & mask_of(owner):
                found.append(sorted(common))
            found[0] += 1

    (thread := threading.Thread(target=watch)).start()
    try:
        yield found
    finally:
        is_over.set()
        thread.join()


def start_shared(agent, driver, meta=""):
    name, body = f"web-{uuid.uuid4().hex[:8]}", f"resources {{ memory = 32 }}\nmeta {{ {meta} }}"
    agent.run(job(name, task("t", IDLE, driver=driver, body=body), type="service"))
    return wait_until(lambda: shells_of(name))[0]


def resize_beside_neighbours(agent, driver, sizes):
    db = Resizable(agent, driver, sizes[0], 64)
    neighbour = start_shared(agent, driver)
    borrower = start_shared(agent, driver, 'corelet_borrow = "idle"')

    def look(told):
        pids = {"owner": db.pid, "neighbour": neighbour, "borrower": borrower}
        masks = {name: sorted(mask_of(pid)) for name, pid in pids.items()}
        return masks | {"told": told, "pid": shells_of(db.name)[0], "memory": db.memory_limits_mb()}

    moments = [look(None)]
    with watching_for_overlap(db.pid, neighbour) as overlaps:
        for cores, memory_mb in zip(sizes[1:], (128, 48), strict=True):
            db.ask(cores, memory_mb)
            moments.append(look(db.wait_told(memory_mb)))
        if Path("/run/systemd/system").is_dir():
            subprocess.run(["systemctl", "daemon-reload"], check=True)
        agent.kill()
        agent.start()
        moments.append(look(moments[-1]["told"]))
    seen = {"moments": moments, "looks": overlaps[0], "overlaps": overlaps[1:]}
    seen |= {"allocs": len(agent.allocs(db.name)), "events": db.messages()}
    agent.purge()
    return seen


if __name__ == "__main__":
    with (
        contextlib.redirect_stdout(sys.stderr),
        open_agent(docker_host="unix:///run/docker.sock") as agent,
    ):
        results = {name: resize_beside_neighbours(agent, name, (2, 4, 1)) for name in sys.argv[1:]}
        results["log"] = agent.log
    results["cpus"] = sorted(os.sched_getaffinity(0))
    print(json.dumps(results))
