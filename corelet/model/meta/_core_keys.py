"""Checks of the keys for lending and resizing."""

from collections.abc import Iterator
from signal import Signals

from corelet.model._job import Job, TaskGroup
from corelet.model._problem import Problem, quote, suggest
from corelet.model._task import Task
from corelet.model.meta._lending import BORROW_KEY, LEND_KEY, LENDING_CHOICES
from corelet.model.meta._resizing import (
    RESIZE_CHOICES,
    RESIZE_KEY,
    RESIZE_SIGNAL_KEY,
    resizes_live,
)

_CHOICES = {LEND_KEY: LENDING_CHOICES, BORROW_KEY: LENDING_CHOICES, RESIZE_KEY: RESIZE_CHOICES}
CORE_KEYS = (*_CHOICES, RESIZE_SIGNAL_KEY)


def check_core_key(key: str, text: str) -> Iterator[Problem]:
    if key == RESIZE_SIGNAL_KEY:
        if text and text not in Signals.__members__:
            fix = suggest(text, Signals.__members__, "name a signal such as SIGHUP")
            yield Problem((key,), f"cannot use {key} = {quote(text)}: {fix}")
    elif text not in (choices := _CHOICES[key]):
        fix = suggest(text, choices, f"use one of {', '.join(choices)}")
        yield Problem((key,), f"cannot use {key} = {quote(text)}: {fix}")


def check_core_keys_of(job: Job, group: TaskGroup, task: Task) -> Iterator[Problem]:
    """Refuse a task's own key that cannot apply to it. An inherited one is for other tasks."""
    if task.meta.get(LEND_KEY) == "idle" and not task.resources.cores:
        message = f"cannot use {LEND_KEY} without cores: set resources.cores, or remove it"
        yield Problem(("Meta", LEND_KEY), message)
    if task.meta.get(BORROW_KEY) == "idle" and task.resources.cores:
        message = f"cannot use {BORROW_KEY} with cores: only a shared task borrows. Remove one"
        yield Problem(("Meta", BORROW_KEY), message)
    if task.meta.get(RESIZE_SIGNAL_KEY) and not resizes_live(job, group, task):
        message = f'cannot use {RESIZE_SIGNAL_KEY} alone: set {RESIZE_KEY} = "live", or remove it'
        yield Problem(("Meta", RESIZE_SIGNAL_KEY), message)
