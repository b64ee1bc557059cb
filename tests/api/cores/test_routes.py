import os
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from corelet.api import Exclusions, core_routes, page_routes
from corelet.api.metrics import metrics_routes
from corelet.cgroupslib import NO_CPUS, CpuSet, Split, Usage
from corelet.runtime.operations import Telemetry, _sampler
from tests.api.calling import open_api
from tests.runtime.harness import alloc, task
from tests.runtime.operations.node import open_node
from tests.support import require

TWO_THREADS = """
import sys, threading
thread = threading.Thread(target=sys.stdin.read)
thread.start()
print(thread.native_id, flush=True)
"""


@pytest.fixture
async def node(tmp_path, monkeypatch):
    monkeypatch.setattr(_sampler, "SHORTEST_SPAN_S", 0)
    async with open_node(tmp_path) as host:
        yield host


@pytest.fixture
async def api(node):
    routes = core_routes(node.operations, Exclusions())
    routes += metrics_routes(node.operations, Telemetry(), None)
    async with open_api(routes) as api:
        yield api


async def metrics(api):
    families = text_string_to_metric_families((await api.get("/v1/metrics?format=prometheus")).text)
    return {
        (one.name, one.labels.get("level") or one.labels.get("task")): one.value
        for family in families
        for one in family.samples
    }


async def test_the_map_names_owners_and_sharers(api):
    snapshot = (await api.get("/v1/corelet/cores")).json()
    [group] = snapshot["Groups"]
    assert [cpu["Owner"] for [cpu] in group["Cores"]] == ["A", None, None, None]
    assert [(one["Task"], one["Cpus"], one["State"]) for one in snapshot["Owners"]] == [
        ("web", "0", "running")
    ]
    assert [(one["Task"], one["Cpus"]) for one in snapshot["Sharers"]] == [("side", "1-3")]


async def test_a_wait_is_counted_and_explained(node, api):
    node.cores.expect_release("a")
    await node.run(alloc(task("big", cores=4), id="b"))
    assert (await metrics(api))["corelet_cpu_waiting", None] == 1
    await node.stop("a", seconds=0.05)
    counts = await metrics(api)
    assert (counts["corelet_cpu_waiting", None], counts["corelet_cpu_waits_total", None]) == (0, 1)
    [answer] = (await api.get("/v1/corelet/cores/why?subject=big")).json()
    reasons = {one["Label"]: one["Text"] for one in answer["Reasons"]}
    assert "job-a.g[0] holds cpus 0" in reasons["Waited"]


async def test_drift_throttling_and_the_level_are_measured(node, api):
    node.usage = Usage(throttled_ns=7, throttled_periods=2)
    node.kernel.split = Split(CpuSet.parse("0-3"), NO_CPUS)
    await node.cores.audit()
    counts = await metrics(api)
    assert counts["corelet_cpu_drifts_total", None] == 1
    assert counts["nomad_client_allocs_cpu_throttled_time", "web"] == 7
    assert counts["nomad_client_allocs_cpu_throttled_periods", "web"] == 2
    assert (counts["corelet_isolation", "cpuset"], counts["corelet_isolation", "host"]) == (1, 0)


@pytest.mark.parametrize(("query", "status"), [("", 400), ("?subject=nobody", 404)])
async def test_a_subject_that_is_missing_or_unknown(api, query, status):
    reply = await api.get(f"/v1/corelet/cores/why{query}")
    assert reply.status == status and reply.text.startswith("cannot")


async def test_verify_reads_each_thread_of_a_real_process(node, api):
    require({0, 1} <= os.sched_getaffinity(0), "this process may not use cpus 0 and 1")

    async def verify():
        return {one["Task"]: one for one in (await api.get("/v1/corelet/cores/verify")).json()}

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TWO_THREADS], **pipes) as process:
        thread = int(process.stdout.readline())
        node.kernel.pids = lambda cgroup: [process.pid] if cgroup.reserved else []
        for one in process.pid, thread:
            os.sched_setaffinity(one, {0})
        found = await verify()
        assert (found["web"]["Verdict"], found["web"]["Threads"]) == ("ok", 2)
        assert found["side"]["Verdict"] == "unseen"
        os.sched_setaffinity(thread, {0, 1})
        web = (await verify())["web"]
        assert (web["Verdict"], web["Ledger"]) == ("differs", "0")
        assert web["Astray"] == [{"Pid": process.pid, "Thread": thread, "Cpus": "0-1"}]
        assert os.sched_getaffinity(thread) == {0, 1}


async def test_only_the_pages_own_files_need_no_token(node):
    routes = page_routes() + core_routes(node.operations, Exclusions())
    async with open_api(routes, token="secret") as api:
        page = await api.get("/ui")
        assert page.status == (await api.get("/ui/main.js")).status == 200
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert "unsafe" not in page.headers["content-security-policy"]
        refused = [
            await api.get("/v1/corelet/cores"),
            await api.get("/ui/../v1/corelet/cores"),
            await api.get("/ui/_files.py"),
            await api.get("/ui", {"Host": "elsewhere.invalid"}),
            await api.get("/ui", {"Sec-Fetch-Site": "cross-site"}),
            await api.call("GET", "/ui", b"a body"),
            await api.call("PUT", "/ui"),
            await api.refused_upgrade("/ui"),
        ]
        assert [reply.status for reply in refused] == [403] * len(refused)


@pytest.mark.parametrize(
    ("query", "status", "text"),
    [
        ("subject=nobody", 404, "cannot find"),
        ("subject=side", 400, "only reserved cpus"),
        ("subject=1", 400, "only reserved cpus"),
        ("duration=31s", 400, "from 1s to 30s"),
        ("duration=0", 400, "from 1s to 30s"),
        ("duration=soon", 400, "as a duration"),
    ],
)
async def test_a_survey_of_noise_that_cannot_be_made(api, query, status, text):
    reply = await api.get(f"/v1/corelet/cores/noise?{query}")
    assert reply.status == status and text in reply.text
