import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from corelet.concurrency import Backoff, Changes, Conditions, Wakeup


async def test_tries_are_ever_further_apart_up_to_a_limit(autojump_clock):
    times = []
    async for count in Backoff(first_s=1, most_s=5).tries():
        times.append(trio.current_time())
        if count == 6:
            break
    assert times == [0, 1, 3, 7, 12, 17]


def test_jitter_only_shortens_a_delay():
    delays = {Backoff(first_s=8, jitter=0.5).delay_s(1) for _ in range(50)}
    assert len(delays) > 1 and all(4 <= delay <= 8 for delay in delays)


@pytest.mark.parametrize("kind", [Changes, Conditions])
async def test_a_change_wakes_each_waiter_whose_condition_now_holds(nursery, kind):
    changes, state, woken = kind(), [], []

    async def wait_for(size):
        await changes.wait_until(lambda: len(state) >= size)
        woken.append(size)

    for size in 1, 1, 2:
        nursery.start_soon(wait_for, size)
    await wait_all_tasks_blocked()
    state.append("news")
    changes.announce()
    await wait_all_tasks_blocked()
    assert woken == [1, 1]


async def test_a_waiter_sleeps_on_until_its_condition_holds_or_fails(nursery):
    conditions, divisors, askers, failed = Conditions(), [1], [], trio.Event()

    def condition():
        askers.append(trio.lowlevel.current_task())
        return 0 / divisors[-1]

    async def wait():
        with pytest.raises(ZeroDivisionError):
            await conditions.wait_until(condition)
        failed.set()

    nursery.start_soon(wait)
    await wait_all_tasks_blocked()
    conditions.announce()
    await wait_all_tasks_blocked()
    assert askers[1:] == [trio.lowlevel.current_task()]
    divisors.append(0)
    conditions.announce()
    await failed.wait()


async def test_a_wakeup_is_kept_for_one_wait(autojump_clock):
    wakeup = Wakeup()
    wakeup.set()
    await wakeup.wait()
    with trio.move_on_after(60) as second:
        await wakeup.wait()
    assert second.cancelled_caught


async def test_work_that_is_not_urgent_wakes_once_at_its_first_deadline(nursery, autojump_clock):
    wakeup, woken_at = Wakeup(), []

    async def work():
        while True:
            await wakeup.wait()
            woken_at.append(trio.current_time())

    wakeup.set_within(5)
    nursery.start_soon(work)
    for pause_s in 2, 8, 1:
        await trio.sleep(pause_s)
        wakeup.set_within(5)
    wakeup.set()
    await trio.sleep(100)
    assert woken_at == [5, 11]
