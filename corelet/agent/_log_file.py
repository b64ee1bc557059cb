"""A copy of the agent's log in a file, rotated and named as Nomad's is."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import attrs


@attrs.frozen(kw_only=True)
class LogFileSettings:
    path: Path
    rotate_bytes: int = 0  # 0 is no limit.
    rotate_after_s: float = 24 * 3600
    max_files: int = 0  # Rotated ones. 0 keeps all, and a negative number none.


class LogFile:
    """Appends lines, and renames a full or old file to `NAME-NANOSECONDS.log`. It blocks."""

    def __init__(self, settings: LogFileSettings, now_ns: Callable[[], int] = time.time_ns) -> None:
        self._settings, self._now_ns = settings, now_ns
        self._path = settings.path
        self._path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        self._size, self._opened_ns = self._append(b""), now_ns()

    def write(self, line: bytes) -> None:
        settings, now_ns = self._settings, self._now_ns()
        is_full = 0 < settings.rotate_bytes < self._size + len(line)
        if self._size and (is_full or now_ns - self._opened_ns >= settings.rotate_after_s * 1e9):
            self._rotate(now_ns)
        self._size = self._append(line)

    def _append(self, line: bytes) -> int:
        # Opened each time, so that logrotate may move the file with no signal to the agent.
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o640)) as file:
            file.write(line)
            return file.tell()

    def _rotate(self, now_ns: int) -> None:
        stem, suffix = self._path.stem, self._path.suffix or ".log"
        with contextlib.suppress(FileNotFoundError):
            self._path.rename(self._path.with_name(f"{stem}-{now_ns}{suffix}"))
        self._opened_ns = now_ns
        if keep := self._settings.max_files:
            rotated = re.compile(rf"{re.escape(stem)}-[0-9]{{19}}{re.escape(suffix)}")
            paths = (path for path in self._path.parent.iterdir() if rotated.fullmatch(path.name))
            for path in sorted(paths, reverse=True)[max(keep, 0) :]:
                path.unlink()
