"""A driver that quotes a task's secret gets it into no event and no log."""

import contextlib

import attrs
import pytest
from structlog.testing import capture_logs

from corelet.drivers import DriverError, ExitResult
from corelet.hooks import TaskHook, redact
from corelet.runtime.operations import OperationError
from tests.runtime.harness import alloc, task
from tests.runtime.operations.node import open_node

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


async def signal(host):
    await host.operations.signal("a", "web", "SIGHUP")


async def run_command(host):
    async with host.operations.exec("a", "web", ["true"], tty=False):
        pass


@pytest.mark.parametrize("operation", [signal, run_command])
async def test_in_an_answer_to_the_operator(autojump_clock, tmp_path, operation):
    @contextlib.asynccontextmanager
    async def refuses_to_open(*_, tty):
        yield await refuses()

    async with open_node(tmp_path, hooks=[Hides()]) as host:
        host.driver.signal, host.driver.exec = refuses, refuses_to_open
        with pytest.raises(OperationError) as refusal:
            await operation(host)
    assert str(refusal.value) == f"no such user ${{{NAME}}}"


def test_a_name_that_is_like_its_value_is_put_in_once():
    hidden = {NAME: "password1"}
    assert redact(redact("not password1", hidden), hidden) == f"not ${{{NAME}}}"
