"""Takes the values of secrets out of a message that a driver or a hook has made of them."""

import itertools
import json
import re
from collections.abc import Mapping
from urllib.parse import quote

_PIECE_CHARS = 8
_MAX_MESSAGE_CHARS = 8192  # More than an event keeps. It bounds the search.


def redact(message: str, hidden: Mapping[str, str]) -> str:
    """Put `${NAME}` where the message has the value of NAME, or eight characters in a row of it.

    Pieces count because a message may cut a value short, or take a URL or a path apart.
    """
    if not hidden:
        return message
    message = message[:_MAX_MESSAGE_CHARS]
    names = [""] * len(message)  # Whose value each character is part of.
    for name, value in hidden.items():
        for spelling in _spellings(value):
            size = min(len(spelling), _PIECE_CHARS)
            for at in range(len(message) - size + 1):
                if message[at : at + size] in spelling:
                    names[at : at + size] = [name] * size
    for name in hidden:  # What an earlier call put in stays, even if it is like a value.
        for found in re.finditer(re.escape(f"${{{name}}}"), message):
            names[found.start() : found.end()] = [""] * len(found[0])
    runs = itertools.groupby(zip(names, message, strict=True), key=lambda pair: pair[0])
    return "".join(f"${{{name}}}" if name else "".join(c for _, c in run) for name, run in runs)


def _spellings(value: str) -> set[str]:
    escaped = (repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, errors="replace"))
    return {value, *escaped} - {""}
