"""Says why an agent with a given configuration would not run a job. It dials nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from corelet.agent.config._agent import AgentConfig
from corelet.agent.config._client import DRIVER_NOT_ALLOWED, ClientConfig
from corelet.drivers import DriverError
from corelet.model import InvalidError, Job, Problem, Task, quote, under
from corelet.runtime import installed_drivers


@attrs.frozen
class Obstacle:
    """One reason that a group of a job on the servers would not run on the node."""

    group: str
    reason: str


def obstacles_to_servers_job(wire: Mapping[str, Any], config: AgentConfig) -> Iterator[Obstacle]:
    """Judge each group of a job as a joined node does when it is given an allocation of it."""
    from corelet.cluster import read_job  # A lone host never imports it.

    def check(job: Job) -> list[Problem]:
        return [*config.client.problems_with(job), *forbidden_tasks(job, config.client)]

    for group in wire.get("TaskGroups") or ():
        try:
            read_job({**wire, "Stop": False, "Payload": None}, group["Name"], check)
        except InvalidError as error:
            yield from (Obstacle(group["Name"], problem.message) for problem in error.problems)


def forbidden_tasks(job: Job, config: ClientConfig) -> Iterator[Problem]:
    """Find the tasks that an agent accepts and then never starts, because of its settings."""
    for group_index, group in enumerate(job.task_groups):
        for task_index, task in enumerate(group.tasks):
            yield from under(_of_task(task, config), "TaskGroups", group_index, "Tasks", task_index)


def _of_task(task: Task, config: ClientConfig) -> Iterator[Problem]:
    cannot = f"cannot use the driver {quote(task.driver)}"
    if not config.allows_driver(task.driver):
        yield Problem(("Driver",), f"{cannot}: {DRIVER_NOT_ALLOWED}")
    elif _is_turned_off(task.driver, config):
        why = (
            f'it is off; add plugin "{task.driver}" {{ config {{ enabled = true }} }} to the agent'
        )
        yield Problem(("Driver",), f"{cannot}: {why}")
    denied = config.denied_users
    if task.user and task.driver in denied.drivers and denied.denies(task.user):
        why = '"user.denylist" in client.options rules it out; choose another user'
        yield Problem(("User",), f"cannot run as user {quote(task.user)}: {why}")


def _is_turned_off(driver: str, config: ClientConfig) -> bool:
    try:
        settings = installed_drivers()[driver].load_spec().plugin_config_in(config.plugins)
    except (KeyError, DriverError):
        return False  # The check of the task's `config` has said so.
    return getattr(settings, "enabled", True) is False
