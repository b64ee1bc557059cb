"""Tells a task that resizes live its present size, in a file and with a signal."""

import contextlib

import attrs
import trio

from corelet.cgroupslib import NO_CPUS
from corelet.drivers import DriverError
from corelet.hooks._interface import (
    AllocControl,
    AllocHook,
    AllocSetup,
    HookError,
    TaskControl,
    TaskHook,
    TaskSetup,
)
from corelet.hooks.environment._hook import Environment, FillConfig
from corelet.hooks.storage._beneath import why_refused
from corelet.hooks.storage._task_paths import files_of
from corelet.model import EventType, Task, resize_signal, resizes_live

FILE_NAME = "corelet-size.env"
# A copy that is written after the signal, so that the next agent sends one that a crash has lost.
_TOLD_NAME = ".corelet-size.told"
_MAX_BYTES = 1 << 16


@attrs.define(eq=False)
class SizeFiles(AllocHook):
    """Rewrites the file once a resize is complete, or the machine has moved the task."""

    _is_joined: bool = False
    _told: dict[tuple[str, str], str] = attrs.field(init=False, factory=dict)  # By alloc and task.

    def for_tasks(self) -> TaskHook:
        return _FirstSizeFile(self._told, self._is_joined)

    async def run_in_background(self, control: AllocControl) -> None:
        alloc = control.setup.alloc
        tasks = [task for task in alloc.group.tasks if resizes_live(alloc.job, alloc.group, task)]
        while tasks:
            seen = control.setup, control.status
            for task in tasks:
                is_resized = control.status.resizes_done == control.setup.alloc.resizes
                if is_resized and (running := control.control_of(task.name)):
                    await self._tell(control.setup, task, running)
            if control.setup is seen[0] and control.status is seen[1]:
                await control.wait_changed()

    async def postrun(self, setup: AllocSetup) -> None:
        for task in setup.alloc.resources:
            self._told.pop((setup.alloc.id, task), None)

    async def _tell(self, setup: AllocSetup, task: Task, running: TaskControl) -> None:
        key, text = (setup.alloc.id, task.name), _text(setup, task.name)
        if key not in self._told:
            told = await trio.to_thread.run_sync(_read_told, setup, task.name)
            self._told.setdefault(key, told)
        if self._told[key] == text:
            return
        self._told[key] = text
        try:
            await _write(setup, task.name, text, FILE_NAME)
            if signal := resize_signal(setup.alloc.job, setup.alloc.group, task):
                await running.signal(signal)
            await _write(setup, task.name, text, _TOLD_NAME)
        except (HookError, DriverError) as error:  # The task has its new size all the same.
            running.emit(EventType.SETUP, f"The task was not told its new size: {error}")


@attrs.frozen
class _FirstSizeFile(TaskHook):
    comes_after = (Environment,)
    comes_before = (FillConfig,)

    _told: dict[tuple[str, str], str]
    _is_joined: bool

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        alloc, name = setup.parent.alloc, setup.task.name
        if not resizes_live(alloc.job, alloc.group, setup.task):
            return setup
        if self._is_joined and setup.is_first_run:
            why = "Nomad's servers replace an allocation whose resources change"
            setup.emit(EventType.SETUP, f"corelet_resize has no effect in a cluster: {why}")
        text = self._told[alloc.id, name] = _text(setup.parent, name)
        await _write(setup.parent, name, text, FILE_NAME, _TOLD_NAME)
        path = f"{setup.env['NOMAD_TASK_DIR']}/{FILE_NAME}"
        return attrs.evolve(setup, env={**setup.env, "CORELET_SIZE_FILE": path})


def _text(setup: AllocSetup, task: str) -> str:
    size = setup.alloc.resources[task]
    return (
        f"NOMAD_CPU_CORES={setup.cpus.get(task, NO_CPUS)}\n"
        f"NOMAD_CPU_LIMIT={size.cpu_mhz}\n"
        f"NOMAD_MEMORY_LIMIT={size.memory_mb}\n"
        f"NOMAD_MEMORY_MAX_LIMIT={size.memory_max_mb or ''}\n"
    )


def _read_told(setup: AllocSetup, task: str) -> str:
    with contextlib.suppress(OSError):
        data = files_of(setup, task).read(f"{task}/local/{_TOLD_NAME}", max_bytes=_MAX_BYTES)
        return data.decode(errors="replace")
    return ""


async def _write(setup: AllocSetup, task: str, text: str, *names: str) -> None:
    def write() -> None:
        into = files_of(setup, task, is_writing=True)
        for name in names:
            with into.replacing(f"{task}/local/{name}", mode=0o644) as file:
                file.write(text.encode())

    try:
        await trio.to_thread.run_sync(write)
    except OSError as error:
        raise HookError(f"cannot write local/{FILE_NAME}: {why_refused(error)}") from None
