"""What the hooks prepare, and what the driver returns, comes back to the driver."""

import attrs

from corelet import hooks
from corelet.drivers import TaskRun
from corelet.drivers.testing import ScriptedDriver
from corelet.runtime.runners._run_records import RunSpec, assemble
from tests.runtime.harness import alloc, task


def test_a_field_comes_from_the_last_source_that_has_it_unless_it_is_given():
    record = attrs.make_class("Record", ["a", "b", "c"])
    partial = attrs.make_class("Partial", ["b", "c", "other"])
    assert assemble(record, record(1, 1, 1), partial(2, 2, 2), c=3) == record(1, 2, 3)


def test_the_names_that_are_copied_match():
    """A field with a default that was renamed on one side would be dropped without an error."""
    saved = set(attrs.fields_dict(RunSpec))
    assert saved - {*dir(hooks.TaskSetup), *dir(hooks.AllocSetup)} == {"number", "cgroup", "handle"}
    assert saved - set(attrs.fields_dict(TaskRun)) == {"number", "hidden"}


async def test_a_drivers_handle_is_given_back_after_a_restart(machine, autojump_clock):
    handles = {}

    class WithHandle(ScriptedDriver):
        async def start(self, run):
            return attrs.evolve(await super().start(run), handle="h")

        async def recover(self, run):
            handles["recover"] = run.handle
            return await super().recover(run)

        async def wait(self, run):
            handles["wait"] = run.handle
            return await super().wait(run)

        async def destroy(self, run):
            handles["destroy"] = run.handle
            await super().destroy(run)

    machine.driver = WithHandle(machine.world)
    async with machine.agent():
        await machine.run(alloc(task("main")), seconds=1)
    assert handles.pop("wait") == "h"
    machine.store.commit()
    async with machine.agent():
        await machine.stop(seconds=9)
    assert handles == {"recover": "h", "wait": "h", "destroy": "h"}
