"""What a pinned service may ask for in its task's meta: real-time priority and huge pages."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from corelet.model._problem import Problem, quote
from corelet.model._task import Task

REALTIME_KEY, HUGE_PAGES_KEY = "corelet_realtime", "corelet_huge_pages"

_REALTIME = re.compile(r"(fifo|rr):([1-9][0-9]?)")
_HUGE_PAGES = re.compile(r"([1-9][0-9]{0,8}) ?x ?([1-9][0-9]{0,3}[KMG]B)")


class Realtime(NamedTuple):
    policy: str = ""  # "fifo" or "rr", or blank for the normal scheduler.
    priority: int = 0


def realtime_of(task: Task) -> Realtime:
    match = _REALTIME.fullmatch(task.meta.get(REALTIME_KEY, ""))
    return Realtime(match[1], int(match[2])) if match else Realtime()


def huge_pages_of(tasks: Iterable[Task]) -> Counter[str]:
    """Add up the pages that the tasks ask for, by a size such as `2MB`."""
    pages = Counter[str]()
    for task in tasks:
        if match := _HUGE_PAGES.fullmatch(task.meta.get(HUGE_PAGES_KEY, "")):
            pages[match[2]] += int(match[1])
    return pages


def check_tuning(task: Task) -> Iterator[Problem]:
    """Find what is wrong with these keys on any node."""
    for key, pattern, fix in (
        (REALTIME_KEY, _REALTIME, 'write "fifo:N" or "rr:N", with a priority N from 1 to 99'),
        (HUGE_PAGES_KEY, _HUGE_PAGES, 'write a count and a page size, such as "512x2MB"'),
    ):
        if key in task.meta and not pattern.fullmatch(task.meta[key]):
            yield Problem(("Meta", key), f"cannot use {key} = {quote(task.meta[key])}: {fix}")
    if REALTIME_KEY in task.meta and not task.resources.cores:
        why = "it could take a shared cpu from every other task. Set resources.cores"
        yield Problem(("Meta", REALTIME_KEY), f"cannot use {REALTIME_KEY} on a shared task: {why}")


def why_no_realtime(task: Task, most_allowed: int) -> str | None:
    if (priority := realtime_of(task).priority) <= most_allowed:
        return None
    return (
        f"cannot give task {quote(task.name)} the real-time priority {priority} without the "
        f"operator's consent. Add corelet {{ max_realtime_priority = {priority} }} to the agent's "
        "configuration."
    )


def why_no_huge_pages(size: str, wanted: int, total: int | None, held: int = 0) -> str | None:
    """Say why a node with `total` such pages has too few. None is a size that it does not count."""
    failed = f"cannot give {wanted} huge pages of {size}"
    if total is None:
        return (
            f"{failed}: this node counts none of that size. Reserve them on the host, and start "
            "the agent with corelet { count_huge_pages = true }."
        )
    if wanted > total - held:
        fix = "stop another allocation" if wanted <= total else "reserve more on the host"
        free = max(total - held, 0)
        return f"{failed}: {free} of {total} are free. Lower {HUGE_PAGES_KEY}, or {fix}."
    return None
