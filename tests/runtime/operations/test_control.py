import attrs
import pytest
import trio

from corelet.cgroupslib import TaskCgroup, Usage
from corelet.runtime.operations import ExecOutput, OperationError, relay
from corelet.runtime.operations._sampler import Sampler
from tests.runtime.harness import inline
from tests.runtime.operations.node import PretendSession


def restarts(node):
    return {name for name, state in node.statuses["a"].tasks.items() if state.restarts}


@pytest.mark.parametrize(("task", "reached"), [("web", ["web"]), ("", ["web", "side"])])
async def test_a_signal_reaches_running_tasks_and_is_recorded(node, task, reached, autojump_clock):
    await node.operations.signal("a", task, "hup")
    await node.pass_time(0)
    assert [name for _, name in node.calls("SIGHUP")] == reached
    assert node.events("web")[-1] == "Signaling"


@pytest.mark.parametrize(
    ("task", "all_tasks", "expected"),
    [("web", False, {"web"}), ("", False, {"web", "side"}), ("", True, {"web", "side", "init"})],
)
async def test_restart(node, task, all_tasks, expected, autojump_clock):
    await node.operations.restart("a", task, all_tasks=all_tasks)
    await node.pass_time(1)
    assert restarts(node) == expected
    assert node.state("web").state == "running"
    assert not node.state("after").started_at_ns


async def test_a_restart_that_was_answered_is_durable(node, autojump_clock):
    await node.operations.restart("a", "web", all_tasks=False)
    assert '"restarting": ["web"]' in node.store.durable["progress", "a"]


async def test_a_full_disk_refuses_a_restart_and_changes_nothing(node, autojump_clock):
    node.store.is_full = True
    with pytest.raises(OperationError, match="disk is full"):
        await node.operations.restart("a", "", all_tasks=False)
    await node.pass_time(1)
    assert restarts(node) == set()


async def test_an_allocation_that_has_ended_is_not_restarted(node, autojump_clock):
    await node.stop(seconds=1)
    with pytest.raises(OperationError, match="has ended"):
        await node.operations.restart("a", "", all_tasks=True)


async def test_output_is_all_sent_to_a_slow_caller_though_a_child_holds_it_open(autojump_clock):
    session, sent = PretendSession(), []
    _, inputs = trio.open_memory_channel(0)

    async def send_slowly(output):
        await trio.sleep(60)
        sent.append(output)

    await session.out.send_all(b"x" * 200_000)
    session.exit(3, closes_output=False)
    assert await relay(session, inputs, send_slowly) == 3
    assert sum(len(output.data) for output in sent) == 200_000
    assert sent[-1] == ExecOutput("stdout", b"")


async def test_samples_are_taken_only_on_demand_and_shared(autojump_clock):
    @attrs.define
    class HalfBusy:
        reads: int = 0

        def usage(self, cgroup):
            self.reads += 1
            return Usage(user_ns=int(trio.current_time() * 0.5e9))

    kernel = HalfBusy()
    sampler = Sampler(kernel, inline, lambda: [TaskCgroup(name="x"), TaskCgroup(name="y")])
    await trio.sleep(100)
    assert kernel.reads == 0
    for name in "xy":
        usage = (await sampler.tasks({name}, 2000))[name]
        assert (usage.user_percent, usage.mhz) == pytest.approx((50, 1000))
    await trio.sleep(5)
    assert kernel.reads == 4
    await sampler.tasks({"x"}, 2000)
    assert (kernel.reads, trio.current_time()) == (6, 105.25)
