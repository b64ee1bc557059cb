"""The scheduler's records of format 1 are read with nothing lost."""

import contextlib
import json
import sqlite3

from corelet.model import to_plain
from corelet.scheduler.state._state import PLACEMENTS
from corelet.store import open_store
from integration.data_dirs import FOLDER

ALLOCATED = ("resources", "ports", "mbits", "bound_memory_mb")


async def test_an_allocation_keeps_what_was_allocated_to_it(tmp_path):
    path = tmp_path / "state.db"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript((FOLDER / "format-1/state.sql").read_text())
        rows = database.execute("SELECT key, value FROM records WHERE kind = 'placement'")
        saved = {key: json.loads(text) for key, text in rows}

    async with open_store(path) as store:
        records = await store.load(PLACEMENTS)

    assert saved and records.keys() == saved.keys()
    for key, record in records.items():
        expected = {name: saved[key][name] for name in ALLOCATED} | {"resizes": 0}
        assert to_plain(record.allocated) == expected
