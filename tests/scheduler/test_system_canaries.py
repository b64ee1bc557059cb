"""A system job's canary takes the place of the allocation that it replaces."""

from corelet.model import AllocHealth
from corelet.scheduler import Fail, Promote
from tests.scheduler.harness import Site


async def run(site, text, *, sticky=False, **fields):
    group = {"Update": {"Canary": 30, "AutoRevert": True}, "EphemeralDisk": {"Sticky": sticky}}
    await site.run(Type="system", env={"A": text}, in_group=group, **fields)


def deployment(site):
    return list(site.state.deployments.values())[-1]


async def become_healthy(site):
    health = AllocHealth(deployment(site).id, True, 1)
    await site.report("running", site.allocs()[-1], health=health, has_disk=True)


async def reach_canary(site, **options):
    await run(site, "old", **options)
    await become_healthy(site)
    await run(site, "new", **options)
    assert site.states() == ["stop/running"]  # Never two at once.
    await site.end()
    await become_healthy(site)
    return site.allocs()


async def test_it_awaits_promotion_across_a_crash_and_keeps_the_sticky_disk(autojump_clock):
    site = Site()
    async with site.running():
        old, canary = await reach_canary(site, sticky=True)
        assert (canary.is_canary, canary.disk_from) == (True, (old.id,))
    async with site.running():
        await become_healthy(site)
        await site.settle(3600)
        assert (deployment(site).status, deployment(site).groups["g"].canaries) == ("running", 1)
        await site.command(Promote(deployment(site).id))
        assert deployment(site).status == "successful"
        assert site.states() == ["stop/complete", "run/running"]
        assert not site.desired[canary.id].is_canary


async def test_a_failure_brings_the_old_version_back(autojump_clock):
    async with Site().running() as site:
        await reach_canary(site)
        await site.command(Fail(deployment(site).id))
        await site.end()
        last = site.desired[site.allocs()[-1].id]
        assert (last.group.tasks[0].env, last.is_canary) == ({"A": "old"}, False)


async def test_an_update_in_place_makes_it_an_ordinary_allocation(autojump_clock):
    async with Site().running() as site:
        _, canary = await reach_canary(site)
        await run(site, "new", Priority=60)
        assert site.states() == ["stop/complete", "run/running"]
        assert not site.desired[canary.id].is_canary
