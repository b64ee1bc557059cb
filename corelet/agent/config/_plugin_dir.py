"""Reads `plugin` blocks, and finds the programs in `plugin_dir` that they may name."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from corelet.agent.config._files import convert, members
from corelet.jobspec.hcl import HclError, Located, Location, quote, to_strings

_PREFIX = "nomad-driver-"


def read_plugin_blocks(
    name: str, blocks: Sequence[Located]
) -> tuple[tuple[str, ...] | None, Located]:
    """Give a plugin's `args` and `config`. A later one of either replaces an earlier one whole."""
    args, config = None, Located(blocks[0].at, {})
    for key, member in (entry for block in blocks for entry in members(name, block)):
        if key == "args":
            args = tuple(convert(key, to_strings, member))
        elif key != "config":
            message = f"there is no setting {quote(key)} in plugin. Put it in config {{ }}."
            raise HclError(message, member.at)
        elif entries := dict(members(key, member)):
            config = Located(member.at, entries)
    return args, config


def refuse_misspelt(name: str, at: Location, known: Sequence[str]) -> None:
    """Refuse a block whose name is nearly a plugin's, since a restriction in it would be lost."""
    if _PREFIX + name in known:
        message = f'a plugin block is named after its file. Write plugin "{_PREFIX}{name}".'
        raise HclError(message, at)
    # Without the prefix, which would make any two programs' names close.
    alike = [other for other in known if other.startswith(_PREFIX) == name.startswith(_PREFIX)]
    stems = [other.removeprefix(_PREFIX) for other in alike]
    if difflib.get_close_matches(name.removeprefix(_PREFIX), stems):
        message = f"there is no driver {quote(name)} on this host. Install it, or remove this."
        raise HclError(message, at, misspelt=name, known=alike)


def programs_in(values: Mapping[str, Any]) -> dict[str, Path]:
    """Give each file in the plugins' folder, by the name that its `plugin` block would have."""
    data_dir = values.get("data_dir")
    folder = values.get("plugin_dir") or (data_dir and data_dir / "plugins")
    try:
        names = sorted(os.listdir(folder)) if folder else []
    except OSError:  # As in Nomad, it need not exist. A user may also have no right to list it.
        return {}
    paths = (folder / name for name in names)
    return {path.name.removesuffix(".exe"): path for path in paths if not os.path.isdir(path)}
