"""What the checks of a job's parts have in common."""

import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from corelet.durations import format_duration
from corelet.model._problem import Problem, quote, suggest, wire_name

T = TypeVar("T")
Problems = Iterator[Problem]


def under(problems: Iterable[Problem], *prefix: str | int) -> Problems:
    """Prefixes each problem's path, to place it inside the block around it."""
    return (problem.under(*prefix) for problem in problems)


def in_range(value: object, field: str, least: int, most: int | None = None) -> Problems:
    number = getattr(value, field)
    if number < least or (most is not None and number > most):
        show = format_duration if field.endswith("_ns") else str
        # The name in a job file, which has no unit.
        name = field.removesuffix("_ns").removesuffix("_mb")
        fix = f"at least {show(least)}" if most is None else f"from {least} to {most}"
        yield Problem((wire_name(field),), f"cannot use {name} = {show(number)}: make it {fix}")


def check_each(check: Callable[[T], Problems], items: Iterable[T], key: str) -> Problems:
    for index, item in enumerate(items):
        yield from under(check(item), key, index)


def at_most(most: int, count: int, key: str) -> Problems:
    if count > most:
        yield Problem((key, most), f"cannot have {count} {key.lower()} here: keep to {most}")


def one_of(value: object, field: str, choices: tuple[str, ...]) -> Problems:
    if (text := getattr(value, field)) not in choices:
        fix = f"write one of {', '.join(filter(None, choices))}"
        yield Problem((wire_name(field),), f"cannot use {field} = {quote(text)}: {fix}")


def check_signal(value: object, field: str) -> Problems:
    if (name := getattr(value, field)) not in signal.Signals.__members__:
        fix = suggest(name, signal.Signals.__members__, "name one such as SIGTERM")
        yield Problem((wire_name(field),), f"cannot send the signal {quote(name)}: {fix}")


def check_unique_names(blocks: Iterable[Any], key: str, plural: str = "") -> Problems:
    seen = set()
    for index, block in enumerate(blocks):
        if block.name in seen:
            message = f"cannot have two {plural or key.lower()} named {quote(block.name)}"
            yield Problem((key, index, "Name"), f"{message}: rename one")
        seen.add(block.name)
