"""Reserves huge pages and spins at real-time priority, under exec and docker."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from integration.support.agent import open_agent, wait_until
from integration.support.guest import CGROUPS, report
from integration.support.running import IDLE, job, mask_of, pids_of, task

CONFIG = """
client { disk_total_mb = 10000 }  # The guest's own would hold only four allocations.
corelet {
  max_realtime_priority = 50
  count_huge_pages      = true
}"""
DRIVERS = {"exec": "fifo:50", "docker": "rr:20"}
POOL = 16
# Takes 4 pages of 2 MB, then tries for a fifth.
TAKE = (
    "cd /dev/hugepages; for size in 8 2; do /bin/busybox fallocate -l ${size}M $size "
    f"&& echo got || echo refused; done; {IDLE}"
)
MAP = "import mmap; mmap.mmap(-1, 2 << 20, flags=mmap.MAP_PRIVATE | 0x40000)[0] = 1; print('got')"
SPIN = "/bin/busybox sh -c 'while :; do :; done' & echo spinning; while :; do :; done"


def submit(agent, name, script, *, driver="raw_exec", cores=0, **meta):
    keys = "".join(f'corelet_{key} = "{value}"\n' for key, value in meta.items())
    size = f"cores = {cores}" if cores else "cpu = 50"
    body = f"meta {{\n{keys}}}\nresources {{\n{size}\nmemory = 64\n}}"
    return agent.submit(job(name, task("t", script, driver=driver, body=body)))


def output(agent, name, lines=1, status="running"):
    alloc_id = agent.wait_alloc(name, status)["ID"]
    wait_until(lambda: agent.logs(alloc_id, "t").count("\n") >= lines, f"{name}'s output")
    return agent.logs(alloc_id, "t").split()


def why_blocked(agent, name):
    evaluations = json.dumps(agent.get(f"/v1/job/{name}/evaluations"))
    agent.call("DELETE", f"/v1/job/{name}?purge=true")
    return evaluations


def free_pages():
    return int(re.search(r"HugePages_Free: *(\d+)", Path("/proc/meminfo").read_text())[1])


def huge_pages(agent, seen):
    for driver in DRIVERS:
        submit(agent, f"pages-{driver}", TAKE, driver=driver, huge_pages="4x2MB")
    seen["taken"] = {driver: output(agent, f"pages-{driver}", 2) for driver in DRIVERS}
    seen["free while held"] = free_pages()
    if Path("/run/systemd/system").exists():
        subprocess.run(["systemctl", "daemon-reload"], check=True)
    script = f'{sys.executable} -IS -c "{MAP}" || echo refused'
    for name, meta in (("asked", {"huge_pages": "1x2MB"}), ("did not ask", {})):
        job_id = submit(agent, name.replace(" ", "-"), script, **meta)
        seen[name] = output(agent, job_id, status="complete")


def realtime(agent, seen):
    for driver, value in DRIVERS.items():
        submit(agent, f"spin-{driver}", SPIN, driver=driver, cores=1, realtime=value)
    for driver in DRIVERS:
        output(agent, f"spin-{driver}")
    seen["spinners"] = spinners()
    seen["watched"] = agent.get("/v1/corelet/cores/noise?duration=3s")["Cpus"]


def spinners():
    return {
        driver: [
            [os.sched_getscheduler(pid), os.sched_getparam(pid).sched_priority, *mask_of(pid)]
            for pid in pids_of(f"spin-{driver}")
        ]
        for driver in DRIVERS
    }


def after_a_crash(agent, seen):
    agent.kill()
    agent.start()
    seen["too many pages"] = why_blocked(agent, submit(agent, "more", IDLE, huge_pages="9x2MB"))
    seen["beside them"] = output(agent, submit(agent, "beside", "echo ran"), status="complete")
    seen["spinners after a crash"] = spinners()
    for driver in DRIVERS:
        agent.call("DELETE", f"/v1/job/pages-{driver}")
        agent.wait_alloc(f"pages-{driver}", "complete")
    seen["the last cpus"] = why_blocked(
        agent, submit(agent, "rest", IDLE, cores=os.cpu_count() - 2)
    )
    seen["own cpus"] = sorted(mask_of(agent.process.pid) | mask_of(agent.helpers("keeper")[0]))
    agent.purge()
    seen["left"] = [free_pages(), spinners()]
    seen["repairs"] = [line for line in agent.log.splitlines() if "repaired" in line]


def story(seen):
    Path("/proc/sys/vm/nr_hugepages").write_text(str(POOL))
    if (CGROUPS / "cpuset").exists():
        (hugetlb := CGROUPS / "hugetlb").mkdir()
        subprocess.run(["mount", "-t", "cgroup", "-o", "hugetlb", "none", hugetlb], check=True)
    with open_agent(config=CONFIG, docker_host="unix:///run/docker.sock") as agent:
        agent.wait_driver("docker")
        seen["attributes"] = agent.node()["Attributes"]
        for part in (huge_pages, realtime, after_a_crash):
            part(agent, seen)
    seen["closed"] = True


if __name__ == "__main__":
    report(story)
