import attrs
import pytest

from corelet import hooks
from tests.runtime.harness import alloc, task


@pytest.fixture
def asking(setup_for):
    def make(id="a", level="cpuset", **meta):
        meta = {f"corelet_{key}": value for key, value in meta.items()}
        setup = setup_for(alloc(task("t", cores=1, fields={"meta": meta}), id=id))
        node = attrs.evolve(
            setup.node,
            huge_pages={"2MB": 8},
            max_realtime_priority=50,
            attributes={"corelet.isolation": level},
        )
        return attrs.evolve(setup, node=node)

    return make


async def test_the_priority_may_reach_the_operators_limit(asking):
    await hooks.Tuning().prestart(asking(realtime="rr:50"))
    with pytest.raises(hooks.HookError, match="max_realtime_priority = 51"):
        await hooks.Tuning().prestart(asking(realtime="rr:51"))


@pytest.mark.parametrize("meta", [{"realtime": "fifo:1"}, {"huge_pages": "1x2MB"}])
async def test_neither_is_given_without_a_cgroup(asking, meta):
    with pytest.raises(hooks.HookError, match="no cgroup"):
        await hooks.Tuning().prestart(asking(level="affinity", **meta))


async def test_pages_of_an_adopted_run_are_held_until_it_exits(asking):
    hook, old = hooks.Tuning(), asking("old", huge_pages="5x2MB")
    await hook.poststart(
        hooks.RunningTask(parent=old.parent, node=old.node, task=old.task, env={}, control=None)
    )
    await hook.prestart(asking("fits", huge_pages="3x2MB"))
    with pytest.raises(hooks.HookError, match="0 of 8 are free") as refusal:
        await hook.prestart(asking("new", huge_pages="5x2MB"))
    assert refusal.value.recoverable
    await hook.exited(old.parent.alloc, old.task)
    await hook.prestart(asking("new", huge_pages="5x2MB"))
