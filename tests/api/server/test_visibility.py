"""What the handlers check beyond their route's rule: the body's namespace, and each list."""

import json

import pytest
import trio

from corelet.acl import Permissions, parse_rules
from corelet.api._http import denied
from tests.api.server.calls import Api, Reply
from tests.scheduler.harness import wire_job

MINE = """
namespace "mine" {
  policy = "write"
  variables {
    path "open/*" { capabilities = ["read"] }
    path "drop/*" { capabilities = ["write"] }
  }
}
node { policy = "read" }
host_volume "data" { policy = "read" }
"""


def holder(site, rules):
    return Api(site.scheduler, Permissions.from_rules([parse_rules(rules)]))


@pytest.fixture
async def narrow(site, api):
    """A caller with rights in one of two namespaces, which have the same things in them."""
    for name in "mine", "secret":
        await api.put(f"namespace/{name}", {"Name": name})
        await site.run(f"{name}-job", Namespace=name)
        for path in f"open/{name}", "drop/secret":
            await api.put(f"var/{path}?namespace={name}", {"Items": {"key": "secret value"}})
    return holder(site, MINE)


async def test_no_list_shows_another_namespace(site, api, narrow):
    lists = ["jobs", "allocations", "evaluations", "deployments", "vars", "namespaces"]
    for path in [*lists, f"node/{site.node.id}/allocations"]:
        assert "secret" in json.dumps(await api.get(f"{path}?namespace=*")), path
        seen = json.dumps(await narrow.get(f"{path}?namespace=*"))
        assert ("mine" in seen, "secret" in seen) == (True, False), path
    everything = (await api.put("search?namespace=*", {}))["Matches"]
    found = (await narrow.put("search?namespace=*", {}))["Matches"]
    assert (found["jobs"], found["namespaces"]) == (["mine-job"], ["mine"])
    assert (found["vars"], found["node_pools"]) == (["open/mine"], None)
    for kind in "allocs", "evals", "deployment":
        assert 2 * len(found[kind]) == len(everything[kind])
    nothing = await holder(site, 'agent { policy = "read" }').put("search?namespace=*", {})
    assert not any(nothing["Matches"].values())


async def test_an_id_opens_nothing_in_another_namespace(api, narrow):
    for kind in "allocation", "evaluation", "deployment":
        theirs = (await api.get(f"{kind}s?namespace=secret"))[0]["ID"]
        assert (await narrow.send("GET", f"{kind}/{theirs}?namespace=mine")).status == 403
        assert (await narrow.send("GET", f"{kind}/no-such-id")).status == 404


@pytest.mark.parametrize("path", ["jobs", "job/j", "job/j/plan", "validate/job"])
async def test_a_job_is_judged_by_the_namespace_that_it_would_get(narrow, path):
    for query, job, body, status in [
        ("", "mine", "secret", 200),
        ("?namespace=mine", "secret", "", 200),
        ("", "secret", "mine", 403),
        ("", "", "secret", 403),
        ("", "", "", 403),
        ("?namespace=secret", "mine", "", 403),
    ]:
        sent = {"Job": wire_job(Namespace=job), "Namespace": body}
        assert (await narrow.send("PUT", path + query, sent)).status == status


@pytest.mark.parametrize(
    ("source", "is_read_only", "status"),
    [("data", True, 200), ("data", False, 403), ("etc", True, 403)],
)
async def test_a_host_volume_needs_its_own_capability(api, narrow, source, is_read_only, status):
    volumes = {"v": {"Name": "v", "Type": "host", "Source": source, "ReadOnly": is_read_only}}
    job = {"Job": wire_job(Namespace="mine", in_group={"Volumes": volumes})}
    assert (await narrow.send("PUT", "jobs", job)).status == status
    await api.put("jobs", job)
    await api.put("jobs", {"Job": wire_job(Namespace="mine")})
    revert = await narrow.send("PUT", "job/j/revert?namespace=mine", {"JobVersion": 0})
    assert revert.status == status


async def test_purging_needs_more_than_stopping(site, narrow):
    stopper = holder(site, 'namespace "mine" { capabilities = ["deregister-job"] }')
    assert (await stopper.send("DELETE", "job/mine-job?namespace=mine&purge=true")).status == 403
    assert (await stopper.send("DELETE", "job/mine-job?namespace=mine")).status == 200


async def test_writing_a_variable_does_not_read_it(narrow):
    items = {"Items": {"key": "new"}}
    conflict = await narrow.send("PUT", "var/drop/secret?namespace=mine&cas=0", items)
    assert (conflict.status, conflict.json()["Items"]) == (409, None)
    for path, namespace, status in (
        ("drop", "mine", 200),
        ("drop", "secret", 403),
        ("open", "mine", 403),
    ):
        sent = items | {"Namespace": namespace}
        assert (await narrow.send("PUT", f"var/{path}/new", sent)).status == status


async def test_a_stream_and_a_wait_show_what_the_token_allows_now(site, narrow, nursery):
    stream, waited = Reply(), Reply()
    nursery.start_soon(lambda: narrow.send("GET", "event/stream?namespace=*", reply=stream))
    await site.settle()
    await site.run("secret-news", Namespace="secret")
    await site.run("my-news", Namespace="mine")
    while "my-news" not in stream.text:
        await trio.testing.wait_all_tasks_blocked(0.01)
    assert "secret" not in stream.text

    async def revoked():
        raise denied("ACL token not found")

    path = f"jobs?namespace=mine&index={site.state.index}"
    nursery.start_soon(lambda: narrow.send("GET", path, reply=waited))
    await site.settle()
    narrow._credentials.look_up = revoked
    await site.run("later-news", Namespace="mine")
    while "Error" not in stream.text:
        await trio.testing.wait_all_tasks_blocked(0.01)
    assert ("later-news" in stream.text, waited.status) == (False, 403)


async def test_a_topic_that_the_token_cannot_see_is_refused(site):
    reader = holder(site, 'node { policy = "read" }')
    assert (await reader.send("GET", "event/stream?topic=Node&topic=Job")).status == 403
