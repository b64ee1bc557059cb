"""When a change in what a template has read is rendered, and how the task is told of it."""

from collections.abc import Sequence
from signal import Signals

import attrs

from corelet.drivers import DriverError
from corelet.gotemplate import Query
from corelet.hooks._commands import run_inside
from corelet.hooks._interface import HookError, TaskControl
from corelet.hooks.templates._settings import Wait
from corelet.model import ChangeScript, EventType, Template, quote

Answers = tuple[tuple[Query, str], ...]  # What a template asked, and the digest of each answer.


@attrs.frozen
class PendingChange:
    """The answers that differ from those of a template's last rendering."""

    answers: Answers
    first_s: float
    last_s: float

    def updated(self, answers: Answers, now_s: float) -> "PendingChange":
        return self if answers == self.answers else PendingChange(answers, self.first_s, now_s)

    def due_s(self, wait: Wait) -> float:
        """Give the time to render: when nothing has changed for `min`, or `max` has passed."""
        return min(self.last_s + wait.min_s, self.first_s + wait.max_s)


async def apply_change_modes(control: TaskControl, changed: Sequence[Template]) -> None:
    if restarting := [template for template in changed if template.change_mode == "restart"]:
        names = ", ".join(quote(template.dest_path) for template in restarting)
        control.restart(f"Template with change_mode restart re-rendered: {names}")
        return
    signalling = [template for template in changed if template.change_mode == "signal"]
    for name in sorted({template.change_signal for template in signalling}):
        control.emit(EventType.SIGNALING, f"Task being sent signal {name}: Template re-rendered")
        try:
            await control.signal(Signals[name])
        except DriverError as error:  # If it has just exited, the restart policy deals with it.
            control.emit(EventType.HOOK_FAILED, f"cannot send {name}: {error}")
    for template in changed:
        if template.change_mode == "script" and template.change_script:
            await _run_script(control, template.change_script)


async def _run_script(control: TaskControl, script: ChangeScript) -> None:
    name = f"change_script {quote(script.command)}"
    why = await run_inside(control, [script.command, *script.args], script.timeout_ns)
    if why and script.fail_on_error:
        raise HookError(f"{name} failed: {why}")
    if why:
        control.emit(EventType.HOOK_FAILED, f"{name} failed: {why}")
    else:
        control.emit(EventType.HOOK_MESSAGE, f"Template re-rendered, and {name} has run")
