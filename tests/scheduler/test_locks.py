"""Locks on variables, which expire under the scheduler's nursery."""

import pytest
import trio

from corelet.errors import ConflictError
from corelet.registry import LockedError, Variables
from tests.runtime.harness import MemoryStore
from tests.scheduler.harness import S, Site

PLACE = ("default", "leader")


async def acquire(variables, items=None, ttl_s=10):
    return (await variables.acquire(*PLACE, items or {}, ttl_ns=ttl_s * S, delay_ns=5 * S))[1].id


async def test_only_the_holder_changes_a_locked_variable(autojump_clock):
    variables = Variables(MemoryStore())
    await variables.put(*PLACE, {"a": "1"})
    held = await acquire(variables)
    for attempt in (
        lambda: acquire(variables),
        lambda: variables.put(*PLACE, {"a": "2"}),
        lambda: variables.put(*PLACE, {"a": "2"}, lock_id="other"),
        lambda: variables.release(*PLACE, ""),
        lambda: variables.delete(*PLACE),
    ):
        with pytest.raises(LockedError):
            await attempt()
    assert variables.get(*PLACE).items == {"a": "1"}
    await variables.put(*PLACE, {"a": "3"}, lock_id=held)
    assert (await variables.release(*PLACE, held)).items == {"a": "3"}
    with pytest.raises(LockedError, match="has no lock"):  # One that has lost it must find out.
        await variables.put(*PLACE, {"a": "4"}, lock_id=held)
    await variables.delete(*PLACE)


async def test_a_lock_that_is_not_renewed_is_lost_and_is_free_after_its_delay(autojump_clock):
    async with Site().running() as site:
        variables = site.scheduler.variables
        held = await acquire(variables)
        await trio.sleep(9)
        variables.renew(*PLACE, held)
        await trio.sleep(11)
        with pytest.raises(LockedError, match="not renewed in time"):
            variables.renew(*PLACE, held)
        with pytest.raises(LockedError):
            await acquire(variables)
        index = variables.index
        await trio.sleep(5)
        assert variables.index > index
        assert await acquire(variables) != held


async def test_a_lock_outlasts_a_crash_with_a_whole_ttl(autojump_clock):
    store = MemoryStore()
    held = await acquire(Variables(store))
    store.staged = {}
    await trio.sleep(3600)
    await (variables := Variables(store)).restore()
    await trio.sleep(9)
    with pytest.raises(LockedError):
        await acquire(variables)
    variables.renew(*PLACE, held)


@pytest.mark.parametrize("ttl_s", [9, 86_401])
async def test_the_ttl_has_bounds(ttl_s):
    with pytest.raises(ConflictError, match="from 10s to 24h"):
        await acquire(Variables(MemoryStore()), ttl_s=ttl_s)
