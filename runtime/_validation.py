"""Checks each task's `config` block against its driver, before anything runs."""

from collections.abc import Callable
from typing import Any

import attrs

from corelet.drivers import DriverError, preview_config
from corelet.model import InvalidError, Job, Problem, Task
from corelet.runtime._plugins import AnyDriver, load_driver_class


@attrs.frozen
class DriverFindings:
    mistakes: tuple[Problem, ...] = ()  # Wrong on any host.
    refusals: tuple[Problem, ...] = ()  # Not allowed or not supported on this one.


def check_driver_configs(
    job: Job, configure: Callable[[str, type[AnyDriver]], Any]
) -> DriverFindings:
    """Blocks while it imports drivers. `configure` gives a driver's plugin configuration."""
    mistakes: list[Problem] = []
    refusals: list[Problem] = []
    for group_index, group in enumerate(job.task_groups):
        for task_index, task in enumerate(group.tasks):
            place = ("TaskGroups", group_index, "Tasks", task_index)
            found = _check_task(task, configure)
            mistakes += [problem.under(*place) for problem in found.mistakes]
            refusals += [problem.under(*place) for problem in found.refusals]
    return DriverFindings(tuple(mistakes), tuple(refusals))


def _check_task(task: Task, configure: Callable[[str, type[AnyDriver]], Any]) -> DriverFindings:
    try:
        driver = load_driver_class(task.driver)
        config = preview_config(driver.task_config, task.config)
    except DriverError as error:
        return DriverFindings(mistakes=(Problem(("Driver",), str(error)),))
    except InvalidError as error:
        return DriverFindings(mistakes=tuple(one.under("Config") for one in error.problems))
    if config is None:
        return DriverFindings()
    if task.resources.cores and driver.preferred_cpus(config):
        message = (
            "cannot both choose cpus in config and reserve them with resources.cores: "
            "corelet chooses reserved cpus. Remove one of the two."
        )
        return DriverFindings(mistakes=(Problem(("Resources", "Cores"), message),))
    refusals = driver.check(config, configure(task.driver, driver))
    return DriverFindings(refusals=tuple(one.under("Config") for one in refusals))
