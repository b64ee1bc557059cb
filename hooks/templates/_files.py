"""Reads templates' sources and writes their destinations."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Mapping

import attrs

from corelet.gotemplate import RenderError
from corelet.hooks._interface import AllocSetup
from corelet.hooks.environment._interpolation import Interpolator
from corelet.hooks.storage._beneath import why_refused
from corelet.hooks.storage._file_mounts import FileWriter
from corelet.hooks.storage._task_paths import files_of, resolve_destination, resolve_path
from corelet.hooks.templates._env_file import parse_env_file
from corelet.model import Template, quote

MAX_FILE_BYTES = 32 << 20


@attrs.frozen
class TemplateFiles:
    """The files of one task's templates. Every method but `write` blocks."""

    _alloc: AllocSetup
    _task: str
    _env: Mapping[str, str]
    is_chroot: bool
    _writer: FileWriter
    _reads_host_files: bool = False

    def exists(self, template: Template) -> bool:
        files = files_of(self._alloc, self._task)
        with contextlib.suppress(OSError), files.find(self._destination(template)):
            return True
        return False

    def holds(self, template: Template, data: bytes) -> bool:
        files = files_of(self._alloc, self._task)
        with contextlib.suppress(OSError):
            return files.read(self._destination(template), max_bytes=len(data)) == data
        return False

    def read_source(self, template: Template) -> str:
        if self._reads_host_files and template.source_path.startswith("/"):
            return _read_host_file(Interpolator().leniently(template.source_path, self._env))
        path = resolve_path(template.source_path, self._task, self._env, is_chroot=self.is_chroot)
        return self._read(path)

    def read_env(self, template: Template) -> dict[str, str]:
        try:
            return parse_env_file(self._read(self._destination(template)).removeprefix("\ufeff"))
        except ValueError as error:
            raise RenderError(f"its result is no environment: {error}") from None

    async def write(self, template: Template, data: bytes) -> None:
        uid, gid = (-1 if id_ is None else id_ for id_ in (template.uid, template.gid))
        into, mode = files_of(self._alloc, self._task, is_writing=True), int(template.perms, 8)
        with _explained("write", path := self._destination(template)):
            await self._writer.write(into, path, data, mode=mode, uid=uid, gid=gid)

    def _read(self, path: str) -> str:
        with _explained("read", path):
            data = files_of(self._alloc, self._task).read(path, max_bytes=MAX_FILE_BYTES)
        return data.decode(errors="surrogateescape")

    def _destination(self, template: Template) -> str:
        path, env, is_env = template.dest_path, self._env, template.envvars
        return resolve_destination(path, self._task, env, is_chroot=self.is_chroot, is_env=is_env)


def _read_host_file(path: str) -> str:
    if "\0" in path:
        raise RenderError("its source has a NUL in its path")

    def without_waiting(name: str, flags: int) -> int:  # A FIFO would hold up the call.
        return os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY)

    with _explained("read", path), open(path, "rb", opener=without_waiting) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        if len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, f"it is over {MAX_FILE_BYTES} bytes")
    return data.decode(errors="surrogateescape")


@contextlib.contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RenderError(f"cannot {action} {quote(path)}: {why_refused(error)}") from None
