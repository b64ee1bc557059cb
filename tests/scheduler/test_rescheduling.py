import pytest
import trio

from tests.scheduler.harness import S, Site


def policy(function, *, attempts=0, interval_s=0, max_delay_s=0):
    fields = {"DelayFunction": function, "Delay": 5 * S, "MaxDelay": max_delay_s * S}
    fields |= {"Attempts": attempts, "Interval": interval_s * S, "Unlimited": not attempts}
    return {"ReschedulePolicy": fields}


async def fail_and_wait(site):
    """Seconds until the replacement, or None if none comes."""
    await site.end(status="failed")
    began = trio.current_time()
    with trio.move_on_after(10_000):
        await site.scheduler.wait_until(lambda: site.state.live)
        return round(trio.current_time() - began)
    return None


@pytest.mark.parametrize(
    ("group", "delays"),
    [
        (policy("constant", attempts=2, interval_s=3600), [5, 5, None]),
        (policy("exponential", max_delay_s=30), [5, 10, 20, 30, 30]),
        (policy("fibonacci", max_delay_s=30), [5, 5, 10, 15, 25, 30, 30]),
    ],
)
async def test_delays(autojump_clock, site, group, delays):
    await site.run(in_group=group)
    assert [await fail_and_wait(site) for _ in delays] == delays
    assert all(status == "complete" for _, status in site.evals())


async def test_a_long_run_resets_the_delay(autojump_clock, site):
    await site.run(in_group=policy("exponential", max_delay_s=15))
    assert [await fail_and_wait(site) for _ in range(3)] == [5, 10, 15]
    await site.settle(60)
    assert await fail_and_wait(site) == 5


async def test_attempts_come_back_after_the_interval(autojump_clock, site):
    await site.run(in_group=policy("constant", attempts=1, interval_s=60))
    assert await fail_and_wait(site) == 5
    await site.settle(61)
    assert [await fail_and_wait(site) for _ in range(2)] == [5, None]
    assert site.job().record.status == "dead"
    await site.scheduler.reevaluate("default", "j", force_reschedule=True)
    assert site.states()[-1] == "run/pending"


async def test_a_stop_cancels_the_reschedule(autojump_clock, site):
    await site.run()
    await site.end(status="failed")
    await site.stop()
    await site.settle(3600)
    assert site.states() == ["run/failed"]
    assert ("alloc-reschedule", "canceled") in site.evals()


async def test_a_delay_outlives_a_restart(autojump_clock):
    site = Site()
    async with site.running():
        await site.run()
        await site.end(status="failed")
        await site.settle(20)
    async with site.running():
        await site.settle(9)
        assert site.states() == ["run/failed"]
        await site.settle(2)
        assert site.states() == ["stop/failed", "run/pending"]
