"""Renders templates until stdin ends, within limits that the kernel holds it to.

Each message is a line of JSON. A request holds the arguments of `render`, and as "known" the
answers that the template is likely to need. For any other, {"ask": QUERY} is answered by
{"value": JSON} or {"refusal": WHY}. Last comes {"text": ...} or {"error": WHY}, with the queries
that were "used", in order.
"""

import json
import resource
import signal
import sys
from typing import Any

from corelet.gotemplate._policy import FunctionPolicy
from corelet.gotemplate._sources import Query, RenderError
from corelet.gotemplate.engine import is_repeatable, render

MAX_CPU_S = 5
MAX_MEMORY_MB = 512


def _send(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _receive() -> Any:
    return json.loads(sys.stdin.readline() or sys.exit())


def _carry_out(request: dict[str, Any]) -> None:
    known = {tuple(query): {"value": text} for query, text in request.pop("known")}
    used: dict[Query, dict[str, str]] = {}  # So a loop costs this process's time, not the agent's.

    def look_up(query: Query) -> Any:
        if query not in used:
            if query not in known:
                _send(ask=query)
            used[query] = known.get(query) or _receive()
        if "refusal" in used[query]:
            raise RenderError(used[query]["refusal"])
        return json.loads(used[query]["value"])

    policy = FunctionPolicy(**request.pop("policy"))
    try:
        text = render(look_up=look_up, policy=policy, **request)
    except RenderError as error:
        _send(error=str(error), used=list(used))
    else:
        repeatable = is_repeatable(request["source"], request["delimiters"])
        _send(text=text, used=list(used), is_repeatable=repeatable)


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_MB << 20, MAX_MEMORY_MB << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump would hold secrets.
    while True:
        request = _receive()
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)  # Its signal ends the process.
        _carry_out(request)


_serve()
