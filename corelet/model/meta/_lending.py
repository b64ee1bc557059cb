"""The keys by which an owner lends the idle time of its cpus, and a shared task borrows it."""

from corelet.model._job import Job, TaskGroup, inherited_meta
from corelet.model._task import Task

LEND_KEY, BORROW_KEY = "corelet_lend", "corelet_borrow"
LENDING_CHOICES = ("none", "idle")


def lends(job: Job, group: TaskGroup, task: Task) -> bool:
    return bool(task.resources.cores) and inherited_meta(job, group, task).get(LEND_KEY) == "idle"


def borrows(job: Job, group: TaskGroup, task: Task) -> bool:
    return not task.resources.cores and inherited_meta(job, group, task).get(BORROW_KEY) == "idle"
