"""The data sources that templates read, their answers, and the errors that end a rendering."""

import json
from collections.abc import Callable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from corelet.hashing import sha256

if TYPE_CHECKING:  # Importing the model would double the rendering process's start-up time.
    from corelet.model import Registration, Variable

Query = tuple[str, ...]  # A lookup's kind, and then its words.


class RenderError(Exception):
    """A template cannot be rendered. The text quotes no value that it read, so it may be shown."""


class MissingVariableError(RenderError):
    """The template can be rendered once the variable exists. The text is the variable's path."""


class NoAnswerYetError(RenderError):
    """An answer may still come, as from the servers. The text, if any, says what holds it up.

    Of the query's words it names only the first. With no text, the answer is on its way.
    """


class RefusedTooOftenError(NoAnswerYetError):
    """The retries are used up, so a task that has never had this template's file fails."""


class Answer(NamedTuple):
    """The answer to a query. Many tasks can share one, and so the cost of encoding it."""

    json: str
    digest: str
    mark: str = ""  # Saved with the digest, and given back to the source's `doubts`.

    @classmethod
    def of(cls, value: object, *, identity: object = None, mark: str = "") -> Self:
        """Only a change in `identity`, if it is given, makes the answer a different one."""
        text = json.dumps(value if identity is None else identity, sort_keys=True)
        return cls(json.dumps(value), sha256(text.encode()).hex(), mark)

    def __repr__(self) -> str:
        return "Answer(...)"  # It may be a secret.


class TemplateDataSource(Protocol):
    """Data that one task's templates may read. A method that cannot answer raises `RenderError`."""

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Call `on_change` at once, and whenever the data may have changed, until cancelled."""

    def at_hand(self) -> Mapping[Query, Answer]:
        """Give answers that are current now, and that need not be asked for to stay so."""
        return {}

    def keep_only(self, queries: Set[Query]) -> None:
        """Stop following whatever only other queries need."""
        return

    def doubts(self, query: Query, earlier_mark: str) -> bool:
        """Whether the answer may have less than an earlier one only because of an outage."""
        return False

    def trouble(self) -> str:
        """Say why an answer that was given cannot be kept up to date. The text names nothing."""
        return ""


class ServiceSource(TemplateDataSource, Protocol):
    """The data source "services": those of the task's namespace."""

    def service_tags(self) -> Mapping[str, Sequence[str]]: ...

    def instances(self, name: str) -> "list[Registration]": ...

    def cache(self, name: str | None) -> dict[Query, Answer]:
        """Give a table that is empty again once the service has changed, or for None, any has."""


class VariableSource(TemplateDataSource, Protocol):
    """The data source "variables": those that the task may read."""

    @property
    def has_variables(self) -> bool:
        """False where nobody could ever save one."""

    def variable(self, namespace: str, path: str) -> "Variable | None": ...

    def variables(self, namespace: str, prefix: str) -> "list[Variable]": ...


class QuerySource(TemplateDataSource, Protocol):
    """The data sources "consul" and "vault", which read a query's words themselves."""

    def answer(self, query: Query) -> Answer: ...
