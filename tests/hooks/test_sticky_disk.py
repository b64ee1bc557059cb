import attrs
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from corelet.hooks import AllocDirectories, StickyDisk
from tests.model.jobs import with_group
from tests.placement.placing import place_all


@pytest.fixture
async def pair(setup_for):
    [alloc] = place_all(with_group(EphemeralDisk={"Sticky": True}))
    old = await AllocDirectories(False).prerun(setup_for(alloc).parent)
    (old.directory / "alloc/data/kept").touch()
    return old, setup_for(attrs.evolve(alloc, id="new", previous_id=alloc.id)).parent


async def test_nothing_moves_until_the_previous_allocation_is_over(pair):
    (old, new), hook = pair, StickyDisk()
    await hook.prerun(old)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(hook.prerun, new)
        await wait_all_tasks_blocked()
        assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
        assert not new.directory.exists()
        await hook.postrun(old)
    await StickyDisk().prerun(new)  # As after a restart of the agent.
    assert (new.directory / "alloc/data/kept").exists()


async def test_a_link_in_place_of_a_folder_stays_behind(pair, tmp_path):
    old, new = pair
    (old.directory / "t/local").rmdir()
    (old.directory / "t/local").symlink_to(tmp_path)
    await StickyDisk().prerun(new)
    assert (new.directory / "alloc/data/kept").exists()
    assert not (new.directory / "t/local").exists()
