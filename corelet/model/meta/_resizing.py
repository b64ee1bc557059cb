"""The keys by which a task asks to be resized while it runs."""

from signal import Signals

from corelet.model._job import Job, TaskGroup, inherited_meta
from corelet.model._task import Task

RESIZE_KEY, RESIZE_SIGNAL_KEY = "corelet_resize", "corelet_resize_signal"
RESIZE_CHOICES = ("replace", "live")


def resizes_live(job: Job, group: TaskGroup, task: Task) -> bool:
    return inherited_meta(job, group, task).get(RESIZE_KEY) == "live"


def resize_signal(job: Job, group: TaskGroup, task: Task) -> Signals | None:
    return Signals.__members__.get(inherited_meta(job, group, task).get(RESIZE_SIGNAL_KEY, ""))
