"""How much is measured. Each field is a flag too."""

import attrs


def _size(default: int, meaning: str) -> int:
    size: int = attrs.field(default=default, metadata={"help": meaning})
    return size


@attrs.frozen(kw_only=True)
class Sizes:
    runs: int = _size(12, "Samples of each time to start. Half as many of the overlap.")
    tasks: int = _size(100, "Tasks that start at once.")
    many_tasks: int = _size(1000, "The same, for growth.")
    finished: int = _size(10_000, "Allocations that finish, for history.")
    window_s: int = _size(15, "How long cpu use is measured, after as long to settle.")
    rounds: int = _size(6, "Runs of the sensitive task in each setting.")
