"""Changes of size that are updates in place."""

import pytest

from corelet.api.server._wire.diffs import job_diff
from corelet.model import job_from_wire
from tests.placement.placing import NODE
from tests.scheduler.harness import Site, wire_job

LIVE = {"Meta": {"corelet_resize": "live"}}
ALL = len(NODE.cpus)


def sizes(site, id="j"):
    held = (site.desired[alloc.id].resources["t"] for alloc in site.allocs(id))
    return [(one.cores, one.memory_mb) for one in held]


@pytest.mark.parametrize(
    ("meta", "before", "after", "effect"),
    [
        (LIVE, 1, 2, "in-place update"),
        (LIVE, 0, 0, "in-place update"),
        (LIVE, 0, 1, "create/destroy update"),
        (LIVE, 1, 0, "create/destroy update"),
        ({}, 1, 2, "create/destroy update"),
    ],
)
async def test_only_a_task_that_asks_is_resized_in_place(meta, before, after, effect):
    async with Site().running() as site:
        await site.run(cores=before, **meta)
        old, new = site.job().version.job, job_from_wire(wire_job(cores=after, memory=200, **meta))
        [task] = job_diff(old, new)["TaskGroups"][0]["Tasks"]
        assert task["Annotations"] == [f"forces {effect}"]
        await site.run(cores=after, memory=200, **meta)
        is_in_place = effect == "in-place update"
        assert site.states() == ["run/pending" if is_in_place else "stop/pending"]
        assert sizes(site) == [(after, 200) if is_in_place else (before, 100)]


async def test_one_that_does_not_fit_changes_nothing_until_there_is_room():
    async with Site().running() as site:
        await site.run(cores=1, **LIVE)
        await site.run("other", cores=ALL - 1)
        plan = await site.scheduler.plan(job_from_wire(wire_job(cores=2, **LIVE)))
        assert plan.outcome.unplaced["g"].refusal.label == "cores"
        await site.run(cores=2, memory=200, **LIVE)
        assert sizes(site) == [(1, 100)] and ("queued-allocs", "blocked") in site.evals()
        await site.stop("other")
        await site.end("other")
        assert sizes(site) == [(2, 200)] and ("queued-allocs", "blocked") not in site.evals()


async def test_copies_that_grow_together_do_not_count_on_the_same_room():
    async with Site().running() as site:
        await site.run(count=2, cores=1, **LIVE)
        await site.run(count=2, cores=ALL - 1, **LIVE)
        assert sizes(site) == [(ALL - 1, 100), (1, 100)]


async def test_what_a_shrink_frees_is_held_until_the_node_has_done_it():
    async with Site().running() as site:
        await site.run(cores=ALL, **LIVE)
        await site.run(cores=2, **LIVE)
        await site.run(cores=1, **LIVE)
        await site.run("next", cores=1)
    async with site.running():
        await site.report("running", *site.allocs(), resizes_done=1)
        assert site.allocs("next") == []
        await site.report("running", *site.allocs(), resizes_done=2)
        assert site.states("next") == ["run/pending"]
