import pytest

from corelet.cgroupslib import CpuSet
from tests.scheduler.harness import wire_job

HCL = """job "j" {
  group "g" {
    task "t" {
      driver = "exec"
      resources { memory = %s }
    }
  }
}"""
J = {"Job": wire_job()}

MISTAKES = [
    ("PUT jobs", b"{", 400, "cannot read the request's body"),
    ("PUT jobs", None, 400, "missing required field `Job`"),
    ("PUT jobs", [], 400, "Expected `object`"),
    ("PUT jobs", J | {"Jbo": 1}, 400, "unknown field `Jbo`"),
    ("PUT jobs", {"Job": wire_job(memory=1)}, 400, "Job.TaskGroups[0].Tasks[0].Resources"),
    ("PUT jobs", {"Job": wire_job(count=10**6)}, 400, "lower count"),
    ("PUT jobs", {"Job": wire_job(Type="batch")}, 400, "from type service to batch"),
    ("PUT jobs", {"Job": wire_job("s", Stop=True)}, 400, "does not support"),
    ("PUT jobs", J | {"EnforceIndex": True}, 400, "index 0: job already exists"),
    ("PUT jobs", J | {"EnforceIndex": True, "JobModifyIndex": 99}, 400, "conflicting"),
    ("PUT jobs", J | {"PreserveResources": True}, 400, "PreserveResources"),
    ("PUT jobs?namespace=nope", J, 400, "'nope': it does not exist"),
    ("PUT jobs", {"Job": wire_job("a\nb")}, 400, "remove its line breaks"),
    ("PUT jobs", {"Job": wire_job("a/summary")}, 400, "the name of a route"),
    ("PUT jobs", {"Job": wire_job("a/services")}, 400, "the name of a route"),
    ("PUT job/other", J, 400, "the path names 'other'"),
    ("PUT job/j/dispatch", {}, 400, "not a parameterized job"),
    ("PUT jobs/parse", {"JobHCL": "job {"}, 400, "input.hcl:1"),
    ("PUT jobs/parse", {"JobHCL": HCL % 1, "Canonicalize": True}, 400, "input.hcl:5"),
    ("PUT job/j/scale", {"Count": -1, "Target": {"Group": "g"}}, 400, "Count"),
    ("PUT job/j/scale", {"Count": 10**6, "Target": {"Group": "g"}}, 400, "the most is 10000"),
    ("PUT job/j/scale", {"Count": 1, "Target": {"Group": "x"}}, 400, "group 'x'"),
    ("PUT job/x/scale", {"Count": 1, "Target": {"Group": "g"}}, 404, "job not found"),
    ("DELETE job/j?purge=maybe", None, 400, "purge='maybe'"),
    ("DELETE job/j?prune=true", None, 400, "parameter 'prune'"),
    ("GET job/x", None, 404, "job not found"),
    ("DELETE job/j/versions/v1/tag", None, 404, "tag 'v1' not found"),
    ("PUT job/j/versions/v1/tag", {"Version": 9}, 404, "version 9 not found"),
    ("GET scaling/policy/x", None, 404, "policy not found"),
    ("PUT node/x/drain", {}, 404, "node not found"),
    ("PUT var/v?lock-acquire", {"Lock": {"TTL": "soon"}}, 400, "TTL 'soon'"),
    ("PUT var/v?lock-renew", {"Lock": {"ID": "x"}}, 409, "it has no lock"),
    ("GET job/j%2Faction", None, 404, "job not found"),
    ("GET node/pool/x", None, 404, "node pool not found"),
    ("PUT node/pools", {"Name": "p", "SchedulerConfiguration": {"a": 1}}, 400, "SchedulerConf"),
    ("GET job/j?index=-1", None, 400, "index='-1'"),
    ("GET job/j?index=1&wait=soon", None, 400, "wait='soon'"),
    ("GET job/j/submission", None, 404, "source not found"),
    ("GET jobs?region=mars", None, 400, "region='mars'"),
    ("GET jobs?filter=ID like x", None, 400, "filter='ID like x'"),
    ('GET jobs?filter=Colour == "red"', None, 400, "field 'Colour'"),
    ("GET allocation/x", None, 404, "alloc not found"),
    ("PUT allocation/x/stop", None, 404, "alloc not found"),
    ("GET evaluation/x", None, 404, "eval not found"),
    ("GET node/x", None, 404, "node not found"),
    ("PUT namespace", {"Name": "a/b"}, 400, "cannot name a namespace"),
    ("PUT namespace", {"Name": "a", "Quota": "q"}, 400, "Quota"),
    ("DELETE namespace/default", None, 400, "default namespace"),
    ("DELETE namespace/x", None, 404, "namespace not found"),
    ("PUT search", {"Context": "socks"}, 400, "'socks'"),
    ("GET event/stream?topic=Socks", None, 400, "topic='Socks'"),
]


@pytest.mark.parametrize(("line", "body", "status", "cause"), MISTAKES)
async def test_a_mistake_is_named_and_changes_nothing(site, api, line, body, status, cause):
    await site.run()
    index = site.state.index
    reply = await api.send(*line.split(" ", 1), body)
    assert reply.status == status and cause in reply.text
    assert site.state.index == index


async def test_a_full_disk_is_a_clear_refusal(site, api):
    site.store.is_full = True
    reply = await api.send("PUT", "jobs", J)
    assert (reply.status, reply.text) == (507, "cannot save state: the disk is full")


async def test_a_parsed_job_can_be_run_and_so_can_an_inspected_one(api):
    parsed = await api.put("jobs/parse", {"JobHCL": HCL % 20, "Canonicalize": True})
    await api.put("jobs", {"Job": parsed, "Submission": {"Source": "text"}})
    await api.put("jobs", {"Job": await api.get("job/j")})
    assert (await api.get("job/j"))["Version"] == 0
    assert (await api.get("job/j/submission?version=0"))["Source"] == "text"


async def test_an_unknown_job_has_no_allocations_and_can_be_deleted(api):
    assert await api.get("job/x/allocations") == []
    assert (await api.send("DELETE", "job/x")).status == 200


@pytest.mark.parametrize("written", ["a/b-é", "a%2Fb-%C3%A9"])
async def test_an_id_may_hold_a_slash(site, api, written):
    await site.run("a/b-é")
    assert (await api.get(f"job/{written}"))["ID"] == "a/b-é"
    assert (await api.get(f"job/{written}/summary"))["Summary"]["g"]["Starting"] == 1


async def test_a_summary_keeps_a_group_that_was_removed(site, api):
    await site.run()
    await site.run(in_group={"Name": "h"})
    await site.end()
    summary = (await api.get("job/j/summary"))["Summary"]
    assert {name: counts["Complete"] for name, counts in summary.items()} == {"g": 1, "h": 1}


async def test_namespaces_keep_jobs_apart(site, api):
    await api.put("namespace", {"Name": "web"})
    await api.put("jobs?namespace=web", J)
    await api.put("jobs", J)
    for listed in ("jobs", "allocations", "evaluations"):
        assert [one["Namespace"] for one in await api.get(listed)] == ["default"]
        assert len(await api.get(f"{listed}?namespace=*")) == 2


@pytest.mark.parametrize("order", ["", "&reverse=true"])
async def test_pages_cover_a_filtered_list_once(site, api, order):
    for name in ("a1", "a€", "a3", "a4", "b"):
        await site.run(name)
    found, token = [], ""
    for _ in range(3):
        query = f'prefix=a&per_page=1&filter=ID != "a3"&next_token={token.replace("%", "%25")}'
        reply = await api.send("GET", f"jobs?{query}{order}")
        found += [one["ID"] for one in reply.json()]
        token = reply.headers.get("x-nomad-nexttoken")
    assert (sorted(found), token) == (["a1", "a4", "a€"], None)


async def test_an_allocation_shows_the_cpus_that_it_was_granted(site, api):
    await site.run(cores=2)
    (alloc,) = site.allocs()
    await site.report("running", alloc, cpus={"t": CpuSet.parse("3,7")})
    (stub,) = await api.get(f"allocations?prefix={alloc.id[:4]}")
    tasks = (await api.get(f"allocation/{stub['ID']}"))["AllocatedResources"]["Tasks"]
    assert tasks["t"]["Cpu"]["ReservedCores"] == [3, 7]


async def test_a_refusal_has_nomads_label_and_our_explanation(api):
    eval_id = (await api.put("jobs", {"Job": wire_job(cores=5, count=4)}))["EvalID"]
    found = await api.get(f"evaluation/{eval_id}?related=true")
    label, message = found["FailedTGAllocs"]["g"]["DimensionExhausted"]
    assert label == "cores" and message.startswith("cannot reserve 5 cores: 3 of 8 are free.")
    assert found["FailedTGAllocs"]["g"]["CoalescedFailures"] == 2
    assert [one["ID"] for one in found["RelatedEvals"]] == [found["BlockedEval"]]


async def test_a_plan_says_what_would_change_and_what_that_forces(site, api):
    await site.run(env={"A": "old"})
    plan = await api.put("job/j/plan", {"Job": wire_job(count=2, env={"A": "new"}), "Diff": True})
    (group,) = plan["Diff"]["TaskGroups"]
    assert group["Updates"] == {"create": 1, "ignore": 1}  # The new one uses up max_parallel.
    (task,) = group["Tasks"]
    assert task["Annotations"] == ["forces create/destroy update"]
    assert [(one["Name"], one["Old"], one["New"]) for one in task["Fields"]] == [
        ("Env[A]", "old", "new")
    ]
    same = await api.put("job/j/plan", {"Job": wire_job(env={"A": "old"}), "Diff": True})
    assert same["Diff"]["Type"] == "None"
