"""Where a template's source and destination are, and reading and writing them. It blocks."""

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence

import attrs

from corelet.hooks._beneath import Beneath, why_refused
from corelet.hooks._env_file import parse_env_file
from corelet.hooks._interface import AllocSetup
from corelet.hooks._interpolation import Interpolator
from corelet.hooks._renderer import RenderError
from corelet.model import Template, quote

MAX_FILE_BYTES = 32 << 20

# From the task's directory, whatever the task itself calls them.
_FOLDERS = {
    "NOMAD_ALLOC_DIR": "../alloc",
    "NOMAD_TASK_DIR": "local",
    "NOMAD_SECRETS_DIR": "secrets",
}


def place_of(written: str, task: str, variables: Mapping[str, str], *, is_chroot: bool) -> str:
    """The path from the allocation's directory. Even an absolute one starts at the task's."""
    path = posixpath.normpath(
        Interpolator().leniently(written, {**variables, **_FOLDERS}).lstrip("/")
    )
    if is_chroot and path.startswith("alloc/"):
        return path
    path = posixpath.normpath(f"{task}/{path}")
    if path.partition("/")[0] in (".", ".."):
        raise RenderError(f"{quote(written)} leads out of the allocation; use a path in local/")
    return path


def destination_of(
    template: Template, task: str, variables: Mapping[str, str], *, is_chroot: bool
) -> str:
    path = place_of(template.dest_path, task, variables, is_chroot=is_chroot)
    owner, _, rest = path.partition("/")
    is_hidden = is_chroot and owner == task and not rest.startswith(("local/", "secrets/", "tmp/"))
    if is_hidden and not template.envvars and "${" not in path:
        raise RenderError(
            "under this driver a task sees only /alloc, /local, /secrets and /tmp; "
            f"write destination = {quote(f'local/{rest}')}"
        )
    return path


@attrs.frozen
class TemplateFiles:
    _alloc: AllocSetup
    _task: str

    def exists(self, path: str) -> bool:
        with contextlib.suppress(OSError), self._files().find(path):
            return True
        return False

    def holds(self, path: str, data: bytes) -> bool:
        with contextlib.suppress(OSError):
            return self._files().read(path, max_bytes=len(data)) == data
        return False

    def read(self, path: str) -> str:
        with _explained("read", path):
            data = self._files().read(path, max_bytes=MAX_FILE_BYTES)
        return data.decode(errors="surrogateescape")

    def read_env(self, path: str) -> dict[str, str]:
        try:
            return parse_env_file(self.read(path).removeprefix("\ufeff"))
        except ValueError as error:
            raise RenderError(f"its result is no environment: {error}") from None

    def write(self, path: str, data: bytes, template: Template) -> None:
        uid, gid = (-1 if one is None else one for one in (template.uid, template.gid))
        with (
            _explained("write", path),
            self._files().replacing(path, mode=int(template.perms, 8), uid=uid, gid=gid) as file,
        ):
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # A record will say that it is there, after a power cut too.

    def _files(self) -> Beneath:
        def check_names(names: Sequence[str]) -> None:
            if names[1:] == ["secrets"] and names[0] not in (self._task, "alloc"):
                raise OSError(errno.EACCES, "it leads to another task's secrets")

        return Beneath(self._alloc.directory, check_names)


@contextlib.contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RenderError(f"cannot {action} {quote(path)}: {why_refused(error)}") from None
