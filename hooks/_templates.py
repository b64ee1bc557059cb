"""Renders a task's templates before it starts, and again when something that they read changes.

What each one read and wrote is saved as digests, so a restored agent renders only what is out of
date. A change is saved only after the task has been told of it, so a crash cannot hide one.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from signal import Signals

import attrs
import trio

from corelet.drivers import DriverError
from corelet.hooks._commands import run_inside
from corelet.hooks._interface import (
    AllocHook,
    AllocSetup,
    HookError,
    Records,
    RunningTask,
    TaskControl,
    TaskHook,
    TaskSetup,
)
from corelet.hooks._renderer import Query, Renderer, RenderError
from corelet.hooks._template_files import TemplateFiles, destination_of, place_of
from corelet.hooks._template_inputs import (
    Directory,
    Inputs,
    MissingVariableError,
    NoAnswerYetError,
    digest,
)
from corelet.model import Allocation, ChangeScript, EventType, Task, Template, quote

MAX_QUERIES = 2000  # Different ones, by one template.

_KIND = "templates"


@attrs.frozen(kw_only=True)
class _Rendered:
    answers: tuple[tuple[Query, str], ...] = ()  # What it asked, and the digest of each answer.
    output: str = ""  # The digest of what was last written, if anything was.
    missing: str = ""  # The variable for lack of which it could not be rendered.
    held_up_by: str = ""  # Or why the servers have not answered.
    is_in_doubt: bool = False  # A later rendering was begun, and the file may hold its result.


@attrs.frozen(kw_only=True)
class _Saved:
    env: Mapping[str, str]  # As it was before the templates added to it.
    is_chroot: bool
    rendered: Mapping[str, _Rendered]  # By destination, as written.


@attrs.define(eq=False)
class Templates(TaskHook):
    """Comes between `Environment` and `FillConfig`. `for_allocs()` is its other half."""

    _renderer: Renderer
    _records: Records
    _directory_of: Callable[[Allocation, str], Directory]  # For a task, by its name.
    _saved: dict[str, _Saved] = attrs.field(factory=dict, init=False)
    ending: set[str] = attrs.field(factory=set, init=False)  # Allocations, by id.

    async def restore(self) -> None:
        self._saved = await self._records.load(_KIND, _Saved)

    def for_allocs(self) -> AllocHook:
        return _AllocTemplates(self)

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        task, key = setup.task, _key(setup.parent, setup.task)
        if not task.templates:
            return setup
        earlier = self._saved[key].rendered if key in self._saved else {}
        is_chroot = setup.capabilities.filesystem == "chroot"
        saved = _Saved(env=setup.variables, is_chroot=is_chroot, rendered=earlier)
        work = self._work(setup.parent, task, saved)
        for template in task.templates:
            if task.restart_policy.render_templates or not await work.is_there(template):
                work.rendered.pop(template.dest_path, None)
        told = set[str]()
        while True:
            await work.bring_up_to_date()
            unwritten = [one for one in work.rendered.values() if not one.output]
            if not unwritten:
                break
            for message in sorted(_obstacles(unwritten) - told):
                setup.emit(EventType.TEMPLATE, message)
                told.add(message)
            await work.wait_outdated()
        self._save(key, work.saved())
        return attrs.evolve(setup, env={**setup.env, **await work.read_env()})

    async def attend(self, running: RunningTask) -> None:
        key, control = _key(running.parent, running.task), running.control
        if key not in self._saved:
            return
        work = self._work(running.parent, running.task, self._saved[key])
        is_restarting = False
        while True:
            await work.wait_outdated()
            await work.wait_quiet()
            self._save(key, work.saved_in_doubt())
            told = _obstacles(work.rendered.values())
            changed = [one for one in await work.bring_up_to_date() if one.change_mode != "noop"]
            for message in sorted(_obstacles(work.rendered.values()) - told):
                control.emit(EventType.TEMPLATE, message)
            if changed:
                await trio.sleep(random.uniform(0, max(one.splay_ns for one in changed) / 1e9))
                if not control.is_halting() and running.parent.alloc.id not in self.ending:
                    is_restarting = any(one.change_mode == "restart" for one in changed)
                    await _tell(control, changed)
            self._saved[key] = work.saved()
            if not is_restarting:  # The order may yet be lost. The next `prestart` saves it.
                self._save(key, work.saved())

    def forget(self, setup: AllocSetup) -> None:
        self.ending.discard(setup.alloc.id)
        for key in (_key(setup, task) for task in setup.alloc.group.tasks):
            if self._saved.pop(key, None):
                self._records.stage(_KIND, key, None)

    def _save(self, key: str, saved: _Saved) -> None:
        self._saved[key] = saved
        self._records.stage(_KIND, key, saved)

    def _work(self, parent: AllocSetup, task: Task, saved: _Saved) -> "_Work":
        directory = self._directory_of(parent.alloc, task.name)
        inputs = Inputs(alloc=parent.alloc, env=saved.env, directory=directory)
        files = TemplateFiles(parent, task.name)
        return _Work(task, inputs, files, self._renderer, saved.is_chroot, dict(saved.rendered))


@attrs.frozen
class _AllocTemplates(AllocHook):
    """Comes before `Services`, whose withdrawal must not restart the allocation's own tasks."""

    _templates: Templates

    async def prekill(self, setup: AllocSetup) -> None:
        self._templates.ending.add(setup.alloc.id)

    async def postrun(self, setup: AllocSetup) -> None:
        self._templates.forget(setup)


@attrs.frozen
class _Work:
    """One task's templates."""

    _task: Task
    _inputs: Inputs
    _files: TemplateFiles
    _renderer: Renderer
    _is_chroot: bool
    rendered: dict[str, _Rendered]

    def saved(self) -> _Saved:
        return _Saved(env=self._inputs.env, is_chroot=self._is_chroot, rendered=dict(self.rendered))

    def saved_in_doubt(self) -> _Saved:
        doubts = {
            one.dest_path: attrs.evolve(self.rendered[one.dest_path], is_in_doubt=True)
            for one in self._outdated()
        }
        return attrs.evolve(self.saved(), rendered=self.rendered | doubts)

    async def is_there(self, template: Template) -> bool:
        with _blaming(template):
            return await trio.to_thread.run_sync(self._files.exists, self._destination(template))

    async def read_env(self) -> dict[str, str]:
        env: dict[str, str] = {}
        for template in (one for one in self._task.templates if one.envvars):
            with _blaming(template):
                path = self._destination(template)
                env |= await trio.to_thread.run_sync(self._files.read_env, path)
        return env

    async def wait_outdated(self) -> None:
        await self._inputs.wait_until(self._queries(), self._outdated)

    async def wait_quiet(self) -> None:
        """Until nothing has changed for a `wait` block's `min`, or its `max` has passed."""
        waits = [one.wait for one in self._outdated() if one.wait]
        least_ns = max((one.min_ns or 0 for one in waits), default=0)
        most_ns = max((one.max_ns or 4 * least_ns for one in waits), default=0)
        queries = self._queries()

        def differ(earlier: list[str]) -> bool:
            return earlier != list(map(self._inputs.answer_digest, queries))

        with trio.move_on_after(most_ns / 1e9) as waiting:
            while True:
                answers = list(map(self._inputs.answer_digest, queries))
                with trio.move_on_after(least_ns / 1e9) as quiet:
                    await self._inputs.wait_until(queries, functools.partial(differ, answers))
                if quiet.cancelled_caught:
                    waiting.cancel()

    async def bring_up_to_date(self) -> list[Template]:
        """Gives those whose files have changed."""
        changed = []
        for template in self._outdated():
            earlier = self.rendered.get(template.dest_path, _Rendered())
            with _blaming(template):
                now, data = await self._render(template, earlier)
                if data is not None and await self._write(template, data, earlier):
                    changed.append(template)
            self.rendered[template.dest_path] = now
        return changed

    def _queries(self) -> list[Query]:
        return [query for one in self.rendered.values() for query, _ in one.answers]

    def _outdated(self) -> list[Template]:
        def is_outdated(template: Template) -> bool:
            found = self.rendered.get(template.dest_path)
            if found is None or found.is_in_doubt:
                return True
            if template.once and found.output:
                return False
            return any(self._inputs.has_changed(query, was) for query, was in found.answers)

        return list(filter(is_outdated, self._task.templates))

    async def _render(
        self, template: Template, earlier: _Rendered
    ) -> tuple[_Rendered, bytes | None]:
        answers: dict[Query, str] = {}
        obstacles: list[_Rendered] = []

        def look_up(query: Query) -> object:
            if query not in answers:
                if len(answers) == MAX_QUERIES:
                    raise RenderError(f"it looks up over {MAX_QUERIES} different things")
                answers[query] = self._inputs.answer_digest(query)
            try:
                return self._inputs.look_up(query)
            except MissingVariableError as error:
                obstacles.append(_Rendered(missing=str(error)))
                raise
            except NoAnswerYetError as error:
                obstacles.append(_Rendered(held_up_by=str(error)))
                raise

        source = template.embedded_tmpl
        if not source:
            name, env = self._task.name, self._inputs.env
            path = place_of(template.source_path, name, env, is_chroot=self._is_chroot)
            source = await trio.to_thread.run_sync(self._files.read, path)
        try:
            text = await self._renderer.render(template, source, look_up)
        except RenderError:
            if not obstacles:
                raise
            asked = tuple(answers.items())
            return attrs.evolve(obstacles[0], answers=asked, output=earlier.output), None
        try:
            data = text.encode(errors="surrogateescape")
        except UnicodeError:
            raise RenderError("its result holds half of a surrogate pair") from None
        return _Rendered(answers=tuple(answers.items()), output=digest(data)), data

    async def _write(self, template: Template, data: bytes, earlier: _Rendered) -> bool:
        """False if it is there already."""
        in_thread, path = trio.to_thread.run_sync, self._destination(template)
        is_there = digest(data) == earlier.output
        if is_there and earlier.is_in_doubt:
            is_there = await in_thread(self._files.holds, path, data)
        if not is_there:
            await in_thread(self._files.write, path, data, template)
        return not is_there

    def _destination(self, template: Template) -> str:
        name, env = self._task.name, self._inputs.env
        return destination_of(template, name, env, is_chroot=self._is_chroot)


async def _tell(control: TaskControl, changed: Sequence[Template]) -> None:
    if restarting := [one for one in changed if one.change_mode == "restart"]:
        control.restart(f"Template with change_mode restart re-rendered: {_names(restarting)}")
        return
    signalling = [one for one in changed if one.change_mode == "signal"]
    for name in sorted({one.change_signal for one in signalling}):
        control.emit(EventType.SIGNALING, f"Task being sent signal {name}: Template re-rendered")
        try:
            await control.signal(Signals[name])
        except DriverError as error:  # It may have just exited, and that is for the policy.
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


def _key(setup: AllocSetup, task: Task) -> str:
    return f"{setup.alloc.id}/{task.name}"


def _names(templates: Iterable[Template]) -> str:
    return ", ".join(quote(one.dest_path) for one in templates)


def _obstacles(rendered: Iterable[_Rendered]) -> set[str]:
    return {_missing(one.missing) if one.missing else one.held_up_by for one in rendered} - {""}


def _missing(path: str) -> str:
    return f"Missing: the variable {path}. Save it with `corelet var put {path} KEY=VALUE`."


@contextlib.contextmanager
def _blaming(template: Template) -> Iterator[None]:
    try:
        yield
    except RenderError as error:
        raise HookError(f"cannot render {quote(template.dest_path)}: {error}") from None
