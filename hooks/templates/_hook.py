"""Renders a task's templates before it starts, and again when something that they read changes.

What each one read and wrote is saved as digests, so a restored agent renders only what is out of
date. A change is saved only after the task has been told of it, so a crash cannot hide one.
"""

import functools
import random
from collections.abc import Mapping, Sequence

import attrs
import trio

from corelet.hooks._interface import AllocHook, AllocSetup, RunningTask, TaskHook, TaskSetup
from corelet.hooks.environment._hook import Environment, FillConfig
from corelet.hooks.services._registration import ServiceRegistrar
from corelet.hooks.storage._file_mounts import FileWriter
from corelet.hooks.templates._changes import apply_change_modes
from corelet.hooks.templates._files import TemplateFiles
from corelet.hooks.templates._host_source import DataSources
from corelet.hooks.templates._inputs import TemplateInputs
from corelet.hooks.templates._renderer import Renderer
from corelet.hooks.templates._rendering import _Rendered
from corelet.hooks.templates._settings import TemplateSettings
from corelet.hooks.templates._task_templates import TaskTemplates
from corelet.model import EventType, Task, Template
from corelet.store import Kind, Store


@attrs.frozen(kw_only=True)
class _Saved:
    env: Mapping[str, str]  # As it was before the templates added to it.
    is_chroot: bool
    rendered: Mapping[str, _Rendered]  # By destination, as written.


_KIND = Kind("templates", _Saved)


@attrs.define(eq=False)
class Templates(TaskHook):
    """Keeps a task's templates rendered. `for_allocs()` gives its allocation hook."""

    comes_after = (Environment,)
    comes_before = (FillConfig,)  # A template can add to the environment.

    _renderer: Renderer
    _store: Store
    _sources: DataSources
    _settings: TemplateSettings = TemplateSettings()
    _saved: dict[str, _Saved] = attrs.field(factory=dict, init=False)
    _writer: FileWriter = attrs.field(factory=FileWriter, init=False)
    ending: set[str] = attrs.field(factory=set, init=False)  # Allocations, by id.

    async def restore(self) -> None:
        self._saved = await self._store.load(_KIND)

    def for_allocs(self) -> AllocHook:
        return _TemplateCleanup(self)

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        task, key = setup.task, _key(setup.parent, setup.task)
        if not task.templates:
            return setup
        earlier = self._saved[key].rendered if key in self._saved else {}
        is_chroot = setup.capabilities.filesystem == "chroot"
        saved = _Saved(env=setup.variables, is_chroot=is_chroot, rendered=earlier)
        templates = self._of_task(setup.parent, task, saved)
        for template in task.templates:
            if task.restart_policy.render_templates or not await templates.is_written(template):
                templates.rendered.pop(template.dest_path, None)
        await templates.wait_for_credentials()
        reported, outdated = set[str](), await templates.outdated()
        while True:
            await templates.bring_up_to_date(outdated)
            if templates.are_all_written():
                break
            for message in sorted(templates.obstacles(only_unwritten=True) - reported):
                setup.emit(EventType.TEMPLATE, message)
                reported.add(message)
            outdated = await templates.wait_due(at_once=True)
        self._save(key, _record_of(templates))
        return attrs.evolve(setup, env={**setup.env, **await templates.read_env()})

    async def run_in_background(self, running: RunningTask) -> None:
        key, control = _key(running.parent, running.task), running.control
        if key not in self._saved:
            return
        templates = self._of_task(running.parent, running.task, self._saved[key])
        is_restarting, tell = False, functools.partial(control.emit, EventType.TEMPLATE)
        while True:
            due = await templates.wait_due(on_trouble=tell)
            self._save(key, _record_of(templates, in_doubt=due))
            reported = templates.obstacles()
            written = await templates.bring_up_to_date(due)
            changed = [template for template in written if template.change_mode != "noop"]
            for message in sorted(templates.obstacles() - reported):
                tell(message)
            if changed:
                splay_ns = max(template.splay_ns for template in changed)
                await trio.sleep(random.uniform(0, splay_ns / 1e9))
                if not control.is_stopping() and running.parent.alloc.id not in self.ending:
                    is_restarting = any(template.change_mode == "restart" for template in changed)
                    await apply_change_modes(control, changed)
            self._saved[key] = _record_of(templates)
            if not is_restarting:  # A crash could lose the restart, so the next `prestart` saves.
                self._save(key, self._saved[key])

    def forget(self, setup: AllocSetup) -> None:
        self.ending.discard(setup.alloc.id)
        for key in (_key(setup, task) for task in setup.alloc.group.tasks):
            if self._saved.pop(key, None):
                self._store.stage(_KIND, key, None)

    def _save(self, key: str, saved: _Saved) -> None:
        self._saved[key] = saved
        self._store.stage(_KIND, key, saved)

    def _of_task(self, parent: AllocSetup, task: Task, saved: _Saved) -> TaskTemplates:
        sources = {name: give(parent.alloc, task.name) for name, give in self._sources.items()}
        inputs = TemplateInputs(alloc=parent.alloc, env=saved.env, sources=sources)
        settings, rendered = self._settings, dict(saved.rendered)
        files = TemplateFiles(
            parent, task.name, saved.env, saved.is_chroot, self._writer, settings.reads_host_files
        )
        return TaskTemplates(task, inputs, files, self._renderer, settings, rendered)


@attrs.frozen
class _TemplateCleanup(AllocHook):
    comes_before = (ServiceRegistrar,)  # Withdrawing services must not restart the tasks.

    _templates: Templates

    async def prekill(self, setup: AllocSetup) -> None:
        self._templates.ending.add(setup.alloc.id)

    async def postrun(self, setup: AllocSetup) -> None:
        self._templates.forget(setup)


def _record_of(templates: TaskTemplates, *, in_doubt: Sequence[Template] = ()) -> _Saved:
    paths, rendered = (template.dest_path for template in in_doubt), templates.rendered
    doubts = {path: attrs.evolve(rendered[path], is_in_doubt=True) for path in paths}
    env, is_chroot = templates.inputs.env, templates.files.is_chroot
    return _Saved(env=env, is_chroot=is_chroot, rendered=rendered | doubts)


def _key(setup: AllocSetup, task: Task) -> str:
    return f"{setup.alloc.id}/{task.name}"
