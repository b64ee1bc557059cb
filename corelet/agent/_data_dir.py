"""The directories that hold an agent's state and its allocations' files."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


class DataDirError(Exception):
    """The directory cannot be used."""


class DataDir:
    """Everything is under `root`, unless `client.alloc_dir` or `client.state_dir` moves a part."""

    def __init__(
        self, root: Path, *, alloc_dir: Path | None = None, state_dir: Path | None = None
    ) -> None:
        self.root = root
        self.allocs = alloc_dir or root / "alloc"
        self.socket = root / "api.sock"
        self.token = root / "operator.token"
        # Where Nomad looks for it.
        self.introduction_token = (state_dir or root / "client") / "intro_token.jwt"
        self.private = (state_dir or root) / "corelet"
        self.state = self.private / "state.db"
        self.inventory = self.private / "inventory.db"
        self.drivers = self.private / "drivers"
        self.keeper = self.private / "keeper"
        self.networks = self.private / "networks"
        self.artifacts = self.private / "artifacts"
        # Links to the parts that are not in their usual place, for the next agent to compare with.
        self._last_private = root / "corelet-state"
        self._last_allocs = self.private / "alloc-dir"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the directories if need be, and keep every other corelet out of them."""
        with contextlib.ExitStack() as stack:
            try:
                self.root.mkdir(mode=0o711, parents=True, exist_ok=True)
                self._refuse_to_leave_anything_behind()
                self.private.parent.mkdir(mode=0o711, parents=True, exist_ok=True)
                self.private.mkdir(mode=0o700, exist_ok=True)
                self.allocs.mkdir(parents=True, exist_ok=True)
                # A task's user must reach its own folder, and need not see the others' names.
                self.allocs.chmod(0o711)
                for directory in (self.private, self.allocs):
                    descriptor = os.open(directory, os.O_DIRECTORY)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remember(self._last_private, self.private, usual=self.root / "corelet")
                _remember(self._last_allocs, self.allocs, usual=self.root / "alloc")
            except BlockingIOError:
                raise DataDirError(
                    f"cannot use {self._setting_of(directory)}: another corelet is using it. "
                    "Stop that one, or choose another directory."
                ) from None
            except OSError as error:
                what = self._setting_of(Path(error.filename or self.root))
                raise DataDirError(
                    f"cannot use {what}: {error.strerror}. Choose one that this user can write."
                ) from error
            yield

    def _setting_of(self, path: Path) -> str:
        for name, part in (("alloc_dir", self.allocs), ("state_dir", self.private.parent)):
            is_moved = self.root not in (part, part.parent)
            if is_moved and (path.is_relative_to(part) or part.is_relative_to(path)):
                return f"{part} as {name}"
        return f"{self.root} as the data directory"

    def _refuse_to_leave_anything_behind(self) -> None:
        """A changed setting must not look like a host that has lost its jobs or their files."""
        last = _recalled(self._last_private, usual=self.root / "corelet")
        if last != self.private.resolve() and (last / self.state.name).exists():
            raise DataDirError(
                f"cannot keep the state in {self.private}: it is in {last}. Put client.state_dir "
                "back as it was, or move that folder while no task runs."
            )
        last = _recalled(self._last_allocs, usual=self.root / "alloc")
        is_changed = last != self.allocs.resolve() and self.state.exists()
        if is_changed and last.is_dir() and any(last.iterdir()):
            raise DataDirError(
                f"cannot keep the allocations' files in {self.allocs}: they are in {last}. Put "
                "client.alloc_dir back as it was, or move them while no task runs."
            )


def _recalled(link: Path, *, usual: Path) -> Path:
    return (link if link.is_symlink() else usual).resolve()


def _remember(link: Path, path: Path, *, usual: Path) -> None:
    if path == usual:
        link.unlink(missing_ok=True)
    elif link.resolve() != path.resolve():
        link.unlink(missing_ok=True)
        link.symlink_to(path)
