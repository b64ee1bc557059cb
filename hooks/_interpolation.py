"""Nomad's run-time `${...}`, in a task's environment and in its driver's config."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from corelet.hooks._interface import HookError
from corelet.model import EventType

# Linux gives a process 2 MiB of arguments and environment by default.
MAX_EXPANDED_CHARS = 8 << 20

_REFERENCE = re.compile(r'\$\$\{|\$\{\s*(?:([\w.\-]+)|(env|meta|attr)\["([^"${}]*)"\])\s*\}')


@attrs.define
class Interpolator:
    """Fills in one task's texts, which together may grow by `MAX_EXPANDED_CHARS`."""

    _room: int = MAX_EXPANDED_CHARS

    def leniently(self, text: str, values: Mapping[str, str]) -> str:
        """For environment and meta, where Nomad leaves an unknown name as it is."""
        return _REFERENCE.sub(lambda match: self._spend(values.get(_name(match), match[0])), text)

    def strictly(self, data: Any, values: Mapping[str, str], literals: Collection[str]) -> Any:
        """For a driver's config, where an unknown name is a mistake unless it was escaped."""

        def replace(match: re.Match[str]) -> str:
            if match[0] == "$${":
                return "${"
            name = _name(match)
            if name not in values and name not in literals:
                raise HookError(_unknown(name, values), event=EventType.FAILED_VALIDATION)
            return self._spend(values.get(name, match[0]))

        def fill(value: Any) -> Any:
            if isinstance(value, str):
                return _REFERENCE.sub(replace, value)
            if isinstance(value, Mapping):
                return {fill(key): fill(item) for key, item in value.items()}
            return [fill(item) for item in value] if isinstance(value, list | tuple) else value

        return fill(data)

    def _spend(self, text: str) -> str:
        self._room -= len(text)
        if self._room < 0:
            raise HookError(
                f"cannot fill in ${{...}}: the task's text grows by over {MAX_EXPANDED_CHARS >> 20}"
                " MiB. Put large values in files.",
                event=EventType.FAILED_VALIDATION,
            )
        return text


def _name(match: re.Match[str]) -> str:
    plain, table, key = match.groups()
    if table is None:
        return plain or ""
    return key if table == "env" else f"{table}.{key}"


def _unknown(name: str, values: Mapping[str, str]) -> str:
    close = difflib.get_close_matches(name, values, n=1, cutoff=0.75)
    guess = f" Did you mean ${{{close[0]}}}?" if close else ""
    return (
        f"cannot fill in ${{{name}}} in the task's config: there is no such variable.{guess}"
        f" To leave it for a shell, write $${{{name}}}."
    )
