"""Renders one task's templates, and knows which of them are out of date."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import trio

from corelet.gotemplate import Query, RenderError
from corelet.hooks._interface import HookError
from corelet.hooks.storage._task_paths import PathError
from corelet.hooks.templates._changes import Answers, PendingChange
from corelet.hooks.templates._files import TemplateFiles
from corelet.hooks.templates._inputs import (
    ON_ITS_WAY,
    TemplateInputs,
    digest,
    digest_of,
    has_changed,
    has_effects,
    is_unanswered,
)
from corelet.hooks.templates._renderer import Renderer
from corelet.hooks.templates._rendering import MAX_TASK_QUERIES, Rendering, _Rendered
from corelet.hooks.templates._settings import TemplateSettings
from corelet.model import Task, Template, quote

MAX_ENV_CHARS = 2 << 20  # From all the templates of a task. Linux gives a process no more.

_CREDENTIALS_WAIT_S = 10.0
_QUERIES_PER_CHECKPOINT = 100


@attrs.define(eq=False)
class TaskTemplates:
    """The templates of one task, for one start or one run."""

    _task: Task
    inputs: TemplateInputs
    files: TemplateFiles
    _renderer: Renderer
    _settings: TemplateSettings
    rendered: dict[str, _Rendered]
    _pending: dict[str, PendingChange] = attrs.Factory(dict)  # By destination, as `rendered` is.
    _troubles: set[str] = attrs.Factory(set)

    def are_all_written(self) -> bool:
        paths = (template.dest_path for template in self._task.templates)
        return all(path in self.rendered and self.rendered[path].output for path in paths)

    def obstacles(self, *, only_unwritten: bool = False) -> set[str]:
        results = self.rendered.values()
        return {last.obstacle for last in results if not (only_unwritten and last.output)} - {""}

    async def is_written(self, template: Template) -> bool:
        with _naming_template(template):
            return await trio.to_thread.run_sync(self.files.exists, template)

    async def read_env(self) -> dict[str, str]:
        env: dict[str, str] = {}
        for template in (block for block in self._task.templates if block.envvars):
            with _naming_template(template):
                env |= await trio.to_thread.run_sync(self.files.read_env, template)
                if sum(len(name) + len(value) for name, value in env.items()) > MAX_ENV_CHARS:
                    raise RenderError(
                        f"the task's templates set over {MAX_ENV_CHARS} characters of environment; "
                        "put large values in files"
                    )
        return env

    async def wait_for_credentials(self) -> None:
        """Wait for the replacements of dead credentials, so that a start is not soon repeated."""
        followed = (self._followed(template) for template in self._task.templates)
        queries = [query for answers in followed for query, _ in answers if has_effects(query)]
        if not queries:
            return
        with trio.move_on_after(_CREDENTIALS_WAIT_S):
            async with self.inputs.watching(queries) as changed:
                while ON_ITS_WAY in [digest_of(self.inputs.outcome(query)) for query in queries]:
                    await changed.wait()

    async def outdated(self) -> list[Template]:
        """List the templates that are out of date, and note when their inputs changed."""
        now_s, found = trio.current_time(), []
        for template in self._task.templates:
            earlier = self._pending.pop(template.dest_path, None)
            if (answers := await self._new_answers(template)) is not None:
                change = earlier or PendingChange(answers, now_s, now_s)
                self._pending[template.dest_path] = change.updated(answers, now_s)
                found.append(template)
        return found

    async def wait_due(
        self, *, at_once: bool = False, on_trouble: Callable[[str], None] | None = None
    ) -> list[Template]:
        """Wait for templates that are out of date and have waited as their `wait` block says."""
        async with self.inputs.watching(self._queries()) as changed:
            await trio.lowlevel.checkpoint()  # The sources' first calls then cause no second look.
            changed.set()
            times: list[float] = []
            while True:
                with trio.move_on_at(min(times, default=math.inf)):
                    await changed.wait()
                outdated, now_s = await self.outdated(), trio.current_time()
                told, self._troubles = self._troubles, self.inputs.troubles()
                for trouble in sorted(self._troubles - told):
                    if on_trouble:
                        on_trouble(trouble)
                times = [now_s if at_once else self._due_s(template) for template in outdated]
                if due := list(itertools.compress(outdated, (at_s <= now_s for at_s in times))):
                    return due

    async def bring_up_to_date(self, templates: Sequence[Template]) -> list[Template]:
        """Render these templates, and give those whose files have changed."""
        changed = []
        for template in templates:
            self._pending.pop(template.dest_path)
            with _naming_template(template):
                if await self._render(template):
                    changed.append(template)
        is_finished = all(result.is_finished for result in self.rendered.values())
        self.inputs.keep_only(self._queries(), are_all_known=is_finished and self.are_all_written())
        return changed

    async def _render(self, template: Template) -> bool:
        source = template.embedded_tmpl
        if not source:
            source = await trio.to_thread.run_sync(self.files.read_source, template)
        if self._is_in_doubt_after_outage(template):  # It began while another was rendered.
            return False
        earlier = self.rendered.pop(template.dest_path, _Rendered())
        room = MAX_TASK_QUERIES - sum(len(result.answers) for result in self.rendered.values())
        rendering = Rendering(self.inputs, source, earlier, room)
        now, data = await rendering.run(self._renderer, template)
        is_changed = data is not None and not await self._holds(template, data, earlier)
        if data is not None and is_changed:
            await self.files.write(template, data)
        self.rendered[template.dest_path] = now
        return is_changed

    def _queries(self) -> list[Query]:
        return [query for result in self.rendered.values() for query, _ in result.answers]

    def _followed(self, template: Template) -> Answers:
        found = self.rendered.get(template.dest_path)
        return () if found is None or (template.once and found.output) else found.answers

    def _is_in_doubt_after_outage(self, template: Template) -> bool:
        found = self.rendered.get(template.dest_path)
        if found is None or not found.output:
            return False
        return any(self.inputs.doubts(query, was) for query, was in self._followed(template))

    async def _new_answers(self, template: Template) -> Answers | None:
        """Give the answers that have changed, or None if the template is not to be rendered yet."""
        if (found := self.rendered.get(template.dest_path)) is None:
            return ()
        changed, is_awaiting, followed = [], False, self._followed(template)
        for start in range(0, len(followed), _QUERIES_PER_CHECKPOINT):
            if start:
                await trio.lowlevel.checkpoint()
            some = followed[start : start + _QUERIES_PER_CHECKPOINT]
            digests = map(digest_of, self.inputs.outcomes([query for query, _ in some]))
            for (query, was), now in zip(some, digests, strict=True):
                is_awaiting |= now == ON_ITS_WAY
                if now != was and has_changed(now, was):
                    changed.append((query, now))
        if is_awaiting or not (changed or found.is_in_doubt):
            return None
        return None if self._is_in_doubt_after_outage(template) else tuple(changed)

    def _due_s(self, template: Template) -> float:
        found, change = self.rendered[template.dest_path], self._pending[template.dest_path]
        # A rendering that was begun and could not be finished has waited already.
        if found.is_in_doubt or any(is_unanswered(was) for _, was in found.answers):
            return change.first_s
        return change.due_s(self._settings.wait_of(template.wait))

    async def _holds(self, template: Template, data: bytes, earlier: _Rendered) -> bool:
        """Whether the file already has this result. It is read only if that is in doubt."""
        if (is_same := digest(data) == earlier.output) and earlier.is_in_doubt:
            return await trio.to_thread.run_sync(self.files.holds, template, data)
        return is_same


@contextlib.contextmanager
def _naming_template(template: Template) -> Iterator[None]:
    try:
        yield
    except (RenderError, PathError) as error:
        raise HookError(f"cannot render {quote(template.dest_path)}: {error}") from None
