"""The overlap case with podman, docker and exec tasks side by side, under an agent.

Two jobs each have a main task and a poststart sidecar with four cores, beside a shared neighbour
of each driver. It runs on a machine with 20 cpus, and prints what the kernel showed as JSON.
"""

import contextlib
import subprocess
from pathlib import Path

from integration.guest_scripts.overlap import print_mask
from integration.support.agent import CORELET, has_ended, open_agent, wait_until
from integration.support.guest import report
from integration.support.podman import open_podman, podman_task
from integration.support.running import IDLE, cgroup_of, job, mask_of, parse_cpus, pids_of, task

DRIVERS = ("podman", "docker", "exec")
JOBS = {"one": {"main": "podman", "side": "docker"}, "two": {"main": "exec", "side": "podman"}}
_SIDECAR = 'lifecycle {\nhook = "poststart"\nsidecar = true\n}\n'
_ONCE = "reschedule {\nattempts = 0\nunlimited = false\n}"
_WITH_HOSTS_PROC = 'network_mode = "host"\nvolumes = ["/proc:/host/proc:ro"]'
_SETTINGS = 'client_http_timeout = "10m"'  # The machine is slow.


def any_task(name, script, driver, body=""):
    if driver == "podman":
        return podman_task(name, script, body=body, config=_WITH_HOSTS_PROC)
    return task(name, script, driver=driver, body=body)


def owner(name, driver, cores, neighbours):
    """A podman task's first act is to read its neighbours' masks."""
    looks = [print_mask(*one).replace("/proc/", "/host/proc/") for one in neighbours.items()]
    script = "; ".join([*looks * (driver == "podman"), print_mask("mine", "self"), IDLE])
    resources = f"resources {{\ncores = {cores}\nmemory = 64\n}}"
    return any_task(name, script, driver, _SIDECAR * (name == "side") + resources)


def first_act(agent, job_id, name):
    path = agent.data_dir / f"alloc/{agent.allocs(job_id)[0]['ID']}/alloc/logs/{name}.stdout.0"
    wait_until(lambda: path.exists() and "mine" in path.read_text(), f"{job_id}.{name}")
    lines = map(str.split, path.read_text().splitlines())
    return {word: sorted(parse_cpus(text)) for word, text in lines}


def masks(pids):
    return {label: sorted(mask_of(pid)) for label, pid in pids.items() if not has_ended(pid)}


def overlap(seen, agent, jobs, cores):
    shared = [
        any_task(driver, f"{print_mask('mine', 'self')}; {IDLE}", driver) for driver in DRIVERS
    ]
    agent.submit(job("neighbours", *shared, type="service"))
    for driver in DRIVERS:
        first_act(agent, "neighbours", driver)
    pids = {driver: pids_of("neighbours", driver)[0] for driver in DRIVERS}
    seen["before"], seen["cgroup"] = masks(pids), str(cgroup_of(pids["podman"], "cpuset"))
    for name, roles in jobs.items():
        tasks = [owner(role, driver, cores, pids) for role, driver in roles.items()]
        agent.submit(job(name, *tasks, group=_ONCE))
    owners = [(name, role) for name, roles in jobs.items() for role in roles]
    seen["first"] = {f"{name}.{role}": first_act(agent, name, role) for name, role in owners}
    pids |= {f"{name}.{role}": pids_of(name, role)[0] for name, role in owners}
    seen["both"] = masks(pids)
    verify = [*CORELET, "cores", "-verify", f"-address={agent.address}"]
    wait_until(lambda: all(is_running(agent, name) for name in jobs), "the starts to end")
    seen["verify"] = subprocess.run(verify, capture_output=True, text=True).returncode

    agent.kill()
    if Path("/run/systemd/system").exists():
        subprocess.run(["systemctl", "daemon-reload"], check=True)
    seen["with no agent"] = masks(pids)
    agent.start()
    for name in jobs:
        agent.call("DELETE", f"/v1/job/{name}")
        agent.wait_alloc(name, "complete")
        wait_until(lambda name=name: f"cpus released alloc={name}." in agent.log, "the release")
        seen[f"after {name}"] = masks(pids)


def is_running(agent, name):
    states = agent.allocs(name)[0]["TaskStates"].values()
    return all(state["State"] == "running" for state in states)


def story(seen):
    with (
        open_podman(under="/run") as podman,  # The guest's /tmp is itself an overlay.
        open_agent(docker_host="unix:///run/docker.sock", config=podman.config(_SETTINGS)) as agent,
    ):
        for driver in DRIVERS:
            agent.wait_driver(driver)
        seen["backend"] = agent.log.partition("backend=")[2].split()[0]
        with contextlib.ExitStack() as stack:
            stack.callback(agent.purge)
            overlap(seen, agent, JOBS, cores=4)
        seen["left"] = podman.containers()


if __name__ == "__main__":
    report(story)
