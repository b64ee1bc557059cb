import pytest

from corelet.runtime import DiskUsage
from tests.scheduler.harness import Site


async def test_the_oldest_lose_their_files_and_are_not_run_again(autojump_clock):
    site, limits = Site(), {"gc_max_allocs": 1, "max_finished_allocs": 1}
    async with site.running(**limits):
        await site.run(Type="batch", count=4)
        first, second, third, last = site.allocs()
        for alloc in (second, third, first):
            await site.report("complete", alloc)
        assert site.desired.keys() == {first.id, last.id}
        await site.scheduler.collect_garbage()
        await site.run(Type="batch", count=4)
    async with site.running(**limits):
        assert site.states() == ["run/complete"] * 3 + ["run/pending"]
        assert site.desired.keys() == {last.id}


@pytest.mark.parametrize("field", ["space_percent", "inodes_percent"])
async def test_a_full_disk_costs_only_as_many_as_it_must(autojump_clock, field):
    site = Site()
    autojump_clock.autojump_threshold = 0.05  # The disk is measured in a thread.

    def usage():
        return DiskUsage(**{field: 30 * len(site.desired)})

    async with site.running(disk_usage=usage, gc_interval=60):
        await site.run("service")
        await site.run(Type="batch", count=3)
        await site.end()
        assert len(site.desired) == 4
        await site.settle(100)
        assert [one.name for one in site.desired.values()] == ["service.g[0]", "j.g[2]"]


async def test_gc_drops_dead_jobs_but_not_a_service_of_count_zero(site):
    await site.run("idle", count=0)
    await site.run("done", Type="batch")
    await site.run("stopping")
    await site.end("done")
    await site.stop("stopping")
    await site.scheduler.collect_garbage()
    assert {one.record.id for one in site.state.list_jobs()} == {"idle", "stopping"}


async def test_history_is_bounded(autojump_clock):
    site = Site()
    limits = {"max_finished_allocs": 5, "max_dead_jobs": 3, "max_versions": 2, "max_evaluations": 4}
    sizes = []
    async with site.running(gc_max_allocs=2, **limits):
        for turn in range(40):
            await site.run(env={"TURN": str(turn)})
            await site.report("complete", *[a for a in site.allocs() if a.desired_status == "stop"])
            await site.run(f"batch{turn}", Type="batch")
            await site.end(f"batch{turn}")
            await site.run("purged", count=0)
            await site.stop("purged", purge=True)
            await site.store.flush()
            sizes.append(len(site.store.durable))
        assert sizes[-1] == sizes[19] < 40
        assert site.states()[-1] == "run/pending"
