"""One stream of the engine's events, for all of this agent's containers.

An event only prompts an inspection. Events are lost with the connection, so every watch is
woken when the connection is lost and again when it is back.
"""

import contextlib
import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Changes, Wakeup
from corelet.drivers import DriverError
from corelet.drivers.docker._engine import Engine, Messages
from corelet.drivers.docker._request import AGENT_LABEL, RUN_LABEL

EXIT_CODE_ATTRIBUTE = "exitCode"

# Soon, as an exit that we miss can be proven only until the engine next restarts.
_RECONNECT = Backoff(first_s=0.1, most_s=1)

_log = structlog.get_logger(__name__)


@attrs.define(eq=False)
class ContainerWatch:
    """What the events have said of one run's container."""

    run_id: str
    changed: Wakeup = attrs.Factory(Wakeup)
    exit_code: int | None = None  # For a container that is removed before we can look.
    oom_killed: bool = False  # The engine's own record of this is lost if it restarts.
    _trusts_exit_code: bool = True

    def record(self, action: object, attributes: Mapping[str, str]) -> None:
        code = str(attributes.get(EXIT_CODE_ATTRIBUTE))  # Any text, if it is a label's.
        if action == "die" and self._trusts_exit_code and re.fullmatch("-?[0-9]{1,10}", code):
            self.exit_code = int(code)
        self.oom_killed |= action == "oom"
        self.changed.set()

    def ignore_exit_code(self) -> None:
        self.exit_code, self._trusts_exit_code = None, False


class EngineEvents:
    """Follows the engine's events, and can tell whether the engine has restarted."""

    def __init__(self, engine: Engine, agent_id: str) -> None:
        self._engine = engine
        self._filters = {
            "type": ["container"],
            "event": ["die", "destroy", "oom", "update"],
            "label": [f"{AGENT_LABEL}={agent_id}"],
        }
        self._watches: set[ContainerWatch] = set()
        self._wanted = trio.Event()  # Asks for the next try to connect at once.
        self._connect_tried = Changes()
        self._stream: trio.abc.Stream | None = None
        self._info: tuple[trio.abc.Stream, Any] | None = None  # With the stream open then.

    async def engine_info(self, *, timeout_s: float | None = None) -> Any:
        """Give the engine's settings, which take it longer to tell than to create a container.

        An answer is kept while the stream is open and silent, which proves it is the same engine.
        """
        stream = self._stream
        is_quiet = isinstance(stream, trio.SocketStream) and not stream.socket.is_readable()
        if is_quiet and self._info and self._info[0] is stream:
            return self._info[1]
        info = await self._engine.describe("/info", timeout_s=timeout_s)
        self._info = (stream, info) if stream else None
        return info

    async def connection(self) -> object:
        """Give a token for `is_unbroken`. If there is no connection, one is tried first."""
        if self._stream is None:
            self._wanted.set()
            await self._connect_tried.wait()
        return self._stream

    def is_unbroken(self, connection: object) -> bool:
        """Whether that connection is still open, so that the engine has not restarted since."""
        return connection is not None and connection is self._stream

    async def remembers(self, action: Literal["create", "die"], container_id: str) -> bool:
        """Whether the engine still has that event. It keeps 256, and a restart forgets them."""
        filters = json.dumps({"container": [container_id], "event": [action]})
        query = {"filters": filters, "until": f"{time.time():.6f}"}
        stream = await self._engine.open("read Docker's events", "GET", "/events", query=query)
        async with stream:
            with trio.move_on_after(self._engine.deadlines.quick_s):
                return bool(await anext(Messages(stream), None))
        return False

    @contextlib.contextmanager
    def watch(self, run_id: str) -> Iterator[ContainerWatch]:
        watch = ContainerWatch(run_id)
        self._watches.add(watch)
        self._wanted.set()
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    async def follow(self) -> None:
        """Stay subscribed. It connects only while somebody watches or asks."""
        failures = 1
        while True:
            with trio.move_on_after(_RECONNECT.delay_s(failures) if self._watches else math.inf):
                await self._wanted.wait()
            began = trio.current_time()
            try:
                await self._follow_one_connection()
            except DriverError:
                pass
            except Exception:
                _log.exception("a fault in following Docker's events, which will start again")
                self._wake_all()
            self._wanted = trio.Event()
            self._connect_tried.announce()
            failures = 1 if trio.current_time() - began > _RECONNECT.most_s else failures + 1

    async def _follow_one_connection(self) -> None:
        # The engine answers before it subscribes us, so `since` has it replay what falls between.
        query = {"filters": json.dumps(self._filters), "since": int(time.time()) - 1}
        stream = await self._engine.open("follow Docker's events", "GET", "/events", query=query)
        async with stream, contextlib.AsyncExitStack() as stack:
            self._stream = stream
            stack.callback(setattr, self, "_stream", None)
            self._connect_tried.announce()
            self._wake_all()
            async for event in Messages(stream):
                attributes = event.get("Actor", {}).get("Attributes", {})
                for watch in self._watches:
                    if watch.run_id == attributes.get(RUN_LABEL):
                        watch.record(event.get("Action"), attributes)
        _log.warning("lost the connection to the Docker Engine", endpoint=self._engine.endpoint)
        self._wake_all()

    def _wake_all(self) -> None:
        for watch in self._watches:
            watch.changed.set()
