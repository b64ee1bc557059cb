"""Fetches each of a task's artifacts, once for all its runs."""

import contextlib
import functools
import importlib
import math
import posixpath
import pwd
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs
import trio

from corelet.concurrency import Backoff
from corelet.hooks._interface import AllocHook, AllocSetup, HookError, TaskHook, TaskSetup
from corelet.hooks.artifacts._git import Git
from corelet.hooks.artifacts._install import (
    FileOwner,
    find_subdirectory,
    install_file,
    install_tree,
    only_file,
)
from corelet.hooks.artifacts._settings import ArtifactSettings, FetchError, over_limit
from corelet.hooks.environment._hook import Environment
from corelet.hooks.environment._interpolation import Interpolator
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.hooks.storage._task_paths import PathError, files_of, resolve_destination
from corelet.hooks.storage._trees import remove_tree
from corelet.hooks.templates._hook import Templates
from corelet.model import (
    Artifact,
    EventType,
    GitSource,
    HttpSource,
    SourceError,
    parse_source,
    quote,
    redacted,
    why_not_headers,
)

_BACKOFF = Backoff(first_s=1)
_MAX_TRIES = 3  # After these, the restart policy decides.
_FIRST_PROGRESS_S = 10  # Then ever more rarely, as a task keeps only ten events.
_MAX_THREADS = 4


@attrs.frozen
class ArtifactStore(AllocHook):
    """Owns the folder that holds unfinished downloads, and a marker file for each finished one."""

    directory: Path

    async def postrun(self, setup: AllocSetup) -> None:
        if any(task.artifacts for task in setup.alloc.group.tasks):
            await trio.to_thread.run_sync(remove_tree, self.directory / setup.alloc.id)


@attrs.frozen(kw_only=True)
class _Download:
    """An artifact with `${...}` filled in."""

    source: HttpSource | GitSource
    headers: Mapping[str, str] = attrs.field(repr=False)
    insecure: bool
    is_file: bool
    into: Beneath
    path: str
    owner: FileOwner


class Artifacts(TaskHook):
    """Downloads a task's artifacts into its directory."""

    comes_after = (Environment,)
    comes_before = (Templates,)  # A template's source may be an artifact.

    def __init__(
        self, settings: ArtifactSettings, store: ArtifactStore, host_env: Mapping[str, str]
    ) -> None:
        self._settings, self._store, self._host_env = settings, store, host_env
        self._git = Git(settings, host_env)
        self.pids = self._git.pids  # To be kept off reserved cpus, as the agent is.
        self._threads = trio.CapacityLimiter(_MAX_THREADS)

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        home = self._store.directory / setup.parent.alloc.id / setup.task.name
        is_announced = False
        for index, artifact in enumerate(setup.task.artifacts):
            # Shown as the job has it, so that no variable's value appears in an event.
            shown = repr(redacted(artifact.getter_source))
            try:
                download, marker = await trio.to_thread.run_sync(
                    _prepare, artifact, setup, home / str(index)
                )
                if await trio.Path(marker).exists():
                    continue
                if not is_announced:
                    setup.emit(EventType.DOWNLOADING_ARTIFACTS, "Client is downloading artifacts")
                    is_announced = True
                await self._fetch_with_retries(
                    download, home, functools.partial(_report, setup, shown)
                )
                await trio.Path(marker).touch()
            except (FetchError, SourceError, OSError) as error:
                why = why_refused(error) if isinstance(error, OSError) else error
                raise HookError(
                    f"cannot fetch the artifact {shown}: {why}",
                    event=EventType.ARTIFACT_FAILED,
                    recoverable=not isinstance(error, SourceError),
                ) from None
        return setup

    async def _fetch_with_retries(
        self, download: _Download, home: Path, report: Callable[[str], None]
    ) -> None:
        async for tries in _BACKOFF.tries():
            try:
                await self._fetch(download, home, report)
                break
            except FetchError as error:
                if not error.is_transient or tries == _MAX_TRIES:
                    raise
                report(f"{error}; trying again in {_BACKOFF.delay_s(tries):g}s")

    async def _fetch(self, download: _Download, home: Path, report: Callable[[str], None]) -> None:
        limit_s, setting = self._settings.http_timeout_s, "http_read_timeout"
        if isinstance(download.source, GitSource):
            limit_s, setting = self._settings.git_timeout_s, "git_timeout"
        work = await trio.to_thread.run_sync(_fresh_folder, home, limiter=self._threads)
        try:
            with trio.move_on_after(limit_s or math.inf):
                await self._receive(download, fetched := work / "fetched", report)
                await trio.to_thread.run_sync(
                    self._install, download, fetched, limiter=self._threads
                )
                return
            raise over_limit(f"it took over {limit_s:g}s", setting)
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(remove_tree, work)

    async def _receive(
        self, download: _Download, target: Path, report: Callable[[str], None]
    ) -> None:
        if isinstance(download.source, GitSource):
            await self._git.clone(
                download.source, target, headers=download.headers, insecure=download.insecure
            )
            return
        # httpx takes 5 MB, and a tenth of a second that the event loop cannot spare.
        await trio.to_thread.run_sync(importlib.import_module, f"{__package__}._http")
        from corelet.hooks.artifacts._http import download_over_http

        began, due_s = trio.current_time(), float(_FIRST_PROGRESS_S)

        def on_progress(count: int, total: int) -> None:
            nonlocal due_s
            if (taken_s := trio.current_time() - began) >= due_s:
                due_s = taken_s * 3
                report(
                    f"{count / 1e6:.1f} MB " + (f"of {total / 1e6:.1f} MB" if total else "so far")
                )

        await download_over_http(
            download.source,
            target,
            headers=download.headers,
            insecure=download.insecure,
            host_env=self._host_env,
            max_bytes=self._settings.http_max_bytes,
            on_progress=on_progress,
        )

    def _install(self, download: _Download, fetched: Path) -> None:
        source, root = download.source, fetched
        if isinstance(source, HttpSource):
            root = fetched.with_name("unpacked")
            root.mkdir()
            name = "file" if download.is_file else source.name
            if source.archive:
                from corelet.hooks.artifacts._unpack import unpack  # Late, and here in a thread.

                name = name.removesuffix(f".{source.archive}")
                unpack(fetched, source.archive, root, name=name, settings=self._settings)
            else:
                fetched.rename(root / name).chmod(0o644)
        root = find_subdirectory(root, source.subdirectory)
        if download.is_file:
            install_file(only_file(root), download.into, download.path, download.owner)
        else:  # What came over HTTP has been measured already.
            max_bytes = self._settings.max_bytes if isinstance(source, GitSource) else 0
            install_tree(root, download.into, download.path, download.owner, max_bytes=max_bytes)


def _report(setup: TaskSetup, shown: str, message: str) -> None:
    setup.emit(EventType.DOWNLOADING_ARTIFACTS, f"Downloading {shown}: {message}")


def destination_of(
    artifact: Artifact, task: str, variables: Mapping[str, str], *, is_chroot: bool
) -> str:
    """Give the artifact's path from the allocation's directory."""
    written, source = artifact.relative_dest, artifact.getter_source
    if written == f"local/{posixpath.basename(source)}":  # The default of mode = "file".
        written = f"local/{posixpath.basename(source.partition('?')[0])}"
    try:
        return resolve_destination(written, task, variables, is_chroot=is_chroot)
    except PathError as error:
        raise FetchError(f"for its destination, {error}") from None


def _prepare(artifact: Artifact, setup: TaskSetup, marker: Path) -> tuple[_Download, Path]:
    """Fill in an artifact, and give the marker file that says it has been fetched. Blocks."""
    fill = functools.partial(Interpolator().leniently, values=setup.variables)
    options = {name: fill(value) for name, value in artifact.getter_options.items()}
    headers = {name: fill(value).strip() for name, value in artifact.getter_headers.items()}
    source = parse_source(fill(artifact.getter_source), options, artifact.getter_mode)
    if why := why_not_headers(headers):
        raise SourceError(why)
    is_chroot = setup.capabilities.filesystem == "chroot"
    path = destination_of(artifact, setup.task.name, setup.variables, is_chroot=is_chroot)
    if path.split("/")[1:2] == ["secrets"]:  # A reboot empties it.
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        marker = marker.with_suffix(f".{boot_id}")
    user = fill(setup.task.user) or ("nobody" if is_chroot else "")
    is_nameless = isinstance(source, HttpSource) and not (source.name or source.archive)
    download = _Download(
        source=source,
        headers=headers,
        insecure=artifact.getter_insecure,
        is_file=artifact.getter_mode == "file" or is_nameless,
        into=files_of(setup.parent, setup.task.name, is_writing=True),
        path=path,
        owner=_owner(user) if artifact.chown and user else (-1, -1),
    )
    return download, marker


def _owner(user: str) -> FileOwner:
    if match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", user):
        return int(match[1]), int(match[2] or -1)
    with contextlib.suppress(KeyError):
        entry = pwd.getpwnam(user)
        return entry.pw_uid, entry.pw_gid
    raise SourceError(f"chown needs the user {quote(user)}, whom this host lacks; give a number")


def _fresh_folder(home: Path) -> Path:
    home.mkdir(parents=True, exist_ok=True)
    for stale in home.glob("work*"):  # Left by an agent that was killed.
        remove_tree(stale)
    return Path(tempfile.mkdtemp(prefix="work", dir=home))
