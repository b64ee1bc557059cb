"""Intruders that are planted on a reserved cpu. Each keeps its own account, which is the truth."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from corelet.cgroupslib import read_mounts
from corelet.runtime.noise._kernel import read_cpu_use, read_pressure
from integration.cores.test_lending import BORROWS, LENDS, SPIN, messages, start
from integration.support.agent import CORELET, open_agent, wait_until
from integration.support.running import IDLE, job, mask_of, task
from tests.support import require

OWNS = "resources {\ncores = 1\nmemory = 32\n}"
_PLANT = """
import os, socket, sys, time
os.sched_setaffinity(0, {int(sys.argv[1])})
open("/proc/self/comm", "w").write("planted) \\x1b[2J")
log = open(sys.argv[2], "w", buffering=1)
"""
PROCESS = """
while True:
    print(time.time(), time.process_time(), file=log)
    until = time.process_time() + 0.006
    while time.process_time() < until:
        pass
    time.sleep(0.014)
"""
# Loopback raises one NET_RX softirq for each packet, on the sender's cpu.
PACKETS = """
import fcntl, itertools, struct
sink, source = (socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(2))
fcntl.ioctl(sink, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
sink.bind(("127.0.0.1", 0))
source.connect(sink.getsockname())
for sent in itertools.count(0, 500):
    print(time.time(), sent, file=log)
    for _ in range(500):
        source.send(b"")
"""


@pytest.fixture(scope="module")
def host():
    require(len(os.sched_getaffinity(0)) > 1, "needs two cpus")
    with open_agent() as agent:
        yield agent


@pytest.fixture
def agent(host):
    yield host
    host.purge()


def corelet(agent, *words, status=0):
    env = {"PATH": os.environ["PATH"], "NOMAD_ADDR": agent.address, "COLUMNS": "400"}
    done = subprocess.run([*CORELET, *words], env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def own_a_cpu(agent, script=IDLE, body=OWNS):
    name, pid = start(agent, "db", script, body)
    [cpu] = mask_of(pid)
    return name, cpu


@contextlib.contextmanager
def planted(work, cpu, log, *through):
    with subprocess.Popen(
        [*through, sys.executable, "-c", _PLANT + work, str(cpu), log]
    ) as process:
        try:
            wait_until(lambda: log.exists() and log.read_text())
            yield process.pid
        finally:
            process.kill()


def true_rate(log, survey):
    """How fast the intruder's own count rose while it was watched."""
    began = survey["Began"] / 1e9
    rows = [tuple(map(float, line.split())) for line in log.read_text().splitlines()[:-1]]
    first, last = (
        min(rows, key=lambda row: abs(row[0] - at))[1] for at in (began, began + survey["Seconds"])
    )
    return (last - first) / survey["Seconds"]


def metrics(agent):
    with agent.open("GET", "/v1/metrics?format=prometheus") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_a_process_is_named_with_its_share_and_the_owner_is_not(agent, tmp_path):
    name, cpu = own_a_cpu(agent, SPIN)
    with planted(PROCESS, cpu, log := tmp_path / "log") as pid:
        before = metrics(agent)
        survey = json.loads(corelet(agent, "cores", "noise", name, "-json"))
        after, text = metrics(agent), corelet(agent, "cores", "noise", "-duration=1s")
    [found], truth = survey["Cpus"], true_rate(log, survey)
    [intruder] = [process for process in found["Processes"] if process["Pid"] == pid]
    assert intruder["Percent"] == pytest.approx(100 * truth, rel=0.1)
    assert found["Time"]["Others"] >= 80 * truth and found["Time"]["Owner"] > 0
    assert sum(found["Time"].values()) == pytest.approx(100, abs=5)
    assert not any(process["Of"].startswith("task") for process in found["Processes"])
    for counter in "cpu_foreign", "task_runqueue_wait":  # The owner always wants the cpu.
        metric = f"corelet_{counter}_seconds_total"
        assert after[metric] - before[metric] >= 0.8 * truth * survey["Seconds"]
    assert r"planted) \x1b[2J" in text and 'isolation = "host"' in text and "\x1b" not in text


def test_a_source_of_interrupts_is_named_with_its_rate(agent, tmp_path):
    _, cpu = own_a_cpu(agent)
    with planted(PACKETS, cpu, log := tmp_path / "log", "unshare", "--net"):
        survey = json.loads(corelet(agent, "cores", "noise", str(cpu), "-json", "-duration=2s"))
    [found] = survey["Cpus"]
    loudest = found["Interrupts"][0]
    assert loudest["ID"] == "NET_RX" and "rps_cpus" in loudest["Fix"]
    assert loudest["PerSecond"] == pytest.approx(true_rate(log, survey), rel=0.1)
    assert found["Time"]["Interrupts"] > 0


def test_a_borrower_is_no_intruder_and_the_commands_show_it(agent):
    name, cpu = own_a_cpu(agent, body=LENDS)
    batch, pid = start(agent, "batch", f"exec taskset -c {cpu} sh -c '{SPIN}' $0", BORROWS)
    require("Not borrowing" not in messages(agent, batch), messages(agent, batch))

    def borrowed():
        [found] = agent.get("/v1/corelet/cores/noise?duration=1s")["Cpus"]
        assert pid not in [process["Pid"] for process in found["Processes"]]
        return found["Time"]["Borrowers"]

    wait_until(borrowed)
    agent.submit(job("huge", task("t", IDLE, body="resources { cores = 999 }"), type="service"))
    [blocked] = wait_until(lambda: agent.get("/v1/corelet/cores")["Blocked"])
    assert blocked["Reason"] in corelet(agent, "job", "status", "huge")
    drawn = corelet(agent, "cores")
    assert f"{cpu} a" in drawn and f"Borrowing: {batch}" in drawn and "Borrowers" in drawn
    assert 'Not placed: 1 allocation of job "huge"' in drawn and blocked["Reason"][:80] in drawn
    assert f"cpu {cpu}, to {batch}" in corelet(agent, "cores", "why", name)
    assert f"corelet_borrow: {cpu} ({name}" in corelet(agent, "cores", "why", batch)
    stats = corelet(agent, "alloc", "status", "-stats", agent.allocs(name)[0]["ID"])
    assert all(label in stats for label in ("Run-Queue Wait", "Involuntary Switches", "borrowers"))
    assert "only reserved cpus" in corelet(agent, "cores", "noise", batch, status=1)


@pytest.mark.full
def test_waits_never_fall_as_threads_end_and_a_new_agent_reports_an_intrusion(agent, tmp_path):
    name, cpu = own_a_cpu(agent, f"while :; do timeout 1 sh -c '{SPIN}'; done")
    agent.kill()
    agent.start()
    waits = []

    def is_told():
        waits.append(metrics(agent).get("corelet_task_runqueue_wait_seconds_total", 0))
        return "noisy" in messages(agent, name)

    with planted(PROCESS, cpu, tmp_path / "log"):
        wait_until(is_told, timeout_s=150)
        assert f"{cpu}!A" in corelet(agent, "cores") and metrics(agent)["corelet_cpu_noisy"] == 1
    assert waits == sorted(waits) and waits[-1] > 1
    assert messages(agent, name).count("other processes") == 1


def test_a_task_that_grows_in_place_keeps_its_totals_and_has_both_cpus_measured(agent):
    def submit(cores):
        body = f'resources {{\ncores = {cores}\nmemory = 32\n}}\nmeta {{ corelet_resize = "live" }}'
        return agent.run(job("grows", task("t", f"({SPIN}) & {SPIN}", body=body), type="service"))

    def measured():
        groups = agent.get("/v1/corelet/cores")["Groups"]
        cpus = (cpu for group in groups for core in group["Cores"] for cpu in core)
        return sum(bool(cpu["Time"] and cpu["Time"]["Owner"]) for cpu in cpus)

    first, wait = submit(1), "corelet_task_runqueue_wait_seconds_total"
    before = wait_until(lambda: metrics(agent).get(wait))
    assert measured() <= 1 and submit(2)["ID"] == first["ID"]
    wait_until(lambda: measured() == 2)
    assert metrics(agent)[wait] >= before


def test_a_real_cgroup_v2_gives_its_time_and_its_pressure():
    mounts = read_mounts().visible("cgroup2")
    require(bool(mounts) and os.access(mounts[0].point, os.W_OK), "needs a writable cgroup v2")
    require(Path("/proc/pressure/cpu").exists(), "the kernel does not count pressure")
    (cgroup := mounts[0].point / f"corelet_test_{uuid.uuid4().hex[:10]}").mkdir()
    try:
        work = "i=0; while [ $i -lt 30000 ]; do i=$((i + 1)); done"
        script = f"echo $$ > {cgroup}/cgroup.procs; ({work}) & {work}; wait"
        cpu = min(os.sched_getaffinity(0))
        subprocess.run(["taskset", "-c", str(cpu), "sh", "-c", script], check=True)
        assert read_cpu_use([cgroup]).total_s > 0 and read_pressure([cgroup])["cpu"] > 0
    finally:
        cgroup.rmdir()
