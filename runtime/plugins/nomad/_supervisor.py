"""Keeps one plugin running and connected, and follows its health and its tasks' events.

The plugin outlives the agent while it has tasks, because only that process can tell how they end.
The next agent finds it through `plugin.json`, and dials it again.
"""

import contextlib
import hashlib
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Changes
from corelet.drivers import DriverError, Host
from corelet.errors import first_error
from corelet.runtime.plugins.grpc import Channel, Code, GrpcError, Message
from corelet.runtime.plugins.nomad import _launch as launch
from corelet.runtime.plugins.nomad import _protocol as protocol
from corelet.runtime.plugins.nomad import _saved as saved
from corelet.runtime.plugins.nomad._launch import PluginError, PluginProcess
from corelet.terminal import one_line

RESTART = Backoff(first_s=0.25, most_s=60)
ANSWER_S = 30.0  # A plugin that takes longer over a question about itself is taken to hang.
PING_EVERY_S = 10.0
_WAIT_FOR_PLUGIN_S = 15.0

log = structlog.get_logger()


@attrs.frozen
class _SavedPlugin:
    process: PluginProcess
    digest: str = ""  # Of its binary and settings, once it has accepted them.


@attrs.frozen
class Connection:
    process: PluginProcess
    channel: Channel


@attrs.define(eq=False, kw_only=True)
class Supervisor:
    _name: str
    _command: Sequence[str]
    _settings: Callable[[], dict[str, object]]  # The fields of `SetConfig`. It blocks.
    _host: Host
    _on_event: Callable[[Message], None]
    _has_tasks: Callable[[], bool]
    # These two are set from the plugin's first fingerprint, before which it may not be called.
    connection: Connection | None = None
    fingerprint: Message | None = None
    why_down: str = ""  # Empty until it has first failed.
    _process: PluginProcess | None = None
    _changes: Changes = attrs.Factory(Changes)

    @property
    def is_healthy(self) -> bool:
        return self.fingerprint is not None and self.fingerprint.health == protocol.HEALTHY

    async def wait_tried(self) -> None:
        await self._changes.wait_until(lambda: self.connection or self.why_down)

    async def connected(self, timeout_s: float = _WAIT_FOR_PLUGIN_S) -> Connection:
        with trio.move_on_after(timeout_s):
            await self._changes.wait_until(lambda: self.connection)
        if self.connection is None:
            why = self.why_down or "it is still starting"
            raise DriverError(f"cannot reach the {self._name} plugin: {why}", recoverable=True)
        return self.connection

    async def serve(self, folder: Path) -> None:
        failures = 0
        try:
            while True:
                began = trio.current_time()
                try:
                    await self._run_once(folder)
                except* (PluginError, GrpcError, OSError) as errors:
                    why = one_line(str(first_error(errors))[:500])
                await self._end_process()
                if "printed" not in why:
                    why += await trio.to_thread.run_sync(launch.last_words, folder)
                failures = 1 if trio.current_time() - began > RESTART.most_s else failures + 1
                self.why_down = f"{why}. It will be started again; its log is in {folder}"
                log.error("a plugin has failed", driver=self._name, reason=self.why_down)
                self._changes.announce()
                await RESTART.sleep(failures)
        finally:
            if not (self._host.tasks_outlive_agent and self._has_tasks()):
                await self._end_process()

    async def _end_process(self) -> None:
        if process := self._process:
            self._process = None
            self._host.helper_pids.discard(process.id.pid)
            await process.end()

    async def _run_once(self, folder: Path) -> None:
        """Dial the plugin, or start it, and serve it until it fails. This always raises."""
        settings = await trio.to_thread.run_sync(self._settings)
        digest = await trio.to_thread.run_sync(self._digest, settings["config"])
        file = folder / "plugin.json"
        earlier = await saved.load(file, _SavedPlugin)
        self._process = earlier.process if earlier else None
        is_redial = earlier and earlier.digest == digest and earlier.process.id.is_alive()
        if not is_redial:
            await self._end_process()
            await self._start_process(folder)
        process = self._process
        assert process
        self._host.helper_pids.add(process.id.pid)
        channel = Channel(await trio.open_unix_socket(process.socket))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._carry, channel)
                if not is_redial:
                    await _configure(channel, settings)
                    await saved.save(file, _SavedPlugin(process, digest))
                nursery.start_soon(self._follow_health, Connection(process, channel))
                nursery.start_soon(self._follow_events, channel)
                nursery.start_soon(_discard_output, channel)
                await self._ping(channel, folder)
        finally:
            self.connection = self.fingerprint = None

    async def _start_process(self, folder: Path) -> None:
        await trio.to_thread.run_sync(lambda: launch.rotate_log(folder, over_bytes=0))
        host = self._host
        # On the loop's thread, which lasts as long as the agent does: see `spawn`.
        self._process = launch.spawn(
            self._command, folder, launcher=host.launcher, outlives=host.tasks_outlive_agent
        )
        await saved.save(folder / "plugin.json", _SavedPlugin(self._process))
        self._process = await launch.read_handshake(self._process, folder)
        log.info("started a plugin", driver=self._name, pid=self._process.id.pid)

    def _digest(self, config: object) -> str:
        binary = os.stat(self._command[0])
        facts = self._command, binary.st_ino, binary.st_size, binary.st_mtime_ns, config
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    async def _carry(self, channel: Channel) -> None:
        raise PluginError(f"it has ended, or dropped its connection ({await channel.serve()})")

    async def _ping(self, channel: Channel, folder: Path) -> None:
        while True:
            await trio.sleep(PING_EVERY_S)
            with trio.move_on_after(ANSWER_S) as waiting:
                await channel.call(protocol.PLUGIN_INFO)
            if waiting.cancelled_caught:
                raise PluginError(f"it did not answer for {ANSWER_S:g}s, so it was killed")
            await trio.to_thread.run_sync(launch.rotate_log, folder)

    async def _follow_health(self, connection: Connection) -> None:
        with connection.channel.open(protocol.FINGERPRINT) as call:
            await call.send(is_last=True)
            with trio.move_on_after(4 * ANSWER_S) as first:
                while (fingerprint := await call.receive()) is not None:
                    first.deadline = math.inf
                    self.connection, self.fingerprint = connection, fingerprint
                    self._changes.announce()
        raise PluginError("it does not report its health")

    async def _follow_events(self, channel: Channel) -> None:
        with contextlib.suppress(GrpcError), channel.open(protocol.TASK_EVENTS) as call:
            await call.send(is_last=True)
            while (event := await call.receive()) is not None:
                self._on_event(event)


async def _configure(channel: Channel, settings: dict[str, object]) -> None:
    with trio.move_on_after(ANSWER_S):
        try:
            await channel.call(protocol.SET_CONFIG, **settings)
            await channel.call(protocol.INIT)
        except GrpcError as error:
            if error.code != Code.UNIMPLEMENTED:  # `Init` is newer than most plugins.
                raise PluginError(f"it refused its settings: {error}") from None
        return
    raise PluginError(f"it did not take its settings in {ANSWER_S:g}s")


async def _discard_output(channel: Channel) -> None:
    with contextlib.suppress(GrpcError), channel.open(protocol.STREAM_STDIO) as call:
        await call.send(is_last=True)
        while await call.receive() is not None:
            pass
