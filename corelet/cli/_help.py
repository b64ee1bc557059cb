"""What `-h` prints."""

import textwrap
from collections.abc import Iterable

from corelet.cli._index import GROUPS, load_command, members_of

_WIDTH = 79
_MAX_LABEL_WIDTH = 26


def describe_command(name: str) -> str:
    command = load_command(name)
    arguments = (argument.metavar for argument in command.arguments)
    usage = " ".join(["Usage: corelet", name, "[FLAGS]", *arguments])
    paragraphs = (textwrap.fill(paragraph, _WIDTH) for paragraph in _paragraphs(name))
    flags = (
        (f"-{flag.flag} {flag.metavar}", flag.help + (flag.variable and f" [${flag.variable}]"))
        for flag in command.flags.values()
        if flag.help
    )
    return "\n\n".join([usage, *paragraphs, *([_listing("Flags", flags)] if command.flags else [])])


def describe_group(name: str) -> str:
    members = {member: f"{name} {member}".strip() for member in members_of(name)}
    rows = ((member, GROUPS.get(full) or _paragraphs(full)[0]) for member, full in members.items())
    usage = f"Usage: corelet {name or '[-version]'} COMMAND"
    return "\n\n".join([usage, GROUPS[name], _listing("Commands", rows)])


def _paragraphs(name: str) -> list[str]:
    text = load_command(name).function.__doc__ or ""
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]


def _listing(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    texts = dict(rows)
    width = min(max(map(len, texts)), _MAX_LABEL_WIDTH)
    lines = (
        textwrap.fill(
            text,
            _WIDTH,
            initial_indent=f"  {label:<{width}}  ",
            subsequent_indent=" " * (width + 4),
            break_on_hyphens=False,
        )
        for label, text in texts.items()
    )
    return "\n".join([f"{heading}:", *lines])
