import contextlib
import sqlite3

import attrs
import pytest
from trio.testing import wait_all_tasks_blocked

from corelet.model import Allocation, job_from_wire
from corelet.runtime import StoreError, open_store
from corelet.runtime._store import LINGER_S


@attrs.frozen
class Thing:
    size: int
    text: str = ""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


async def test_the_last_change_of_each_key_is_kept(path):
    async with open_store(path) as store:
        store.stage("thing", "a", Thing(1))
        store.stage("thing", "b", Thing(2))
        await store.flush()
        store.stage("thing", "a", Thing(3))
        store.stage("thing", "b", None)
        store.stage("other", "a", Thing(4))
    async with open_store(path) as store:
        assert await store.load("thing", Thing) == {"a": Thing(3)}
    assert path.stat().st_mode & 0o777 == 0o600


async def test_text_that_is_not_unicode_is_kept(path):
    """An inherited environment variable may hold any bytes."""
    thing = Thing(1, b"caf\xe9".decode(errors="surrogateescape"))
    async with open_store(path) as store:
        store.stage("thing", "a", thing)
        await store.flush()
        assert await store.load("thing", Thing) == {"a": thing}


@pytest.mark.parametrize("damage", ["'{\"size\": '", '\'{"size": "1"}\'', "x'ff00'", "NULL"])
async def test_a_damaged_record_is_set_aside_and_the_rest_is_read(path, damage):
    async with open_store(path) as store:
        store.stage("thing", "bad", Thing(1))
        store.stage("thing", "good", Thing(2))
    execute(path, f"UPDATE records SET value = {damage} WHERE key = 'bad'")
    async with open_store(path) as store:
        assert await store.load("thing", Thing) == {"good": Thing(2)}
    assert execute(path, "SELECT key FROM damaged") == [("bad",)]


async def test_a_change_that_found_no_room_is_written_once_there_is(path):
    async with open_store(path) as store:
        connection = store._database.connection
        connection.execute("PRAGMA max_page_count = 8")
        store.stage("thing", "big", Thing(1, "x" * 100_000))
        with pytest.raises(StoreError, match="disk is full"):
            await store.flush()
        connection.execute("PRAGMA max_page_count = 1000")
        await store.flush()
        assert list(await store.load("thing", Thing)) == ["big"]


async def test_a_newer_format_is_refused_and_left_alone(path):
    execute(path, "PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="a newer corelet wrote it"):
        async with open_store(path):
            pass
    assert path.read_bytes() == before


async def test_a_file_that_is_no_database_is_explained(path):
    path.write_text("not a database" * 100)
    with pytest.raises(StoreError, match="move it away"):
        async with open_store(path):
            pass


async def test_changes_that_nobody_waits_for_share_a_commit_which_comes_unasked(path, mock_clock):
    async with open_store(path) as store:
        statements = []
        store._database.connection.set_trace_callback(statements.append)
        for size in range(10):
            store.stage("thing", "a", Thing(size))
            await wait_all_tasks_blocked()
        mock_clock.jump(LINGER_S)
        await wait_all_tasks_blocked()
        assert await store.load("thing", Thing) == {"a": Thing(9)}
        assert statements.count("COMMIT") == 1


async def test_allocations_that_are_read_back_share_their_job(path):
    def alloc(name, option):
        task = {"Name": "t", "Driver": "exec", "Config": {"option": option}}
        job = job_from_wire({"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [task]}]})
        return Allocation(id=name, job=job, group_name="g", resources={})

    async with open_store(path) as store:
        for name, option in (("a", 1), ("b", 1), ("c", True)):
            store.stage("alloc", name, alloc(name, option))
        await store.flush()
        a, b, c = (await store.load("alloc", Allocation)).values()
    assert a.job is b.job
    assert c.group.tasks[0].config["option"] is True
