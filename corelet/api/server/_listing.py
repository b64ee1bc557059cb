"""Lists: their order, filters and pages."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import trio
from starlette.responses import Response

from corelet.api._http import flag, json_response
from corelet.api.server._routing import Call, bad_parameter
from corelet.model import quote
from corelet.scheduler import Row

T = TypeVar("T")

LISTING = ("prefix", "per_page", "next_token", "reverse", "filter")

_CLAUSE = r'(\w+) *(?:([=!]=) *"([^"\\]*)"|is (not )?nil)'
_MAX_CLAUSES = 20

Test = Callable[[dict[str, Any]], bool]


def oldest_first(row: Row) -> str:
    return f"{row.create_index:020}.{row.key}"


async def page(
    call: Call,
    items: Iterable[T],
    *,
    token: Callable[[T], str],
    to_wire: Callable[[T], dict[str, Any]],
    index: int,
) -> Response:
    """Items are in the order of their tokens. `to_wire` runs in a thread."""
    size, start = call.number("per_page"), call.text("next_token")
    is_reversed = flag(call.request, "reverse")
    tests = _read_filter(call.text("filter"))
    ordered = sorted(items, key=token, reverse=is_reversed)
    if start:
        ordered = [one for one in ordered if _is_from(token(one), start, is_reversed)]

    def build() -> Response:
        found: list[dict[str, Any]] = []
        headers = {}
        for item in ordered:
            wire = to_wire(item)
            if all(test(wire) for test in tests):
                if size and len(found) == size:
                    headers["X-Nomad-NextToken"] = token(item)
                    break
                found.append(wire)
        response = json_response(found, index=index)
        response.headers.update(headers)
        return response

    return await trio.to_thread.run_sync(build)


def _is_from(token: str, start: str, is_reversed: bool) -> bool:
    return token <= start if is_reversed else token >= start


def _read_filter(text: str) -> list[Test]:
    if text and not re.fullmatch(f"{_CLAUSE}(?: and {_CLAUSE}){{,{_MAX_CLAUSES}}}", text):
        raise bad_parameter(
            "filter",
            text,
            'corelet supports only Field == "text", Field != "text", Field is nil and '
            "Field is not nil, joined by `and`",
        )
    return [_test(text, *clause) for clause in re.findall(_CLAUSE, text)]


def _test(text: str, field: str, operator: str, value: str, negation: str) -> Test:
    def test(wire: dict[str, Any]) -> bool:
        if field not in wire or (operator and not isinstance(wire[field], str)):
            raise bad_parameter("filter", text, f"this list has no text field {quote(field)}")
        if operator:
            return bool(wire[field] == value) == (operator == "==")
        return bool(wire[field]) == bool(negation)

    return test
