"""Orders, filters and pages the answers that are lists."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from operator import ge, le
from typing import TypeVar

import trio
from starlette.responses import Response

from corelet.api._http import flag, json_response
from corelet.api.server._filter import Filter, FilterError
from corelet.api.server._routing import ApiCall, bad_parameter, render
from corelet.api.server._wire.allocs import alloc_stub
from corelet.api.server._wire.common import Wire
from corelet.scheduler import AllocRecord, Row

T = TypeVar("T")

LISTING = ("prefix", "per_page", "next_token", "reverse", "filter")

_Token = Callable[[T], str]
_Encoder = Callable[[T], Wire]


def oldest_first(row: Row) -> str:
    return f"{row.create_index:020}.{row.key}"


async def page(
    call: ApiCall,
    items: Iterable[T],
    token: _Token[T],
    to_wire: _Encoder[T],
    index: int,
    *,
    in_full: _Encoder[T] = lambda _: {},
) -> Response:
    """Answer with one page of items, in the order of their tokens. The encoders run in a thread."""
    size, start = call.number("per_page"), call.text("next_token")
    is_reversed = flag(call.request, "reverse")
    is_wanted = filter_of(call)
    ordered = sorted(items, key=token, reverse=is_reversed)
    if start:
        is_from = le if is_reversed else ge
        ordered = [item for item in ordered if is_from(token(item), start)]

    def build() -> Response:
        found: list[Wire] = []
        headers = {}
        for item in ordered:
            wire = to_wire(item)
            if is_wanted(wire, functools.partial(in_full, item)):
                if size and len(found) == size:
                    headers["X-Nomad-NextToken"] = token(item)
                    break
                found.append(wire)
        response = json_response(found, index=index)
        response.headers.update(headers)
        return response

    return await trio.to_thread.run_sync(build)


async def alloc_stubs(call: ApiCall, records: Iterable[AllocRecord], index: int) -> Response:
    """Answer with all of these allocations, in brief and with no paging."""
    views, node = [call.state.view_alloc(record) for record in records], call.node
    return await render(lambda: [alloc_stub(view, node) for view in views], index)


def filter_of(call: ApiCall) -> Callable[[Wire, Callable[[], Wire]], bool]:
    """Give the request's test of an item. As in Nomad it may name what only the whole one has."""
    text = call.text("filter")

    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except FilterError as error:
            raise bad_parameter("filter", text, str(error)) from None

    def test(stub: Wire, in_full: Callable[[], Wire]) -> bool:
        if any(stub.get(field) is None for field in parsed.fields):
            stub = stub | in_full()
        with explained():
            return parsed.matches(stub)

    if not text.strip():
        return lambda *_: True
    with explained():
        parsed = Filter.parse(text)
    return test
