"""The routes that the web page reads."""

from types import SimpleNamespace

import pytest

from corelet.api.ui.overview import overview_routes
from corelet.hooks import CheckResults
from tests.api.calling import open_api
from tests.runtime.operations.node import open_node
from tests.scheduler.harness import Site


@pytest.fixture
async def site():
    async with Site().running() as running:
        operations = SimpleNamespace(node=running.node, allocations=list)
        routes = overview_routes(operations, running.scheduler, CheckResults(running.store))
        async with open_api(routes) as running.api:
            yield running


async def read(api, query=""):
    return (await api.get(f"/v1/corelet/overview?{query}")).json()


async def test_an_overview_is_sent_again_only_when_it_has_changed(site):
    first = await read(site.api)
    assert (await read(site.api, f"unless={first['Digest']}"))["Overview"] is None
    await site.run()
    overview = (await read(site.api, f"unless={first['Digest']}"))["Overview"]
    assert [alloc["Name"] for alloc in overview["Allocs"]] == ["j.g[0]"]
    assert (await read(site.api, "namespace=other"))["Overview"]["Allocs"] == []


async def test_a_job_waits_until_there_is_room_and_its_environment_is_never_sent(site):
    await site.run("holder", memory=9000)
    await site.run("late", memory=9000, count=1, env={"PASSWORD": "hunter2"})
    reply = await read(site.api)
    [unplaced] = reply["Overview"]["Jobs"][1]["Unplaced"]
    assert (unplaced["Group"], unplaced["Count"]) == ("g", 1) and "holder" in unplaced["Reason"]
    await site.stop("holder")
    await site.end("holder")
    reply = await read(site.api)
    assert [job["Unplaced"] for job in reply["Overview"]["Jobs"]] == [[], []]
    assert "late.g[0]" in str(reply) and "hunter2" not in str(reply)


async def test_a_joined_node_lists_its_own_and_measures_its_running_tasks(tmp_path):
    async with (
        open_node(tmp_path) as host,
        open_api(overview_routes(host.operations, None, CheckResults(host.store))) as api,
    ):
        overview = (await read(api))["Overview"]
        assert overview["IsJoined"] and [job["ID"] for job in overview["Jobs"]] == ["job-a"]
        tasks = {task["Name"]: task for task in overview["Allocs"][0]["Tasks"]}
        assert (tasks["web"]["Cpus"], tasks["init"]["Hook"]) == ("0", "prestart")
        usage = (await api.get("/v1/corelet/overview/usage")).json()
        assert {one["Task"]: one["Memory"] for one in usage} == {"web": 2048, "side": 2048}
        assert (await api.get("/v1/corelet/overview/usage?namespace=other")).json() == []
