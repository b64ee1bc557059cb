"""Snapshots: what comes back, what keeps running, and that a refusal changes nothing."""

import gzip
import io
import tarfile

import pytest

from corelet.acl import HostAcl, NewToken
from corelet.errors import ConflictError
from corelet.model import Problem
from corelet.scheduler import Dispatch, PutNodePool, Tag
from corelet.scheduler.backup import Backup, _archive
from corelet.store import StoreError
from tests.runtime.harness import inline
from tests.scheduler.harness import Site

UNPACED = {"Update": {"MaxParallel": 0}}


@pytest.fixture(autouse=True)
def _in_no_time(monkeypatch):
    monkeypatch.setattr("trio.to_thread.run_sync", inline)


async def save(site, *parts):
    return await Backup(site.scheduler, site.store, parts).save()


async def restore(site, data, *parts):
    await Backup(site.scheduler, site.store, parts).restore(data)
    await site.settle()


def running(site):
    return sorted(one.job.id for one in site.state.live.values() if one.desired_status == "run")


def items(site):
    return {variable.path: variable.items for variable in site.scheduler.variables}


async def test_another_host_gets_everything_and_repeats_no_finished_work(autojump_clock):
    async with Site().running() as old:
        await old.scheduler.put_namespace("team", "Ours")
        await old.scheduler.change_node(PutNodePool("gpu"))
        await old.scheduler.set_preemption(frozenset({"batch"}), if_index=None)
        await old.scheduler.node_meta.apply({"rack": "a"})
        await old.scheduler.variables.put("team", "db", {"password": "p"})
        _, secret = await (acl := HostAcl(old.store)).create_token(NewToken(is_management=True))
        await old.run("web")
        await old.command(Tag("default", "web", "first"))
        for priority in range(1, 12):
            await old.run("web", Priority=priority)
        await old.run("half", Type="batch", count=2)
        await old.report("complete", old.allocs("half")[0])
        await old.run("stopped")
        await old.stop("stopped")
        await old.run("parent", Type="batch", ParameterizedJob={})
        child = (await old.command(Dispatch("default", "parent", payload=b"x"))).job.id
        data = await save(old, acl)
    new = Site()
    async with new.running():
        await restore(new, data, HostAcl(new.store))
    async with new.running():  # After a crash.
        await new.scheduler.variables.restore()
        await (acl := HostAcl(new.store)).restore()
        assert running(new) == ["half", child, "web"]
        assert [alloc.index for alloc in new.allocs("half") if alloc.is_live] == [1]
        web = new.job("web")
        assert (web.version.number, new.state.tagged(web.record, "first").number) == (11, 0)
        assert new.job(child).record.parent_id == "parent"
        assert new.job("stopped").record.status == "dead"
        assert (new.state.namespace("team").description, "gpu" in new.state.node_pools) == (
            "Ours",
            True,
        )
        assert (new.state.preemption.types, new.state.node.node.meta["rack"]) == ({"batch"}, "a")
        assert items(new) == {"db": {"password": "p"}}
        assert acl.resolve(secret).is_unlimited
        assert not {alloc.id for alloc in old.state.allocs.values()} & new.state.allocs.keys()


async def test_in_place_only_what_differs_is_touched(autojump_clock):
    async with Site().running() as site:
        variables = site.scheduler.variables
        for name in ("same", "changed"):
            await site.run(name, in_group=UNPACED)
            await variables.put("default", name, {"a": "old"})
        for name in ("done", "done-since"):
            await site.run(name, Type="batch")
        await site.end("done")
        data, kept = await save(site), site.allocs("same")
        await site.end("done-since")
        await site.run("changed", in_group=UNPACED, env={"A": "b"})
        await site.end("changed")
        await site.run("done", Type="batch", env={"A": "b"})
        await site.run("added")
        for name in ("changed", "added"):
            await variables.put("default", name, {"a": "new"})
        indexes = {variable.path: variable.modify_index for variable in variables}

        await restore(site, data)
        await site.end("changed")
        assert running(site) == ["changed", "same"]
        assert (site.allocs("same"), site.job("added")) == (kept, None)
        assert site.job("changed").version.job.task_groups[0].tasks[0].env == {}
        assert items(site) == {"same": {"a": "old"}, "changed": {"a": "old"}}
        assert variables.get("default", "same").modify_index == indexes["same"]
        assert variables.get("default", "changed").modify_index > indexes["added"]


async def test_a_full_disk_or_a_job_that_is_refused_changes_nothing(autojump_clock):
    async with Site().running() as old:
        await old.run("theirs")
        await old.scheduler.variables.put("default", "theirs", {"a": "b"})
        data = await save(old)
    site = Site()
    async with site.running():
        await site.run("ours")
        await site.scheduler.variables.put("default", "ours", {"a": "b"})
        site.problems = [Problem((), "raw_exec is off")]
        with pytest.raises(ConflictError, match="'theirs': raw_exec is off"):
            await restore(site, data)
        site.problems, site.store.is_full = [], True
        with pytest.raises(StoreError):
            await restore(site, data)
        assert (running(site), list(items(site))) == (["ours"], ["ours"])
        site.store.is_full = False
        await site.store.flush()
    async with site.running():
        await site.scheduler.variables.restore()
        assert (running(site), list(items(site))) == (["ours"], ["ours"])


def nomads(_data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name in ("meta.json", "state.bin", "SHA256SUMS"):
            archive.addfile(tarfile.TarInfo(name))
    return file.getvalue()


def edited(old, new):
    return lambda data: gzip.compress(gzip.decompress(data).replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda data: data[:-20], "damaged"),
        (lambda data: b"text", "is no snapshot"),
        (nomads, "one of Nomad's servers"),
        (edited(b'"format":1', b'"format":2'), "format 2"),
        (edited(b'"priority":50', b'"priority":51'), "checksum"),
    ],
)
async def test_a_bad_file_is_refused_by_name(autojump_clock, spoil, why):
    async with Site().running() as site:
        await site.run()
        data, index = await save(site), site.state.index
        with pytest.raises(ConflictError, match=why):
            await restore(site, spoil(data))
        assert site.state.index == index


async def test_what_is_too_large_is_neither_saved_nor_read(autojump_clock, monkeypatch):
    async with Site().running() as site:
        data = await save(site)
        monkeypatch.setattr(_archive, "MAX_SNAPSHOT_BYTES", 1000)
        for attempt in (lambda: save(site), lambda: restore(site, data)):
            with pytest.raises(ConflictError, match="over 1000 bytes"):
                await attempt()
