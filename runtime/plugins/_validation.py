"""Checks each task's `config` block against its driver, before anything runs."""

import functools
from collections.abc import Sequence

import attrs

from corelet.drivers import Capabilities, DriverError
from corelet.hooks import unmet_by_driver
from corelet.model import InvalidError, Job, Problem, Task
from corelet.runtime.plugins._binaries import DriverBinary
from corelet.runtime.plugins._discovery import (
    OWN_PACKAGE,
    DaemonCall,
    installed_drivers,
    load_driver_spec,
)
from corelet.runtime.plugins._spec import DriverSpec, PluginSettings

CHECK_DEADLINE_S = 20.0


@attrs.frozen
class DriverFindings:
    """What its drivers have against a job."""

    mistakes: tuple[Problem, ...] = ()  # Wrong on any host.
    refusals: tuple[Problem, ...] = ()  # Not allowed or not supported on this one.


def check_driver_configs(
    job: Job, settings: PluginSettings, binaries: Sequence[DriverBinary] = ()
) -> DriverFindings:
    """Check every task of a job. This blocks while it imports drivers."""
    mistakes: list[Problem] = []
    refusals: list[Problem] = []
    hung: set[str] = set()
    for group_index, group in enumerate(job.task_groups):
        for task_index, task in enumerate(group.tasks):
            place = ("TaskGroups", group_index, "Tasks", task_index)
            found = _check_in_time(task, settings, binaries, hung)
            mistakes += [problem.under(*place) for problem in found.mistakes]
            refusals += [problem.under(*place) for problem in found.refusals]
            if not found.mistakes:
                capabilities = load_driver_spec(task.driver, binaries).capabilities
                unmet = unmet_by_driver(group, task_index, capabilities)
                refusals += [problem.under(*place[:2]) for problem in unmet]
    return DriverFindings(tuple(mistakes), tuple(refusals))


def capabilities_of(driver: str, binaries: Sequence[DriverBinary] = ()) -> Capabilities | None:
    """Give a driver's capabilities, or None if it cannot be loaded. This blocks to import it."""
    try:
        return load_driver_spec(driver, binaries).capabilities
    except DriverError:
        return None


def _check_in_time(
    task: Task, settings: PluginSettings, binaries: Sequence[DriverBinary], hung: set[str]
) -> DriverFindings:
    try:
        spec = load_driver_spec(task.driver, binaries)
        if installed_drivers(binaries)[task.driver].package == OWN_PACKAGE:
            return _check(task, spec, settings)  # Ours cannot hang, and a thread is slow to start.
        if task.driver not in hung:
            check = DaemonCall(functools.partial(_check, task, spec, settings), CHECK_DEADLINE_S)
            if check.wait_done():
                return check.result()
        hung.add(task.driver)
        raise DriverError(f"the driver's check of the config took over {CHECK_DEADLINE_S:g}s")
    except DriverError as error:
        return DriverFindings(mistakes=(Problem(("Driver",), str(error)),))


def _check(task: Task, spec: DriverSpec, settings: PluginSettings) -> DriverFindings:
    try:
        config = spec.decode_task_config(task.config, preview=True)
    except InvalidError as error:
        return DriverFindings(mistakes=tuple(problem.under("Config") for problem in error.problems))
    if config is None:
        return DriverFindings()
    if spec.preferred_cpus(config) and task.resources.cores:
        message = (
            "cannot both choose cpus in config and reserve them with resources.cores: "
            "corelet chooses reserved cpus. Remove one of the two."
        )
        return DriverFindings(mistakes=(Problem(("Resources", "Cores"), message),))
    try:
        plugin_config = spec.plugin_config_in(settings)
    except DriverError as error:
        return DriverFindings(refusals=(Problem(("Driver",), str(error)),))
    refusals = spec.refusals(config, plugin_config)
    return DriverFindings(refusals=tuple(problem.under("Config") for problem in refusals))
