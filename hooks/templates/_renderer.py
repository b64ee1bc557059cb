"""Renders templates in a process of their own, which is there only while there are some to do.

A thread would not do: one call can take all of the agent's memory, or hold its interpreter.
`corelet/gotemplate/__main__.py` has the protocol and the limits.

A job has one rendering under way at a time. While that one is slow, a spare process serves the
other jobs. After a rendering of N seconds, a job goes behind all that arrive in the next N seconds.

A change is often followed by the same rendering for many tasks, so the last few results are kept.
A task gets one only if its own answers are those that the result was made from.
"""

import collections
import contextlib
import functools
import json
import math
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from typing import Any

import attrs
import structlog
import trio

from corelet.concurrency import Changes, keep_running
from corelet.gotemplate import LOOKUPS, Answer, FunctionPolicy, Query, RenderError
from corelet.model import Template
from corelet.terminal import one_line

IDLE_S = 10.0
SLOW_S = 1.0  # After this long, a rendering no longer holds up other jobs.
DEADLINE_S = 120.0  # For a process that gets no cpu. One that does meets its own limit first.

_MAX_LINE_BYTES = 100 << 20  # The longest result, with every character escaped.
_MAX_ERROR_CHARS = 1000
_MAX_RESULTS = 16
_MAX_KEPT_CHARS = 1 << 20  # Of one result and its source.

log = structlog.get_logger()


@attrs.define(eq=False)
class _Request:
    message: dict[str, object]
    look_up: Callable[[Query], Answer]
    known: Mapping[Query, Answer]
    key: tuple[str, tuple[str, str], bool]  # What the result depends on, besides the answers.
    result: str | RenderError = ""
    made_from: list[tuple[Query, str]] | None = None  # The digests, if nothing else mattered.
    done: trio.Event = attrs.Factory(trio.Event)


@attrs.define(eq=False)
class _JobQueue:
    turn: float  # The job with the earliest goes next.
    requests: collections.deque[_Request] = attrs.Factory(collections.deque)
    busy_since: float | None = None


def delimiters_of(template: Template) -> tuple[str, str]:
    return template.left_delim or "{{", template.right_delim or "}}"


class Renderer:
    """Queues renderings by job, and runs the processes that carry them out."""

    def __init__(self, policy: FunctionPolicy | None = None) -> None:
        self._policy = (policy or FunctionPolicy())._asdict()
        self._results: dict[Hashable, tuple[list[tuple[Query, str]], str]] = {}
        self._queues: dict[Hashable, _JobQueue] = {}
        self._changed = Changes()
        self.pids: tuple[int, ...] = ()  # To be kept off reserved cpus, as the agent is.

    async def render(
        self,
        template: Template,
        source: str,
        look_up: Callable[[Query], Answer],
        *,
        job: Hashable = None,
        known: Mapping[Query, Answer] | None = None,
    ) -> str:
        """Give the template's text. Renderings with the same `job` share one queue.

        `look_up` is called for every query that the template makes. For one that is `known` it
        must give that answer, and is called only afterwards.
        """
        delimiters = delimiters_of(template)
        if delimiters[0] not in source:
            return source
        message = {
            "source": source,
            "delimiters": delimiters,
            "is_strict": template.err_missing_key,
            "policy": self._policy,
        }
        key = source, delimiters, template.err_missing_key
        queue = self._queues.setdefault(job, _JobQueue(trio.current_time()))
        queue.requests.append(request := _Request(message, look_up, known or {}, key))
        self._changed.announce()
        try:
            await request.done.wait()
        finally:
            if request in queue.requests:
                queue.requests.remove(request)
        if isinstance(request.result, RenderError):
            raise request.result
        return request.result

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            for is_spare in (False, True):
                work = functools.partial(self._work, is_spare=is_spare)
                nursery.start_soon(keep_running, "the renderer", work)

    async def _work(self, *, is_spare: bool) -> None:
        process: trio.Process | None = None
        async with contextlib.AsyncExitStack() as running:
            while True:
                with trio.move_on_after(IDLE_S if process else math.inf) as idle:
                    queue = await self._wait_turn(is_spare=is_spare)
                if not idle.cancelled_caught:
                    request = self._begin(queue)
                    try:
                        if not self._reuse_result(request):
                            opening = self._open_process()
                            process = process or await running.enter_async_context(opening)
                            request.result = await _converse(process, request)
                            self._keep_result(request)
                        continue
                    except Exception as error:
                        request.result = _explain(error)
                    finally:
                        self._finish(queue, request)
                process = None
                self._results.clear()  # They may hold secrets.
                await running.aclose()

    def _reuse_result(self, request: _Request) -> bool:
        """While the answers agree, the template would make the same queries in the same order."""
        if request.key not in self._results:
            return False
        made_from, text = self._results[request.key]
        with contextlib.suppress(RenderError):
            if all(request.look_up(query).digest == digest for query, digest in made_from):
                request.result = text
                return True
        return False

    def _keep_result(self, request: _Request) -> None:
        self._results.pop(request.key, None)
        text, made_from = request.result, request.made_from
        if made_from is None or not isinstance(text, str):
            return
        if len(text) + len(request.key[0]) <= _MAX_KEPT_CHARS:
            self._results[request.key] = made_from, text
        if len(self._results) > _MAX_RESULTS:
            del self._results[next(iter(self._results))]

    async def _wait_turn(self, *, is_spare: bool) -> _JobQueue:
        await trio.lowlevel.checkpoint()  # A result that is reused takes no other.
        while True:
            now, queues = trio.current_time(), self._queues.values()
            waiting = [queue for queue in queues if queue.requests and queue.busy_since is None]
            began = [queue.busy_since for queue in queues if queue.busy_since is not None]
            opens = min(began, default=math.inf) + SLOW_S if is_spare else now
            if waiting and opens <= now:
                return min(waiting, key=lambda queue: queue.turn)
            with trio.move_on_at(opens if waiting else math.inf):
                await self._changed.wait()

    def _begin(self, queue: _JobQueue) -> _Request:
        queue.busy_since = trio.current_time()
        self._changed.announce()
        return queue.requests.popleft()

    def _finish(self, queue: _JobQueue, request: _Request) -> None:
        assert queue.busy_since is not None
        now = trio.current_time()
        queue.turn, queue.busy_since = now + (now - queue.busy_since), None
        self._queues = {
            job: other
            for job, other in self._queues.items()
            if other.requests or other.busy_since is not None or other.turn > now
        }
        request.done.set()
        self._changed.announce()

    @contextlib.asynccontextmanager
    async def _open_process(self) -> AsyncIterator[trio.Process]:
        process = await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", "corelet.gotemplate"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A traceback could quote a secret.
            env={"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
        assert process.stdio is not None
        try:
            self.pids += (process.pid,)
            os.sched_setaffinity(process.pid, os.sched_getaffinity(os.getpid()))
            yield process
        finally:
            self.pids = tuple(pid for pid in self.pids if pid != process.pid)
            process.kill()
            with trio.CancelScope(shield=True):
                await process.stdio.aclose()
                await process.wait()


async def _converse(process: trio.Process, request: _Request) -> str | RenderError:
    """Carry out one request. An error is returned if the process is still usable, else raised."""
    known = [(query, answer.json) for query, answer in request.known.items()]
    pipes, message = process.stdio, request.message | {"known": known}
    assert pipes is not None
    with trio.move_on_after(DEADLINE_S), contextlib.suppress(trio.BrokenResourceError):
        while True:
            await pipes.send_all(json.dumps(message).encode() + b"\n")
            match await _receive(pipes):
                case None:
                    await process.wait()
                    break
                case {"text": str(text), "used": [*used], "is_repeatable": is_repeatable}:
                    made_from = _look_up_all(request, used)
                    is_secret = any(LOOKUPS[query[0]].has_effects for query, _ in made_from)
                    # Each task has credentials of its own, and their digests leave out some fields.
                    request.made_from = made_from if is_repeatable and not is_secret else None
                    return text
                case {"error": str(why), "used": [*used]}:
                    with contextlib.suppress(RenderError):
                        _look_up_all(request, used)
                    return RenderError(one_line(why[:_MAX_ERROR_CHARS]))
                case {"ask": [*words]}:
                    try:
                        message = {"value": request.look_up(tuple(map(str, words))).json}
                    except RenderError as error:
                        message = {"refusal": str(error)}
                case _:
                    raise RenderError("the process that renders it gave a reply of no known kind")
    if process.returncode in (None, -signal.SIGPROF):
        raise RenderError("it takes too long; give it less to do")
    raise RenderError(f"the process that renders it ended with status {process.returncode}")


def _look_up_all(request: _Request, used: list[list[str]]) -> list[tuple[Query, str]]:
    queries = (tuple(map(str, words)) for words in used)
    return [(query, request.look_up(query).digest) for query in queries]


async def _receive(pipe: trio.abc.ReceiveStream) -> Any:
    """Read one message, or give None if the process has ended."""
    line = bytearray()
    while not line.endswith(b"\n"):
        if not (chunk := await pipe.receive_some()):
            return None
        line += chunk
        if len(line) > _MAX_LINE_BYTES:
            raise RenderError("its result is too long; give it less to write")
    return json.loads(line)


def _explain(error: Exception) -> RenderError:
    """Describe an error. An unexpected one's text is left out, since it may quote a secret."""
    if isinstance(error, RenderError):
        return error
    if isinstance(error, OSError) and error.errno:
        return RenderError(f"the process that renders it failed: {os.strerror(error.errno)}")
    kind, frames = type(error).__name__, traceback.extract_tb(error.__traceback__)
    where = " > ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
    log.error("a fault while rendering a template", error=kind, where=where)
    return RenderError(f"internal error: {kind}; the agent's log says where")
