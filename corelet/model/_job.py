"""A job, with Nomad's defaults filled in."""

import attrs


@attrs.frozen(kw_only=True)
class TaskGroup:
    name: str


@attrs.frozen(kw_only=True)
class Job:
    id: str
    task_groups: tuple[TaskGroup, ...]
