"""Drains, eligibility, the node's meta and events, pools, and tags."""

import attrs
import pytest

from corelet.errors import ConflictError, NotFoundError
from corelet.scheduler import (
    CancelDrain,
    DeleteNodePool,
    PutNodePool,
    SetEligibility,
    StartDrain,
    Tag,
    Untag,
)
from tests.scheduler.harness import S, Site

UNPACED = {"Update": {"MaxParallel": 0}}


async def change(site, request):
    await site.scheduler.change_node(request)
    await site.settle()


def messages(site):
    return [event.message for event in site.state.node.maintenance.events]


async def run_one_of_each(site):
    for kind in ("service", "batch", "system"):
        await site.run(kind, Type=kind)
        await site.report("running", *site.allocs(kind))


def wanted(site):
    return sorted(one.job.id for one in site.state.live.values() if one.desired_status == "run")


async def test_a_drain_stops_services_then_batch_work_at_its_deadline_and_survives_a_crash(
    autojump_clock,
):
    site = Site()
    async with site.running():
        await run_one_of_each(site)
        await change(site, StartDrain(deadline_ns=60 * S, ignores_system_jobs=True))
        assert wanted(site) == ["batch", "system"]
        await site.end("service")
        await site.settle(30)
    async with site.running():
        await site.end("service")  # The runtime reports it again.
        await site.settle(29)
        assert wanted(site) == ["batch", "system"]
        await site.settle(2)
        assert wanted(site) == ["system"]
        assert site.state.node.maintenance.drain  # Until the task has really ended.
        await site.end("batch")
        assert site.state.node.maintenance.last_drain.status == "complete"
        assert wanted(site) == ["system"]
    async with site.running():
        await site.end("batch")
        assert wanted(site) == ["system"]
        await change(site, SetEligibility(True))
        assert wanted(site) == ["batch", "service", "system"]
        assert messages(site) == [
            "Node registered",
            "Node drain strategy set",
            "Node drain complete",
            "Node marked as eligible for scheduling",
        ]


async def test_system_jobs_stop_last_and_finished_work_is_not_repeated(autojump_clock):
    async with Site().running() as site:
        await run_one_of_each(site)
        await change(site, StartDrain())
        await site.end("service")
        await site.settle(86_400)
        assert wanted(site) == ["batch", "system"]
        await site.end("batch")
        assert wanted(site) == []
        with pytest.raises(ConflictError, match="while it is draining"):
            await change(site, SetEligibility(True))
        await site.end("system")
        await change(site, CancelDrain())
        assert wanted(site) == ["service", "system"]


async def test_a_forced_drain_stops_everything_at_once(autojump_clock):
    async with Site().running() as site:
        await run_one_of_each(site)
        await change(site, StartDrain(deadline_ns=-1))
        assert wanted(site) == []


async def test_a_sticky_disk_outlasts_a_drain_and_a_collection(autojump_clock):
    async with Site().running() as site:
        await site.run(in_group={"EphemeralDisk": {"Sticky": True}})
        await site.report("running", *site.allocs(), has_disk=True)
        await change(site, StartDrain())
        await site.end()
        await site.scheduler.collect_garbage()
        await change(site, CancelDrain())
        old, new = site.allocs()
        assert new.disk_from == (old.id,)


async def test_a_deployment_has_no_deadline_while_the_node_is_drained(autojump_clock):
    async with Site().running() as site:
        await site.run()
        await change(site, StartDrain())
        await site.end()
        await site.settle(3600)
        [deployment] = site.state.deployments.values()
        assert deployment.status == "running"
        await change(site, CancelDrain())
        await site.settle(601)
        assert site.state.deployment(deployment.id).status == "failed"


@pytest.mark.parametrize("kind", ["service", "system"])
async def test_an_ineligible_node_keeps_what_it_runs_through_an_update(kind, autojump_clock):
    async with Site().running() as site:
        await site.run(Type=kind, in_group=UNPACED)
        await change(site, SetEligibility(False))
        result = await site.run(Type=kind, in_group=UNPACED, env={"A": "b"})
        assert "ineligible" in result.outcome.unplaced["g"].refusal.message
        assert site.states() == ["run/pending"]
        await change(site, SetEligibility(True))
        assert site.states() == ["stop/pending"]


async def test_applied_meta_places_a_waiting_job_and_is_there_after_a_crash(autojump_clock):
    site, needs = Site(), [{"LTarget": "${meta.disk}", "Operand": "=", "RTarget": "ssd"}]
    async with site.running():
        await site.run(Constraints=needs)
        assert site.states() == []
        await site.scheduler.node_meta.apply({"disk": "ssd"})
        await site.settle()
        assert site.states() == ["run/pending"]
        for changes, why in (
            ({"a b": "c"}, "dots"),
            ({"a": "x" * 2**16}, "bytes"),
            ({}, "one key"),
        ):
            with pytest.raises(ConflictError, match=why):
                await site.scheduler.node_meta.apply(changes)
    async with site.running():
        assert site.state.node.node.meta["disk"] == "ssd"


async def test_a_drivers_health_is_an_event_and_only_the_last_ten_are_kept(autojump_clock):
    async with Site().running() as site:
        down = attrs.evolve(site.node.drivers["exec"], healthy=False, description="It is down.")
        for node in [attrs.evolve(site.node, drivers={"exec": down}), site.node] * 6:
            site.scheduler.update_node(node)
            await site.settle()
        assert messages(site) == ["It is down.", "Healthy"] * 5


async def test_a_job_needs_a_pool_that_exists_and_keeps_it(autojump_clock):
    site = Site()
    async with site.running():
        with pytest.raises(ConflictError, match="'gpu': it does not exist"):
            await site.run(NodePool="gpu")
        await change(site, PutNodePool("gpu", "Fast ones"))
    async with site.running():
        assert site.state.node_pool("gpu").description == "Fast ones"
        await site.run(NodePool="gpu")
        for name, why in (("gpu", "non-terminal jobs"), ("all", "built in")):
            with pytest.raises(ConflictError, match=why):
                await change(site, DeleteNodePool(name))
        await site.stop()
        await change(site, DeleteNodePool("gpu"))
    async with site.running():
        assert sorted(site.state.node_pools) == ["all", "default"]


async def test_a_tagged_version_is_kept_until_the_tag_goes(autojump_clock):
    site = Site()

    def kept():
        return [version.number for version in site.state.versions.values()]

    async with site.running(max_versions=2):
        await site.run(count=0)
        await site.command(Tag("default", "j", "good"))
        for priority in (1, 2, 3):
            await site.run(count=0, Priority=priority)
        with pytest.raises(ConflictError, match="version 0 has it"):
            await site.command(Tag("default", "j", "good"))
        await site.stop()
        await site.scheduler.collect_garbage()
    async with site.running(max_versions=2):
        assert kept() == [0, 3, 4]
        await site.command(Untag("default", "j", "good"))
        with pytest.raises(NotFoundError, match="'good' not found"):
            await site.command(Untag("default", "j", "good"))
        await site.scheduler.collect_garbage()
        assert kept() == []
