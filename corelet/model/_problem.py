"""Mistakes in a job, tied to the place in it that is at fault."""

from collections.abc import Iterable

import attrs

# Keys and indexes into Nomad's JSON for a job, such as ("TaskGroups", 0, "Tasks", 1, "Driver").
WirePath = tuple[str | int, ...]


@attrs.frozen
class Problem:
    path: WirePath
    message: str  # What is wrong, and the fix.

    def under(self, *prefix: str | int) -> "Problem":
        return Problem((*prefix, *self.path), self.message)


class InvalidError(Exception):
    """A job or a configuration has mistakes."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("; ".join(problem.message for problem in self.problems))
