"""Data directories of each saved format, as text. Every later version must open them all.

    python -m integration.data_dirs [--unreleased]

writes the one for the present format, with its schema, as root. Once a format is released its
folder stays as it is, so one that exists is written again only with `--unreleased`.
"""

import contextlib
import functools
import importlib
import json
import os
import shutil
import sqlite3
import uuid
import zlib
from pathlib import Path

from nacl.bindings import (
    crypto_aead_xchacha20poly1305_ietf_decrypt,
    crypto_aead_xchacha20poly1305_ietf_encrypt,
)

from corelet.agent._saved_kinds import LOADED_WHEN_USED, declared_kinds
from corelet.model import Job
from corelet.store._schema import schema_of

FOLDER = Path(__file__).parent
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def present_schema():
    """Every field of every kind of record, one to a line."""
    for part in "corelet.agent._service", *LOADED_WHEN_USED:
        importlib.import_module(part)
    classes = {"Job": Job} | dict(sorted(declared_kinds().items()))
    return [name + line[1:] for name, cls in classes.items() for line in schema_of(cls)]


def pack(agent, folder):
    """Save the data directory of an agent that is not running."""

    def general(text):
        for name, value in _particulars(agent).items():
            text = text.replace(value, name)
        # It is to be from a boot that is over, even on the machine that has just made it.
        return text.replace(_BOOT_ID.read_text().strip(), str(uuid.UUID(int=0)))

    private = agent.data_dir / "corelet"
    (folder / "keeper").mkdir(parents=True)
    for file in private.glob("*.db"):
        shutil.copy(file.with_suffix(".key"), folder)
        (folder / f"{file.stem}.sql").write_text(general(_dump(file)))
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
    for key in folder.glob("*.key"):
        shutil.copy(key, private)
    for dump in folder.glob("*.sql"):
        file = private / f"{dump.stem}.db"
        with contextlib.closing(sqlite3.connect(file)) as database:
            database.create_function("encrypt", 4, functools.partial(_encrypt, file))
            database.executescript(particular(dump))
    for path in folder.glob("keeper/*.json"):
        run = private / "keeper" / path.stem
        run.mkdir(parents=True)
        body = particular(path).strip().encode()
        (run / "record").write_bytes(b"%08x %b" % (zlib.crc32(body), body))


def _dump(file):
    """Records are in clear, so that paths can be filled in. Jobs stay as they were written."""
    with (
        contextlib.closing(sqlite3.connect(file)) as database,
        contextlib.closing(sqlite3.connect(":memory:")) as copy,
    ):
        (version,) = database.execute("PRAGMA user_version").fetchone()
        database.backup(copy)
        copy.create_function("decrypt", 4, functools.partial(_decrypt, file))
        copy.execute("UPDATE records SET value = decrypt(value, kind, key, schema)")
        lines = [f"PRAGMA user_version = {version};", *copy.iterdump()]
    return "\n".join([*lines, "UPDATE records SET value = encrypt(value, kind, key, schema);\n"])


# Format 2's encryption is spelt out again here, so that a change to corelet's own shows.


def _encrypt(file, text, *place):
    nonce = os.urandom(24)
    return nonce + crypto_aead_xchacha20poly1305_ietf_encrypt(
        text.encode(), json.dumps(["record", *place]).encode(), nonce, _key_of(file)
    )


def _decrypt(file, value, *place):
    return crypto_aead_xchacha20poly1305_ietf_decrypt(
        value[24:], json.dumps(["record", *place]).encode(), value[:24], _key_of(file)
    ).decode()


def _key_of(file):
    return bytes.fromhex(file.with_suffix(".key").read_text())


def _particulars(agent):
    return {"@HOME@": str(agent.home), "@CGROUP_PARENT@": agent.cgroup_parent}
