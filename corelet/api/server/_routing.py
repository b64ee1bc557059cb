"""What the server's routes share: parameters, bodies, blocking, and errors as statuses."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
import msgspec
import trio
from starlette.requests import Request
from starlette.responses import Response

from corelet.acl import Permissions
from corelet.api._guard import ApiRoute, Guard
from corelet.api._http import ApiError, json_response, read_json, until_disconnect
from corelet.api._leniency import fit_to
from corelet.api._rules import Rule, Subject
from corelet.durations import parse_duration
from corelet.errors import ConflictError, NotFoundError
from corelet.model import InvalidError, Node, Problem, quote
from corelet.scheduler import Scheduler, State
from corelet.store import StoreError

T = TypeVar("T")
WaitUntil = Callable[[Callable[[], object]], Awaitable[None]]

READ = ("GET",)
WRITE = ("PUT", "POST")
DELETE = ("DELETE",)

DEFAULT_WAIT_S = 300
MAX_WAIT_S = 600
# Go's client sends the options that its caller has set, whatever the route. A route that has no use
# for one of these loses nothing by it, which cannot be said of `filter`.
_ALWAYS = (
    *("namespace", "region", "stale", "consistent", "pretty", "index", "wait"),
    *("prefix", "per_page", "next_token", "reverse", "idempotency_token"),
)


@attrs.frozen
class ApiCall:
    """One HTTP request to the scheduler, with readers for its parameters and body."""

    request: Request
    scheduler: Scheduler

    @property
    def state(self) -> State:
        return self.scheduler.state

    @property
    def node(self) -> Node:
        return self.state.node.node

    @property
    def id(self) -> str:
        return str(self.request.path_params["id"])

    @property
    def namespace(self) -> str:
        return self.text("namespace") or "default"

    @property
    def guard(self) -> Guard:
        return Guard.of(self.request)

    @property
    def permissions(self) -> Permissions:
        return self.guard.permissions

    def sees(self, namespace: str, rule: Rule | None = None) -> bool:
        """Whether the caller asks for this namespace, and there meets the rule, or the route's."""
        is_asked_for = self.namespace in ("*", namespace)
        return is_asked_for and self.guard.allows(rule or self.guard.rule, namespace)

    def demand(self, namespace: str, rule: Rule | None = None) -> None:
        """Refuse the caller unless it meets the rule, or the route's, in this namespace."""
        name = self.request.path_params.get("id", "")
        self.guard.demand(rule or self.guard.rule, namespace, name)

    def text(self, name: str) -> str:
        return self.request.query_params.get(name, "")

    def number(self, name: str) -> int:
        text = self.text(name) or "0"
        if not re.fullmatch(r"[0-9]{1,20}", text):
            raise bad_parameter(name, text, "write a whole number")
        return int(text)

    async def body(self, cls: type[T]) -> T:
        data = await read_json(self.request)
        try:
            return msgspec.convert({} if data is None else fit_to(cls, data), cls)
        except msgspec.ValidationError as error:
            raise ApiError(400, f"cannot read the request's body: {error}") from None

    async def block(self, index: Callable[[], int], wait_until: WaitUntil | None = None) -> int:
        """Wait, if the caller asks to, until `index` is past the one that it has. Gives it."""
        known, wait_s = self.number("index"), self._wait_s()
        if index() <= known:
            async with until_disconnect(self.request):
                with trio.move_on_after(wait_s):
                    await (wait_until or self.scheduler.wait_until)(lambda: index() > known)
            await self.guard.check_again()
        return index()

    def _wait_s(self) -> float:
        text = self.text("wait")
        try:
            total_s = parse_duration(text or "0") / 1e9
        except ValueError:
            raise bad_parameter("wait", text, "write a duration such as 30s or 5m") from None
        return min(total_s or DEFAULT_WAIT_S, MAX_WAIT_S)


class ApiBody(msgspec.Struct, rename="pascal", forbid_unknown_fields=True, kw_only=True):
    """The fields that Nomad's clients put in many request bodies."""

    region: str = ""
    namespace: str = ""
    secret_id: str = msgspec.field(default="", name="SecretID")
    policy_override: bool = False  # There are no policies to override.


Handler = Callable[[ApiCall], Awaitable[Response]]


@attrs.frozen
class Endpoint:
    """One row of a table of routes."""

    path: str  # Under /v1.
    methods: tuple[str, ...]
    handler: Handler
    parameters: tuple[str, ...] = ()  # Besides those that every route takes.
    needs: Rule = attrs.field(kw_only=True)

    def bind(self, scheduler: Scheduler) -> ApiRoute:
        known = {*_ALWAYS, *self.parameters}

        async def answer(request: Request) -> Response:
            call = ApiCall(request, scheduler)
            _check_parameters(call, known)
            try:
                response = await self.handler(call)
            except InvalidError as error:
                raise ApiError(400, "\n".join(map(describe, error.problems))) from None
            except NotFoundError as error:
                raise ApiError(404, str(error)) from None
            except ConflictError as error:
                raise ApiError(400, str(error)) from None
            except StoreError as error:
                raise ApiError(507, str(error)) from None
            return _prettify(response) if "pretty" in request.query_params else response

        find = functools.partial(_namespace_of, scheduler)
        return ApiRoute(
            f"/v1{self.path}", answer, needs=self.needs, methods=self.methods, find_namespace=find
        )


def _namespace_of(scheduler: Scheduler, subject: Subject, id_: str) -> str | None:
    state = scheduler.state
    if subject == "alloc":
        view = state.find_alloc(id_)
        return view.job.namespace if view else None
    row = state.evals.get(id_) if subject == "eval" else state.deployments.get(id_)
    return row.namespace if row else None


def bad_parameter(name: str, text: str, fix: str) -> ApiError:
    return ApiError(400, f"cannot read the parameter {name}={quote(text)}: {fix}")


def refuse_if_set(**fields: object) -> None:
    for name, value in fields.items():
        if value:
            raise ApiError(400, f"cannot use {name}: corelet does not support it; leave it out")


def describe(problem: Problem) -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{quote(step)[1:-1]}" for step in problem.path
    )
    return f"Job{''.join(steps)}: {problem.message}"


async def render(build: Callable[[], object], index: int | None = None) -> Response:
    """Answer with a large reply. `build` runs in a thread, so it must not read the state."""
    return await trio.to_thread.run_sync(lambda: json_response(build(), index=index))


def query_meta(index: int) -> dict[str, Any]:
    return {"Index": index, "KnownLeader": True, "LastContact": 0, "NextToken": ""}


def _check_parameters(call: ApiCall, known: set[str]) -> None:
    for name, value in call.request.query_params.multi_items():
        if value.lower() not in ("", "false") and name not in known:
            raise ApiError(
                400,
                f"cannot use the parameter {quote(name)}: this route takes only "
                f"{', '.join([*sorted(known.difference(_ALWAYS)), 'the common ones'])}",
            )
    region = call.node.region
    if call.text("region") not in ("", "global", region):
        raise bad_parameter("region", call.text("region"), f"the only region is {quote(region)}")


def _prettify(response: Response) -> Response:
    if body := getattr(response, "body", b""):
        response.body = msgspec.json.format(body, indent=4) + b"\n"
        response.headers["Content-Length"] = str(len(response.body))
    return response
