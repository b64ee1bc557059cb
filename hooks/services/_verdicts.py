"""What a failing check does to the tasks that it judges, whoever ran it."""

from corelet.hooks._interface import AllocControl, TaskControl
from corelet.hooks.services._check_results import CheckResult, DeclaredCheck
from corelet.model import EventType, quote


def restart_tasks(declared: DeclaredCheck, result: CheckResult, control: AllocControl) -> None:
    if control.is_ending:
        return
    reason = f"healthcheck: check {quote(declared.check.name)} unhealthy: {result.output}"
    for task in _running_tasks(declared, control):
        task.restart(reason, is_failure=True)


def report_failure(declared: DeclaredCheck, result: CheckResult, control: AllocControl) -> None:
    message = f"Check {quote(declared.check.name)} is failing: {result.output}"
    for task in _running_tasks(declared, control):
        task.emit(EventType.HOOK_MESSAGE, message)


def _running_tasks(declared: DeclaredCheck, control: AllocControl) -> list[TaskControl]:
    names = [declared.task_name] if declared.task_name else control.status.tasks
    return [task for task in map(control.control_of, names) if task and not task.is_stopping()]
