"""Values that only the comparison with real Nomad, in integration/peer, would otherwise hold."""

import pytest

from corelet.errors import ConflictError
from corelet.model import job_from_wire
from corelet.scheduler import Dispatch, Fail, Promote
from tests.model.jobs import group, job, task
from tests.scheduler.test_deployments import (
    NO_RESCHEDULE,
    deployments,
    end_stopped,
    established,
    finish,
    judge,
    release,
    scale,
    serving,
    statuses,
)

PARAMETERIZED = {"Type": "batch", "ParameterizedJob": {"MetaRequired": ["who"]}}


def version(site):
    return site.job().version.number, site.job().version.is_stable


async def test_scaling_to_the_same_count_makes_a_version(site):
    await established(site)
    await scale(site, 3)
    assert (site.job().version.number, len(site.allocs())) == (1, 3)


async def test_a_stopped_job_can_be_scaled_and_stays_stopped(site):
    await established(site)
    await site.stop()
    await scale(site, 5)
    assert (site.job().version.job.task_groups[0].count, serving(site)) == (5, "")


@pytest.mark.parametrize("is_stable", [False, True])
async def test_a_scaled_or_stopped_version_is_as_stable_as_the_last(site, is_stable):
    await release(site, "a")
    if is_stable:
        await judge(site)
    await scale(site, 4)
    assert version(site) == (1, is_stable)
    await site.stop()
    assert version(site) == (2, is_stable)


async def test_an_automatic_revert_is_stable_at_once(site):
    await established(site)
    await release(site, "b", update={"AutoRevert": True})
    await site.command(Fail(deployments(site)[-1].id))
    assert version(site) == (2, True)


@pytest.mark.parametrize("index", [0, 2])
async def test_scaling_succeeds_beside_a_slot_that_has_failed_for_good(site, index):
    await established(site, in_group=NO_RESCHEDULE)
    await site.report("failed", site.allocs()[index])
    await scale(site, 4)
    assert (deployments(site)[-1].groups["g"].total, statuses(site)[-1]) == (3, "running")
    await judge(site)
    assert statuses(site)[-1] == "successful"


async def test_scaling_waits_for_a_slot_that_will_be_rescheduled(autojump_clock, site):
    await established(site)
    await site.report("failed", site.allocs()[0])
    await scale(site, 4)
    await judge(site)
    assert statuses(site)[-1] == "running"
    await site.settle(31)
    await judge(site)
    assert statuses(site)[-1] == "successful"


async def test_scaling_a_system_job_places_what_has_failed(site):
    await site.run(Type="system")
    await site.end(status="failed")
    await scale(site, 1)
    assert site.states()[-1] == "run/pending"


async def test_a_failed_allocation_is_stopped_when_a_version_replaces_it(site):
    await established(site, count=1, in_group=NO_RESCHEDULE)
    await site.end(status="failed")
    await release(site, "b", count=1)
    assert site.states() == ["stop/failed", "run/pending"]


async def test_an_update_in_place_with_no_deployment_keeps_the_verdict(site):
    await established(site, count=1)
    await release(site, "a", count=1, update={"MaxParallel": 0})
    assert [(one.version, one.is_healthy) for one in site.allocs()] == [(1, True)]


async def test_a_canary_is_never_updated_in_place(site):
    await established(site, count=1)
    await release(site, "b", count=1, update={"Canary": 1})
    await judge(site)
    await release(site, "b", count=1, update={"Canary": 1}, Priority=60)
    await end_stopped(site)
    assert site.states() == ["run/running", "stop/complete", "run/pending"]


@pytest.mark.parametrize("is_automatic", [False, True])
async def test_promoting_all_marks_groups_with_no_canaries_too(site, is_automatic):
    for name in "ab":
        one, update = task(Env={"RELEASE": name}), {"Canary": 1, "AutoPromote": is_automatic}
        groups = group(one, Update=update), group(one, Name="h", Update={"Canary": 0})
        await site.scheduler.register(job_from_wire(job(*groups, ID="j")))
        await finish(site)
    if not is_automatic:
        await site.command(Promote(deployments(site)[-1].id))
    assert [one.is_promoted for one in deployments(site)[-1].groups.values()] == [True, True]


async def test_promoting_a_group_with_no_canaries_promotes_no_other(site):
    for name in "ab":
        one = task(Env={"RELEASE": name})
        groups = group(one, Update={"Canary": 1}), group(one, Name="h", Update={"Canary": 0})
        await site.scheduler.register(job_from_wire(job(*groups, ID="j")))
        await finish(site)
    with pytest.raises(ConflictError, match="its job has no group 'misspelt'"):
        await site.command(Promote(deployments(site)[-1].id, ["misspelt"]))
    await site.command(Promote(deployments(site)[-1].id, ["h"]))
    assert [one.is_promoted for one in deployments(site)[-1].groups.values()] == [False, True]


async def test_a_child_has_the_version_of_its_parent(site):
    await site.run(**PARAMETERIZED)
    await site.run(count=2, **PARAMETERIZED)
    child = (await site.command(Dispatch("default", "j", meta={"who": "ada"}))).job.id
    assert (site.job(child).version.number, site.states(child)) == (1, ["run/pending"] * 2)


async def test_a_known_token_does_not_excuse_a_bad_dispatch(site):
    await site.run(**PARAMETERIZED)
    await site.command(Dispatch("default", "j", meta={"who": "ada"}, idempotency_token="t"))
    with pytest.raises(ConflictError, match="requires the meta keys"):
        await site.command(Dispatch("default", "j", idempotency_token="t"))
