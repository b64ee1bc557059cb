"""Data directories of each saved format, as text. Every later version must open them all.

    python -m integration.data_dirs

writes the one for the present format, as root. Once a format is released, leave its folder alone.
"""

import contextlib
import sqlite3
import uuid
import zlib
from pathlib import Path

FOLDER = Path(__file__).parent
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def pack(agent, folder):
    """Save the data directory of an agent that is not running."""

    def general(text):
        for name, value in _particulars(agent).items():
            text = text.replace(value, name)
        # It is to be from a boot that is over, even on the machine that has just made it.
        return text.replace(_BOOT_ID.read_text().strip(), str(uuid.UUID(int=0)))

    private = agent.data_dir / "corelet"
    with contextlib.closing(sqlite3.connect(private / "state.db")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        with contextlib.closing(sqlite3.connect(":memory:")) as copy:
            database.backup(copy)
            copy.execute("UPDATE records SET value = CAST(value AS TEXT)")  # Else it is hex.
            dump = [f"PRAGMA user_version = {version};", *copy.iterdump()]
    dump.append("UPDATE records SET value = CAST(value AS BLOB);")
    (folder / "keeper").mkdir(parents=True)
    (folder / "state.sql").write_text(general("\n".join(dump)) + "\n")
    for record in private.glob("keeper/run.*/record"):
        _checksum, _, body = record.read_text().partition(" ")
        (folder / "keeper" / f"{record.parent.name}.json").write_text(general(body) + "\n")


def unpack(folder, agent):
    def particular(path):
        text = path.read_text()
        for name, value in _particulars(agent).items():
            text = text.replace(name, value)
        return text

    private = agent.data_dir / "corelet"
    private.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(private / "state.db")) as database:
        database.executescript(particular(folder / "state.sql"))
    for path in folder.glob("keeper/*.json"):
        run = private / "keeper" / path.stem
        run.mkdir(parents=True)
        body = particular(path).strip().encode()
        (run / "record").write_bytes(b"%08x %b" % (zlib.crc32(body), body))


def _particulars(agent):
    return {"@HOME@": str(agent.home), "@CGROUP_PARENT@": agent.cgroup_parent}
