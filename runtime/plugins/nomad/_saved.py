"""Small records in a driver's own folder. None means anything after a reboot, so none is synced."""

import json
from pathlib import Path
from typing import TypeVar

import attrs
import cattrs
import trio

T = TypeVar("T")


async def save(file: Path, record: attrs.AttrsInstance) -> None:
    def write() -> None:
        new = file.with_suffix(".new")
        new.write_text(json.dumps(attrs.asdict(record)))
        new.replace(file)

    await trio.to_thread.run_sync(write)


async def load(file: Path, cls: type[T]) -> T | None:
    """Give None for a record that is missing or damaged."""

    def read() -> T | None:
        try:
            return cattrs.structure(json.loads(file.read_bytes()), cls)
        except (FileNotFoundError, ValueError, cattrs.BaseValidationError):
            return None

    return await trio.to_thread.run_sync(read)
