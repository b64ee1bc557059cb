import pytest
import trio
import trio.testing

from corelet.model import Registration
from corelet.registry import Variables

ITEMS = {"Items": {"a": "hunter2"}}


async def test_check_and_set(api, autojump_clock):
    first = await api.put("var/x/y?cas=0", ITEMS)
    for method in ("PUT", "DELETE"):
        reply = await api.send(method, "var/x/y?cas=0", ITEMS)
        assert (reply.status, reply.json()) == (409, first)
    second = await api.put(f"var/x/y?cas={first['ModifyIndex']}", {"Items": {"b": "c"}})
    assert (second["CreateIndex"], second["Items"]) == (first["CreateIndex"], {"b": "c"})
    assert await api.get("vars?prefix=x/") == [{k: v for k, v in second.items() if k != "Items"}]
    assert (await api.send("DELETE", "var/x/y")).status == 204
    assert (await api.send("GET", "var/x/y")).status == 404


@pytest.mark.parametrize(
    ("url", "body", "words"),
    [
        ("var/a.b", ITEMS, "letters, digits"),
        ("var/nomad/other", ITEMS, "under nomad/"),
        ("var/a", {}, "at least one item"),
        ("var/a", {"Items": {"a": "x" * 65536}}, "65537 bytes"),
        ("var/a?namespace=none", ITEMS, "namespace 'none'"),
        ("var/a?lock-acquire&cas=0", ITEMS, "more than one of"),
        ("var/a?lock-release", ITEMS, "write them first"),
    ],
)
async def test_refusals(api, url, body, words, autojump_clock):
    reply = await api.send("PUT", url, body)
    assert reply.status == 400 and words in reply.text


async def test_one_that_cannot_be_saved_is_neither_shown_nor_saved_later(api, site, autojump_clock):
    await api.put("var/a", ITEMS)
    site.store.is_full = True
    assert (await api.send("PUT", "var/a", {"Items": {"a": "new"}})).status == 507
    site.store.commit()
    restored = Variables(site.store)
    await restored.restore()
    assert restored.get("default", "a").items == (await api.get("var/a"))["Items"] == ITEMS["Items"]


async def test_a_blocking_query_wakes_for_a_service(api, site, nursery, autojump_clock):
    seen = []

    async def watch():
        seen.extend(await api.get(f"service/web?index={site.scheduler.catalogue.index}"))
        done.set()

    done = trio.Event()
    nursery.start_soon(watch)
    await trio.testing.wait_all_tasks_blocked()
    names = {"namespace": "default", "node_id": "n", "datacenter": "d", "job_id": "j"}
    one = Registration(id="i", name="web", alloc_id="a", port=80, **names)
    site.scheduler.catalogue.publish("a", "t", [one])
    await done.wait()
    assert [one["Port"] for one in seen] == [80]
    assert await api.get("job/j/services") == await api.get("allocation/a/services") == seen
    assert (await api.send("DELETE", "service/web/i")).status == 200
    assert await api.get("services") == []
