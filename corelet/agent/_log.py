"""The agent's log: one line an entry, as text or JSON, on standard error and in `log_file`.

A thread does the writing. If nothing reads the other end, entries are dropped and counted, so the
log can never hold up a task.
"""

import contextlib
import datetime
import json
import logging
import queue
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import structlog

from corelet.agent._log_file import LogFile
from corelet.agent.config._values import LOG_LEVELS
from corelet.terminal import one_line

MAX_WAITING_ENTRIES = 4096
MAX_VALUE_CHARACTERS = 8192
_LAST_WRITE_S = 2.0
_LEVEL_OF_METHOD = {"warning": "warn", "exception": "error", "critical": "error"}
_BARE_VALUE = re.compile(r"[\w.,:/@+\[\]-]+", re.ASCII)
_Render = Callable[[str, str, str, Mapping[str, object]], str]


class _Follower(NamedTuple):
    level: str
    render: _Render
    take: Callable[[str], None]


class Log:
    """Formats and writes entries, as structlog's last processor. `level` may change at any time."""

    def __init__(self, *writers: Callable[[bytes], object], level: str, as_json: bool) -> None:
        self.level = level
        self._writers = writers
        self._render = _as_json if as_json else _as_text
        self._waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._followers: tuple[_Follower, ...] = ()  # Replaced whole, since any thread may log.

    def __call__(self, _logger: object, method: str, entry: Mapping[str, Any]) -> NoReturn:
        level = _LEVEL_OF_METHOD.get(method, method)
        if LOG_LEVELS.index(level) >= LOG_LEVELS.index(self.level):
            self._add(level, entry)
        for follower in self._followers:
            if LOG_LEVELS.index(level) >= LOG_LEVELS.index(follower.level):
                follower.take(_line(follower.render, level, entry))
        raise structlog.DropEvent

    @contextlib.contextmanager
    def following(self, level: str, as_json: bool, take: Callable[[str], None]) -> Iterator[None]:
        """Give `take`, in any thread, each line of `level` or above, whatever our own level."""
        follower = _Follower(level, _as_json if as_json else _as_text, take)
        self._followers += (follower,)
        try:
            yield
        finally:
            self._followers = tuple(other for other in self._followers if other is not follower)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        writer = threading.Thread(target=self._write, name="log", daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._waiting.put(None)
            writer.join(_LAST_WRITE_S)

    def _add(self, level: str, entry: Mapping[str, Any]) -> None:
        if self._waiting.qsize() >= MAX_WAITING_ENTRIES:
            self._dropped += 1
            return
        if dropped := self._dropped:
            self._dropped = 0
            self._put("warn", {"event": "dropped entries that nothing read", "count": dropped})
        self._put(level, entry)

    def _put(self, level: str, entry: Mapping[str, Any]) -> None:
        self._waiting.put(_line(self._render, level, entry))

    def _write(self) -> None:
        while (line := self._waiting.get()) is not None:
            for write in self._writers:
                with contextlib.suppress(OSError):  # A closed pipe, or a full disk.
                    write(f"{line}\n".encode())


@contextlib.contextmanager
def open_log(*, level: str, as_json: bool, file: LogFile | None = None) -> Iterator[Log]:
    """Send structlog's entries, and the warnings of libraries that use `logging`, to a `Log`."""
    # Unbuffered, so that a stuck write holds no lock that the interpreter needs in order to exit.
    stream = open(2, "wb", buffering=0, closefd=False)  # noqa: SIM115
    log = Log(*([file.write] if file else []), stream.write, level=level, as_json=as_json)
    structlog.configure(processors=[structlog.processors.format_exc_info, log])
    logging.basicConfig(handlers=[_Forwarder()], level=logging.WARNING, force=True)
    with log.writing():
        yield log


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(record.levelno, record.getMessage(), exc_info=record.exc_info)


def _line(render: _Render, level: str, entry: Mapping[str, Any]) -> str:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    fields = {key: _bounded(value) for key, value in entry.items()}
    message = str(fields.pop("event", ""))
    return render(now.replace("+00:00", "Z"), level, message, fields)


def _bounded(value: object) -> object:
    if value is None or isinstance(value, bool | int | float):
        return value
    text = str(value)
    half = MAX_VALUE_CHARACTERS // 2
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _as_json(time: str, level: str, message: str, fields: Mapping[str, object]) -> str:
    return json.dumps({"@timestamp": time, "@level": level, "@message": message, **fields})


def _as_text(time: str, level: str, message: str, fields: Mapping[str, object]) -> str:
    pairs = (
        f" {key}={value if _BARE_VALUE.fullmatch(str(value)) else json.dumps(value)}"
        for key, value in fields.items()
    )
    return f"{time} {f'[{level.upper()}]':7} {one_line(message)}{''.join(pairs)}"
