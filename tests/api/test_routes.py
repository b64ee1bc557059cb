import base64
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from corelet.api import agent_routes, client_routes
from corelet.api.metrics import metrics_routes
from corelet.runtime.operations import Telemetry, _sampler
from tests.api.calling import open_api
from tests.runtime.operations.node import open_node

EXEC = "/v1/client/allocation/a/exec?task=web&command="


@pytest.fixture
async def node(tmp_path, monkeypatch):
    monkeypatch.setattr(_sampler, "SHORTEST_SPAN_S", 0)
    async with open_node(tmp_path) as host:
        host.trouble = ""
        (host.logs / "web.stdout.0").write_text("hello")
        (host.root / "web/local/page").write_text("<html>")
        yield host


@pytest.fixture
async def api(node):
    routes = agent_routes(node.operations, why_unhealthy=lambda: node.trouble)
    routes += metrics_routes(node.operations, Telemetry(), None)
    async with open_api(routes + client_routes(node.operations)) as api:
        yield api


def encoded(text):
    return base64.b64encode(text.encode()).decode()


async def test_logs_are_framed_or_plain(api):
    path = "/v1/client/fs/logs/a?task=web&type=stdout"
    frame = {"Data": encoded("hello"), "File": "alloc/logs/web.stdout.0", "Offset": 5}
    assert (await api.get(path)).json() == frame
    assert (await api.get(f"{path}&plain=true&origin=end&offset=2")).text == "lo"


async def test_files(api):
    path = "a?path=web/local/page"
    whole = await api.get(f"/v1/client/fs/cat/{path}")
    assert (whole.text, whole.headers["content-type"]) == ("<html>", "text/plain; charset=utf-8")
    assert (await api.get(f"/v1/client/fs/readat/{path}&offset=1&limit=2")).text == "ht"
    assert (await api.get(f"/v1/client/fs/readat/{path}&offset=4&limit=-1")).text == "l>"
    streamed = await api.get(f"/v1/client/fs/stream/{path}&follow=false&origin=end&offset=1")
    assert streamed.json()["Data"] == encoded(">")
    info = (await api.get(f"/v1/client/fs/stat/{path}")).json()
    assert (info["Name"], info["Size"], info["IsDir"]) == ("page", 6, False)
    assert (await api.get("/v1/client/fs/ls/a?path=web/local")).json() == [info]


@pytest.mark.parametrize(
    ("path", "body", "status", "why"),
    [
        ("fs/cat/none?path=x", None, 404, "Unknown allocation"),
        ("fs/cat/a?path=x", None, 404, "no such file"),
        ("fs/cat/a", None, 400, "parameter path"),
        ("fs/cat/a?path=web/%73ecrets/key", None, 403, "secrets"),
        ("fs/stream/a?path=..", None, 403, "leads out"),
        ("fs/readat/a?path=x&offset=-1", None, 400, "offset='-1'"),
        ("fs/logs/a?task=web&type=both", None, 400, "stdout or stderr"),
        ("fs/logs/a?task=web&type=stdout&origin=middle", None, 400, "start or end"),
        ("stats?node_id=other", None, 404, "cannot find node"),
        ("allocation/none/checks", None, 404, "Unknown allocation"),
        ("allocation/a/exec", None, 400, "websocket"),
        ("allocation/a/signal", {"Signal": "SIGNONE"}, 400, "SIGNONE"),
        ("allocation/a/signal", {"Signal": "SIGHUP", "Task": "init"}, 409, "Task not running"),
        ("allocation/a/signal", {"Signal": 1}, 400, "a string"),
        ("allocation/a/restart", {"Task": "web"}, 400, "use TaskName"),
        ("allocation/a/restart", {"TaskName": "none"}, 404, "cannot find task"),
        ("allocation/a/restart", {"TaskName": "web", "AllTasks": True}, 400, "both"),
        ("allocation/a/restart", [], 400, "JSON object"),
    ],
)
async def test_refusals(api, node, path, body, status, why):
    calls, path = list(node.world.calls), f"/v1/client/{path}"
    reply = await (api.get(path) if body is None else api.call("PUT", path, body))
    assert (reply.status, why in reply.text) == (status, True)
    assert node.world.calls == calls


async def test_signal_and_restart(api, node):
    await api.call("POST", "/v1/client/allocation/a/signal", {"signal": "SIGUSR1", "Task": "side"})
    assert [name for _, name in node.calls("SIGUSR1")] == ["side"]
    assert (await api.call("PUT", "/v1/client/allocation/a/restart")).json() == {}
    await node.pass_time(0)
    assert node.state("web").restarts == 1


async def test_exec_carries_input_output_and_the_exit_code(api, node):
    async with api.websocket(EXEC + '["sh","-i"]&tty=true') as socket:
        session = node.driver.session
        for message in {}, {"tty_size": {"height": 3, "width": 4}}:
            await socket.send(message)
        await socket.send({"stdin": {"data": encoded("typed"), "close": True}})
        assert b"".join([data async for data in session.typed]) == b"typed"
        assert (session.argv, session.tty, session.sizes) == (["sh", "-i"], True, [(3, 4)])
        await session.err.send_all(b"oops")
        assert await socket.receive() == {"stderr": {"data": encoded("oops")}}
        session.exit(7)
        *_, result, close = [await socket.receive() for _ in range(4)]
        assert (result, close.code) == ({"exited": True, "result": {"exit_code": 7}}, 1000)


async def test_a_command_ends_when_its_caller_leaves(api, node):
    async with api.websocket(EXEC + '["sh"]'):
        assert not node.driver.session.left.is_set()
    await node.driver.session.left.wait()


async def test_a_bad_message_ends_the_command(api, node):
    async with api.websocket(EXEC + '["sh"]') as socket:
        await socket.send({"stdin": {"data": 5}})
        assert "stdin.data" in (await socket.receive()).reason
        assert node.driver.session.left.is_set()


@pytest.mark.parametrize(
    ("query", "status", "why"),
    [
        ("sh", 400, "JSON list"),
        ("[]", 400, "empty"),
        ('["missing"]', 400, "cannot find the program"),
        ('["sh"]&task=init', 409, "Task not running"),
        ('["sh"]&action=x', 404, "action"),
    ],
)
async def test_exec_refusals(api, query, status, why):
    reply = await api.refused_upgrade(EXEC + query)
    assert (reply.status, why in reply.text) == (status, True)


async def test_statistics(api):
    usage = (await api.get("/v1/client/allocation/a/stats")).json()
    assert usage["Tasks"].keys() == {"web", "side"}
    assert usage["ResourceUsage"]["MemoryStats"]["RSS"] == 2048
    host = (await api.get("/v1/client/stats?node_id=n")).json()
    assert 0 < host["Memory"]["Used"] < host["Memory"]["Total"]
    assert (await api.get("/v1/client/allocation/a/checks")).json() == {}


async def test_the_agent_describes_itself(api, node):
    assert (await api.get("/v1/agent/self")).json()["stats"]["client"]["node_id"] == "n"
    [member] = (await api.get("/v1/agent/members")).json()["Members"]
    assert (member["Name"], member["Tags"]["port"]) == ("n.global", str(api.handle.port))
    assert (await api.get("/v1/agent/health")).json()["client"]["ok"]
    node.trouble = "the disk is full"
    reply = await api.get("/v1/agent/health")
    assert (reply.status, reply.json()["client"]["message"]) == (500, "the disk is full")


async def test_metrics(api):
    gauges = (await api.get("/v1/metrics")).json()["Gauges"]
    assert {"Name": "corelet.cpus", "Labels": {"partition": "share"}, "Value": 3} in gauges
    families = text_string_to_metric_families((await api.get("/v1/metrics?format=prometheus")).text)
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    web = ("a", "job-a", "default", "web", "g")
    assert samples["corelet_allocations", "running"] == 1
    assert (samples["corelet_cpus", "reserve"], samples["corelet_cpus", "share"]) == (1, 3)
    assert samples["nomad_client_allocs_memory_usage", "a", "n", *web[1:]] == 2048
    assert samples["corelet_task_restarts_total", *web] == 0
    assert samples["corelet_task_cpu_seconds_total", *web[:2], "user", *web[2:]] == 3


def test_prometheus_is_not_imported_until_it_is_asked_for():
    code = "import sys, corelet.api; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
