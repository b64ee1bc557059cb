"""Renders templates in a process of their own, which is there only while there are some to do.

A thread would not do: one call can take all of the agent's memory, or hold its interpreter.
`corelet/gotemplate/__main__.py` has the protocol and the limits.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs
import trio

from corelet.model import Template

IDLE_S = 10.0
DEADLINE_S = 120.0  # For a process that gets no cpu. One that does meets its own limit first.

Query = tuple[str, ...]


class RenderError(Exception):
    """Its text may be shown. Raised by a `look_up`, it ends the rendering."""


@attrs.define(eq=False)
class _Job:
    request: dict[str, object]
    look_up: Callable[[Query], object]
    reply: dict[str, str] = attrs.Factory(dict)
    done: trio.Event = attrs.Factory(trio.Event)


def delimiters_of(template: Template) -> tuple[str, str]:
    return template.left_delim or "{{", template.right_delim or "}}"


class Renderer:
    def __init__(self) -> None:
        self._send, self._jobs = trio.open_memory_channel[_Job](math.inf)
        self.pids: tuple[int, ...] = ()  # To be kept off reserved cpus, as the agent is.

    async def render(
        self, template: Template, source: str, look_up: Callable[[Query], object]
    ) -> str:
        delimiters = delimiters_of(template)
        if delimiters[0] not in source:
            return source
        request = {
            "source": source,
            "delimiters": delimiters,
            "is_strict": template.err_missing_key,
        }
        self._send.send_nowait(job := _Job(request, look_up))
        await job.done.wait()
        if "error" in job.reply:
            raise RenderError(job.reply["error"])
        return job.reply["text"]

    async def serve(self) -> None:
        while True:
            job: _Job | None = await self._jobs.receive()
            assert job is not None
            try:
                async with self._open_process() as process:
                    while job is not None:
                        job.reply = await _converse(process, job)
                        job.done.set()
                        job = None
                        with trio.move_on_after(IDLE_S):
                            job = await self._jobs.receive()
            except (OSError, RenderError) as error:
                if job is not None:
                    job.reply = {"error": str(error)}
                    job.done.set()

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
            self.pids = (process.pid,)
            os.sched_setaffinity(process.pid, os.sched_getaffinity(os.getpid()))
            yield process
        finally:
            self.pids = ()
            process.kill()
            with trio.CancelScope(shield=True):
                await process.stdio.aclose()
                await process.wait()


async def _converse(process: trio.Process, job: _Job) -> Any:
    pipes, message = process.stdio, job.request
    assert pipes is not None
    with trio.move_on_after(DEADLINE_S), contextlib.suppress(trio.BrokenResourceError):
        while True:
            await pipes.send_all(json.dumps(message).encode() + b"\n")
            line = bytearray()
            while not line.endswith(b"\n") and (chunk := await pipes.receive_some()):
                line += chunk
            if not line.endswith(b"\n"):
                await process.wait()
                break
            reply = json.loads(line)
            if "ask" not in reply:
                return reply
            try:
                message = {"value": job.look_up(tuple(map(str, reply["ask"])))}
            except RenderError as error:
                message = {"refusal": str(error)}
    if process.returncode in (None, -signal.SIGPROF):
        raise RenderError("it takes too long; give it less to do")
    raise RenderError(f"the process that renders it ended with status {process.returncode}")
