"""Starts a plugin's binary, and reads go-plugin's handshake, which names its socket."""

import contextlib
import functools
import os
import shutil
import signal
import stat
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import attrs
import trio

from corelet.concurrency import Backoff
from corelet.runtime.plugins.nomad._processes import ProcessId
from corelet.terminal import one_line

HANDSHAKE_S = 30.0
MAX_LOG_BYTES = 1 << 20
_MAX_LINE_BYTES = 4096
_LONGEST_SOCKET_FOLDER = 80  # A socket's whole path has room for 107 bytes.
_EXIT_S = 5.0
_FOR_OUTPUT = Backoff(first_s=0.005, most_s=0.05)
_ENVIRONMENT = {
    # Not a secret. It tells the binary that it is being run as a plugin.
    "NOMAD_PLUGIN_MAGIC_COOKIE": "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255",
    "PLUGIN_PROTOCOL_VERSIONS": "2",
}

# The plugins that this process started, and so must reap.
_children: dict[ProcessId, subprocess.Popen[bytes]] = {}


class PluginError(Exception):
    """A plugin cannot be used now. The message goes on from "cannot use the plugin: "."""


class PluginEndedError(PluginError):
    """A plugin's process ended, or dropped its connection, before it had answered."""


def trusted_path(path: Path) -> Path:
    """Give the binary's real path, unless anyone but root and this user could change it."""
    try:
        real = path.resolve(strict=True)
        for part in real, *real.parents, *path.parents:
            facts = part.stat()
            # In a sticky folder, such as /tmp, nobody can replace what is another's.
            is_sticky = stat.S_ISDIR(facts.st_mode) and facts.st_mode & stat.S_ISVTX
            if facts.st_uid not in (0, os.geteuid()):
                raise PluginError(
                    f"{part} belongs to user {facts.st_uid}, who could replace the program. "
                    f"Run `chown root {part}`"
                )
            if facts.st_mode & 0o022 and not is_sticky:
                raise PluginError(
                    f"others than its owner can write {part}, and so replace the program. "
                    f"Run `chmod go-w {part}`"
                )
    except OSError as error:
        raise PluginError(f"{error.filename}: {error.strerror}") from None
    if not (real.is_file() and os.access(real, os.X_OK)):
        raise PluginError(f"{real} is not an executable file. Run `chmod +x {real}`")
    return real


@attrs.frozen(kw_only=True)
class PluginProcess:
    """A plugin that has been started, by this agent or by an earlier one."""

    id: ProcessId
    temporary: str  # Its private TMPDIR, which holds its socket.
    cpu_count: int  # How many cpus it was started on, which a Go program takes for the host's.
    socket: str = ""

    async def end(self) -> None:
        self.id.send(signal.SIGKILL)
        with trio.CancelScope(shield=True, relative_deadline=_EXIT_S):
            await self.id.wait_ended()
            if child := _children.pop(self.id, None):
                child.poll()
            await trio.to_thread.run_sync(lambda: shutil.rmtree(self.temporary, ignore_errors=True))


def spawn(
    command: Sequence[str], folder: Path, *, launcher: Sequence[str] = (), outlives: bool = False
) -> PluginProcess:
    """Start a plugin, with its output in files in `folder`: a closed pipe would kill it.

    Unless it `outlives` us, the kernel kills it when the calling thread ends.
    """
    program = trusted_path(Path(command[0]))
    if not outlives and (setpriv := shutil.which("setpriv")):
        launcher = (setpriv, "--pdeathsig", "KILL", "--")
    argv = [*launcher, str(program), *command[1:]]
    is_short = len(os.fsencode(folder)) + len("/tmp12345678") <= _LONGEST_SOCKET_FOLDER
    temporary = tempfile.mkdtemp(dir=folder if is_short else "/tmp")
    private = functools.partial(os.open, mode=0o600)
    try:
        with (
            open(folder / "plugin.out", "ab", opener=private) as out,
            open(folder / "plugin.log", "ab", opener=private) as log,
        ):
            out.truncate(0)
            child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                env={**os.environ, **_ENVIRONMENT, "TMPDIR": temporary},
                start_new_session=True,
            )
    except OSError:
        os.rmdir(temporary)
        raise
    identity = ProcessId.of(child.pid) or ProcessId(child.pid, 0)
    _children[identity] = child
    return PluginProcess(id=identity, temporary=temporary, cpu_count=len(os.sched_getaffinity(0)))


async def read_handshake(process: PluginProcess, folder: Path) -> PluginProcess:
    """Wait for the plugin's first line, and give the process with its socket."""
    with trio.move_on_after(HANDSHAKE_S):
        async for _ in _FOR_OUTPUT.tries():
            is_alive = process.id.is_alive()
            output = await trio.to_thread.run_sync(_first_bytes, folder / "plugin.out")
            if b"\n" in output or len(output) == _MAX_LINE_BYTES:
                line = os.fsdecode(output.partition(b"\n")[0])
                return attrs.evolve(process, socket=parse_handshake(line))
            if not is_alive:
                words = await trio.to_thread.run_sync(last_words, folder)
                raise PluginEndedError(f"it ended as it started{words}")
    raise PluginError(f"it printed no handshake in {HANDSHAKE_S:g}s, as a Nomad plugin would")


def parse_handshake(line: str) -> str:
    """Give the socket's path from a line such as `1|2|unix|/tmp/plugin1|grpc|`."""
    match line.strip().split("|"):
        case ["1", "2", "unix", socket, "grpc", *rest] if socket.startswith("/"):
            if not any(rest[:1]):
                return socket
            raise PluginError("it asks for TLS, which Nomad's plugins do not use")
        case ["1", version, _, _, *_] if version != "2":
            raise PluginError(
                f"it speaks version {one_line(version[:20])} of the plugin protocol, and corelet "
                "speaks 2, as Nomad has since 0.9"
            )
    raise PluginError(f"it is not a Nomad plugin: it printed {line[:100]!r} for its handshake")


def last_words(folder: Path) -> str:
    """The line of the plugin's log that says why it ended, as the end of a sentence. Blocks."""
    with contextlib.suppress(OSError), open(folder / "plugin.log", "rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 16 * _MAX_LINE_BYTES))
        lines = [line for line in log.read().splitlines() if not line.startswith(b"{")]
        panics = [line for line in lines if line.startswith((b"panic: ", b"fatal error: "))]
        if last := (panics or lines or [b""])[-1]:
            return f", and printed {last[:200].decode(errors='replace')!r}"
    return ""


def rotate_log(folder: Path, *, over_bytes: int = MAX_LOG_BYTES) -> None:
    """Move a long log's end to `plugin.log.1`, in place, since the plugin has it open. Blocks."""
    with contextlib.suppress(OSError):
        if (size := (folder / "plugin.log").stat().st_size) > over_bytes:
            with open(folder / "plugin.log", "r+b") as log:
                log.seek(max(0, size - MAX_LOG_BYTES))
                end = log.read(2 * MAX_LOG_BYTES)
                log.truncate(0)
            (folder / "plugin.log.1").write_bytes(end)
        if (folder / "plugin.out").stat().st_size > MAX_LOG_BYTES:
            os.truncate(folder / "plugin.out", 0)


def _first_bytes(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(_MAX_LINE_BYTES)
