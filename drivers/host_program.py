"""Finds a program on the agent's PATH and asks it for its version, for `java` and `qemu`."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import attrs
import trio

from corelet.drivers import DriverError

_VERSION_TIMEOUT_S = 15.0


async def find_program(name: str) -> str | None:
    """Give the program's real path, which needs no link of the host's to be found in a sandbox."""

    def find() -> str | None:
        path = shutil.which(name)
        return path and os.path.realpath(path)

    return await trio.to_thread.run_sync(find)


@attrs.define(eq=False)
class VersionProbe:
    """Runs a program for its version, and again only once another file has taken its place.

    The answer is saved, so that an agent that restarts does not wait for it.
    """

    _flag: str
    _state_dir: Path | None
    _known: str = ""  # A line that identifies the file, its answer, and a NUL to show it whole.

    async def ask(self, path: str) -> str:
        saved = self._state_dir and trio.Path(self._state_dir, "version")
        if saved and not self._known:
            with contextlib.suppress(OSError, ValueError):
                self._known = await saved.read_text()
        try:
            status = await trio.Path(path).stat()
            identity = f"{path!a} {status.st_ino} {status.st_ctime_ns}\n"
            if not (self._known.startswith(identity) and self._known.endswith("\0")):
                self._known = f"{identity}{await self._run(path)}\0"
                with contextlib.suppress(OSError):
                    if saved:
                        await saved.write_text(self._known)
        except (OSError, trio.TooSlowError) as error:
            why = getattr(error, "strerror", "it gave no answer")
            raise DriverError(f"cannot run `{path} {self._flag}`: {why}") from None
        return self._known[len(identity) : -1]

    async def _run(self, path: str) -> str:
        with trio.fail_after(_VERSION_TIMEOUT_S):
            done = await trio.run_process(
                [path, self._flag], capture_stdout=True, stderr=subprocess.STDOUT, check=False
            )
        answer = done.stdout.decode(errors="replace").strip()
        if done.returncode:
            raise DriverError(f"cannot run `{path} {self._flag}`: {answer[:300]!r}")
        return answer
