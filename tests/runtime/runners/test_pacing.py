"""Allocations begin a few at a time."""

from unittest import mock

import trio

from corelet import hooks
from corelet.runtime.runners._pacing import AT_ONCE, TURN_S
from tests.runtime.harness import alloc, task

MANY = [alloc(task("t"), id=f"a{number}") for number in range(3 * AT_ONCE)]


class Slow(hooks.AllocHook):
    def __init__(self, seconds):
        self.seconds, self.began, self.ids = seconds, [], []

    async def prerun(self, setup):
        self.began.append(round(trio.current_time(), 3))
        self.ids.append(setup.alloc.id)
        await trio.sleep(self.seconds)
        return setup


def rounds_of(seconds):
    return [round(turn * seconds, 3) for turn in range(3) for _ in range(AT_ONCE)]


async def test_the_next_begins_once_one_runs(machine, autojump_clock):
    machine.alloc_hooks = [slow := Slow(0.01)]
    async with machine.agent():
        await machine.run(*MANY, seconds=1)
        assert {machine.status(one.id) for one in MANY} == {"running"}
    assert slow.began == rounds_of(0.01)


async def test_those_that_wait_for_something_do_not_hold_up_the_rest(machine, autojump_clock):
    machine.alloc_hooks = [slow := Slow(3600)]
    async with machine.agent():
        await machine.run(*MANY, seconds=1)
    assert slow.began == rounds_of(TURN_S)


async def test_one_that_is_stopped_before_its_turn_never_starts(machine, autojump_clock):
    machine.alloc_hooks = [Slow(1)]
    async with machine.agent():
        await machine.run(*MANY)
        await machine.stop(MANY[-1].id, seconds=5)
        assert machine.status(MANY[-1].id) == "complete"
        assert len(machine.calls("start")) == len(MANY) - 1


async def test_a_new_agent_first_takes_up_what_ended_while_there_was_none(machine, autojump_clock):
    async with machine.agent():
        await machine.run(*MANY)
        await machine.store.flush()
        run_ids = [machine.run_id("t", one.id) for one in MANY]

    keeper = mock.AsyncMock()
    keeper.held_run_ids.return_value = frozenset(run_ids)
    keeper.running_run_ids.return_value = frozenset(run_ids[:-1])
    machine.alloc_hooks = [slow := Slow(0.01)]
    async with machine.agent(keeper=keeper):
        await machine.run(seconds=1)
    assert slow.began == rounds_of(0.01) and MANY[-1].id in slow.ids[:AT_ONCE]
    assert len(machine.calls("start")) == len(MANY)
