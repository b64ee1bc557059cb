"""A driver that quotes a task's secret gets it into no event and no log."""

import attrs
import pytest
from structlog.testing import capture_logs

from corelet.drivers import DriverError, ExitResult
from corelet.hooks import TaskHook
from tests.runtime.harness import alloc, task

SECRET, NAME = "correct-horse", "secret.db.password"


class Hides(TaskHook):
    async def prestart(self, setup):
        return attrs.evolve(setup, hidden={NAME: SECRET})


async def refuses(*_):
    raise DriverError(f"no such user {SECRET}", recoverable=True)


async def crashes(*_):
    raise KeyError(SECRET)


async def reports(*_):
    return ExitResult(exit_code=1, message=f"no such user {SECRET}")


def check(host, logs):
    shown = f"{logs} {host.state('main').events}"
    assert SECRET not in shown and f"${{{NAME}}}" in shown


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        *((name, one) for name in ("start", "wait", "destroy") for one in (refuses, crashes)),
        ("wait", reports),
    ],
)
async def test_in_a_run(autojump_clock, machine, method, fault):
    machine.task_hooks.append(Hides())
    setattr(machine.driver, method, fault)
    with capture_logs() as logs:
        async with machine.agent():
            await machine.run(alloc(task("main", run_for=1)), seconds=100)
    check(machine, logs)


async def test_after_a_restart_of_the_agent(autojump_clock, machine):
    machine.task_hooks.append(Hides())
    async with machine.agent():
        await machine.run(alloc(task("main")), seconds=1)
        machine.store.commit()
    machine.driver.recover = refuses
    with capture_logs() as logs:
        async with machine.agent():
            await machine.pass_time(10)
    check(machine, logs)
