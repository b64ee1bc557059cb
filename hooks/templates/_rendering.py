"""One rendering of one template: what it asks, and what holds it up.

Once an answer is lacking, the rendering is only a trial, whose text is dropped. It goes on with
stand-ins, so that a template that reads 200 services starts all those reads at once.
"""

from collections.abc import Hashable

import attrs

from corelet.gotemplate import (
    LOOKUPS,
    Answer,
    MissingVariableError,
    NoAnswerYetError,
    Query,
    RefusedTooOftenError,
    RenderError,
)
from corelet.hooks.templates._changes import Answers
from corelet.hooks.templates._inputs import (
    Outcome,
    TemplateInputs,
    check_query,
    digest,
    digest_of,
    has_effects,
    is_unanswered,
)
from corelet.hooks.templates._renderer import Renderer
from corelet.model import Template
from corelet.terminal import one_line

MAX_QUERIES = 2000  # Different ones, by one template.
MAX_TASK_QUERIES = 10_000  # By all the templates of a task, since they are saved and followed.

_MAX_KNOWN_CHARS = 4 << 20  # Of the answers that are sent to the process before it asks.
_MISSING_UNNAMED = (
    "Missing: something whose name is made from a variable's items, a key or a secret."
)


@attrs.frozen(kw_only=True)
class _Rendered:
    answers: Answers = ()
    output: str = ""  # The digest of what was last written, if anything was.
    missing: str = ""  # The variable for lack of which it could not be rendered.
    held_up_by: str = ""  # Or what else it waits for.
    is_in_doubt: bool = False  # A later rendering was begun, and the file may hold its result.

    @property
    def is_finished(self) -> bool:
        """Whether the last rendering came to its end, and so asked all that it needs."""
        return not self.missing and not any(is_unanswered(was) for _, was in self.answers)

    @property
    def obstacle(self) -> str:
        if not (path := one_line(self.missing)):
            return self.held_up_by
        return f"Missing: the variable {path}. Save it with `corelet var put {path} KEY=VALUE`."


@attrs.define(eq=False)
class Rendering:
    """Each query has one outcome for the whole rendering, whatever changes meanwhile."""

    _inputs: TemplateInputs
    _source: str
    _earlier: _Rendered
    _room: int  # For queries, beside those of the task's other templates.
    _known: dict[Query, Answer] = attrs.Factory(dict)
    _asked: dict[Query, Outcome] = attrs.Factory(dict)
    _obstacle: _Rendered | None = None
    _is_hopeless: bool = False

    async def run(self, renderer: Renderer, template: Template) -> tuple[_Rendered, bytes | None]:
        """Give what to save, and the file's bytes unless the template has to wait."""
        job = self._inputs.alloc.job
        family: Hashable = job.namespace, job.parent_id or job.id  # Children share their queue.
        self._know_earlier_queries()
        try:
            text = await renderer.render(
                template, self._source, self._look_up, job=family, known=self._known
            )
        except RenderError:
            if not self._obstacle:
                raise
        if self._obstacle:
            return self._held_up(self._obstacle), None
        try:
            data = text.encode(errors="surrogateescape")
        except UnicodeError:
            raise RenderError("its result holds half of a surrogate pair") from None
        return _Rendered(answers=self._digests(), output=digest(data)), data

    def _know_earlier_queries(self) -> None:
        room, queries = _MAX_KNOWN_CHARS, [query for query, _ in self._earlier.answers]
        for query, outcome in zip(queries, self._inputs.outcomes(queries), strict=True):
            if isinstance(outcome, Answer) and (room := room - len(outcome.json)) >= 0:
                self._known[query] = outcome

    def _held_up(self, obstacle: _Rendered) -> _Rendered:
        if self._is_hopeless and not self._earlier.output:
            raise RenderError(obstacle.obstacle)
        return attrs.evolve(obstacle, answers=self._digests(), output=self._earlier.output)

    def _digests(self) -> Answers:
        return tuple((query, digest_of(outcome)) for query, outcome in self._asked.items())

    def _look_up(self, query: Query) -> Answer:
        if query not in self._asked:
            self._asked[query] = self._known.get(query) or self._ask(query)
        if isinstance(outcome := self._asked[query], Answer):
            return outcome
        if isinstance(outcome, MissingVariableError | NoAnswerYetError):
            if not self._obstacle:
                self._obstacle = self._describe(query, outcome)
                self._is_hopeless = isinstance(outcome, RefusedTooOftenError)
            if not str(outcome) and (stand_in := LOOKUPS[query[0]].stand_in):
                return stand_in
        raise outcome

    def _ask(self, query: Query) -> Outcome:
        check_query(query)
        if len(self._asked) >= MAX_QUERIES:
            raise RenderError(f"it looks up over {MAX_QUERIES} different things")
        if len(self._asked) >= self._room:
            raise RenderError(f"the task's templates make over {MAX_TASK_QUERIES} lookups")
        if self._obstacle and has_effects(query):  # Its words may be made from a stand-in.
            raise NoAnswerYetError
        return self._inputs.outcome(query)

    def _describe(self, query: Query, error: RenderError) -> _Rendered:
        others = (self._asked.keys() | self._known.keys()) - {query}
        knows_secret = any(LOOKUPS[other[0]].is_secret for other in others)
        if str(error) and knows_secret and not self._is_in_the_job(query[1]):
            return _Rendered(held_up_by=_MISSING_UNNAMED)
        if isinstance(error, MissingVariableError):
            return _Rendered(missing=str(error))
        return _Rendered(held_up_by=str(error))

    def _is_in_the_job(self, name: str) -> bool:
        """Whether an event may show the name, as no part of it can be known only from a secret."""
        env = self._inputs.env.values()
        return all(part in self._source or part in env for part in name.split("/"))
