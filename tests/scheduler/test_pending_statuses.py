"""A start reports several statuses while it is pending, and they share one transaction."""

from corelet.model import TaskState


async def test_a_quick_start_costs_one_transaction(site):
    await site.run()
    (alloc,), index = site.allocs(), site.state.index
    await site.report("pending", alloc, tasks={"t": TaskState()})
    await site.report("running", alloc, tasks={"t": TaskState(state="running")})
    assert site.states() == ["run/running"] and site.state.index == index + 1


async def test_a_slow_start_shows_its_status_meanwhile(site):
    await site.run()
    await site.report("pending", site.allocs()[0], tasks={"t": TaskState(restarts=1)})
    await site.settle(0.05)
    assert site.allocs()[0].status.tasks["t"].restarts == 1
