"""What real clients send beyond the letter of the API, and the events of services."""

import json

import pytest
import trio

from corelet.model import Registration
from tests.api.server.calls import Reply
from tests.scheduler.harness import wire_job


async def test_what_changes_nothing_is_forgiven(site, api):
    job = wire_job(NewInNomad=False, in_group={"MaxRunDuration": 0})
    sent = {"job": job, "ENFORCEINDEX": True, "Later": {"A": 0}, "submission": {"source": "text"}}
    await api.put("jobs?wait=5s&index=3&per_page=1&stale=&unheard=false", sent)
    assert (await api.get("job/j/submission?prefix=j"))["Source"] == "text"
    assert (await api.send("PUT", "jobs", sent)).status == 400, "EnforceIndex counts"
    switches = {"batchschedulerenabled": True, "FutureSchedulerEnabled": False}
    path = "operator/scheduler/configuration"
    await api.put(path, {"preemptionConfig": switches, "NodeLimitForFeasibilityChecks": 5})
    assert site.state.preemption.types == {"batch"}


@pytest.mark.parametrize(
    ("path", "body", "why"),
    [
        ("jobs", {"Job": wire_job(), "Later": {"A": 1}}, "`Later`"),
        ("jobs", {"Job": wire_job(NewInNomad=True)}, "NewInNomad"),
        ("jobs", {"Job": wire_job(), "JOB": wire_job("k")}, "given twice"),
        ("jobs?cas=0", {"Job": wire_job()}, "'cas'"),
        ("jobs?filter=ID==j", {"Job": wire_job()}, "'filter'"),
    ],
)
async def test_what_would_change_the_meaning_is_refused_by_name(api, path, body, why):
    reply = await api.send("PUT", path, body)
    assert (reply.status, why in reply.text, await api.get("jobs")) == (400, True, [])


async def test_the_keys_of_a_map_keep_their_case(api):
    saved = await api.put("var/a", {"items": {"Key": "", "key": "b"}})
    assert saved["Items"] == {"Key": "", "key": "b"}


async def test_a_dispatchs_token_may_be_in_its_body(site, api):
    await site.run(Type="batch", ParameterizedJob={"Payload": "optional"})
    first = await api.put("job/j/dispatch", {"idempotency_token": "t"})
    again = await api.put("job/j/dispatch?idempotency_token=t", {})
    assert first["DispatchedJobID"] == again["DispatchedJobID"]


async def test_versions_are_compared_with_the_one_that_is_named(site, api):
    for priority in 10, 20, 30:
        await site.run(Priority=priority)
    diffs = (await api.get("job/j/versions?diffs=true&diff_version=0"))["Diffs"]
    changes = [[(one["Old"], one["New"]) for one in diff["Fields"] or ()] for diff in diffs]
    assert changes == [[("10", "30")], [("10", "20")], []]


def registration(name, *tags, namespace="default"):
    where = {"node_id": "n", "datacenter": "dc1", "job_id": "j", "alloc_id": "a"}
    return Registration(id=f"id-{name}", name=name, namespace=namespace, tags=tags, **where)


async def test_a_stream_follows_the_services(site, api, nursery):
    publish = site.scheduler.catalogue.publish
    publish("a", "", [registration("old")])
    streams = {
        query: Reply() for query in ("Service", "Service:web", "*", "Job", "Service&index=1")
    }
    for query, reply in streams.items():
        nursery.start_soon(
            lambda q=query, r=reply: api.send("GET", f"event/stream?topic={q}", reply=r)
        )

    def seen(query):
        lines = map(json.loads, streams[query].text.splitlines())
        events = (event for line in lines for event in line.get("Events", ()))
        return [f"{one['Type'][7]}:{one['Payload']['Service']['ServiceName']}" for one in events]

    async def expect(count):
        await trio.testing.wait_all_tasks_blocked(0.01)
        while min(len(seen("Service")), len(seen("*")), len(seen("Service&index=1")) - 1) < count:
            await trio.testing.wait_all_tasks_blocked(0.01)

    await expect(0)
    publish("b", "", [registration("web", "v1"), registration("far", namespace="other")])
    await expect(1)
    publish("b", "", [registration("web", "v2")])
    await expect(2)
    publish("a", "", [])
    await expect(3)
    assert seen("Service") == seen("*") == ["R:web", "R:web", "D:old"]
    assert seen("Service&index=1") == ["R:old", "R:web", "R:web", "D:old"]
    assert (seen("Service:web"), seen("Job")) == (["R:web", "R:web"], [])
    assert len(await api.get('service/web?filter=Tags contains "v2"')) == 1
    assert (
        await api.get("service/web?filter=v1 in Tags") == await api.get("services?prefix=x") == []
    )
