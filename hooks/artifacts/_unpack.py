"""Unpacks an archive into a private, empty folder. It blocks, in one of trio's threads.

Links are made last, so nothing is ever written through one.
"""

import bz2
import gzip
import io
import lzma
import math
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import attrs
import trio

from corelet.hooks.artifacts._settings import MAX_DEPTH, ArtifactSettings, FetchError, over_limit
from corelet.model import ARCHIVES, quote

_CHUNK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 1 << 20  # Of all that tar says about one entry.
_MAX_PATH_BYTES = 4096
_OPENERS: dict[str, Callable[..., Any]] = {
    "": open,
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error)


def unpack(archive: Path, kind: str, root: Path, *, name: str, settings: ArtifactSettings) -> None:
    """Unpack into `root`. A single compressed file has no name of its own, and gets `name`."""
    container, compression = ARCHIVES[kind]
    tree = _Tree(root, settings)
    try:
        with _OPENERS[compression](archive, "rb") as file:
            if container == "zip":
                _read_zip(_SmallIndex(file, settings.max_files), tree)
            elif container == "tar":
                _read_tar(file, tree)
            else:
                tree.add_file(name, file, 0o644)
    # zipfile raises RuntimeError for a password, and for a method that it lacks.
    except (*_DAMAGE, EOFError, RuntimeError, ValueError) as error:
        raise FetchError(
            f"it is not a sound {kind} file ({str(error)[:100]}). "
            'To keep it as it is, set the option archive = "false"'
        ) from None
    tree.make_links()


@attrs.define
class _Tree:
    _root: Path
    _settings: ArtifactSettings
    _entries: int = 0
    _bytes: int = 0
    _links: dict[Path, str] = attrs.Factory(dict)

    def add_folder(self, name: str, mode: int) -> None:
        path = self._admit(name)
        path.mkdir(exist_ok=True)
        path.chmod(mode & 0o777 | 0o700)

    def add_file(
        self, name: str, content: IO[bytes], mode: int, mtime: float | None = None
    ) -> None:
        path = self._admit(name)
        path.unlink(missing_ok=True)
        with path.open("xb") as file:
            while chunk := content.read(_CHUNK_BYTES):
                self._spend(len(chunk))
                file.write(chunk)
        path.chmod(mode & 0o777 | 0o400)
        if mtime is not None and 0 < mtime < 2**33:
            os.utime(path, (mtime, mtime))

    def add_hard_link(self, name: str, original: str) -> None:
        path, source = self._admit(name), self._locate(original)
        if not source.is_file():
            raise FetchError(f"its entry {quote(name)} is a hard link to no file before it")
        self._spend(source.stat().st_size)
        if path != source:
            path.unlink(missing_ok=True)
            path.hardlink_to(source)

    def add_link(self, name: str, target: str) -> None:
        if not target or "\0" in target or len(target) >= _MAX_PATH_BYTES:
            raise FetchError(f"its entry {quote(name)} is a link to no valid path")
        self._links[self._admit(name)] = target

    def make_links(self) -> None:
        for path, target in self._links.items():
            if os.path.lexists(path):
                name = str(path.relative_to(self._root))
                raise FetchError(f"its entry {quote(name)} is both a link and a file or folder")
            path.symlink_to(target)

    def _admit(self, name: str) -> Path:
        """Count an entry against the limit and make its parents, each of which counts too."""
        path = self._locate(name)
        missing = [parent for parent in path.parents if not parent.exists()]
        self._entries += 1 + len(missing)
        if 0 < (most := self._settings.max_files) < self._entries:
            raise over_limit(f"it has over {most} entries", "decompression_file_count_limit")
        self._spend(0)
        for parent in reversed(missing):
            parent.mkdir()
            parent.chmod(0o755)
        return path

    def _locate(self, name: str) -> Path:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise FetchError(f"its entry {quote(name)} has .. in its name, and could lead anywhere")
        if len(parts) > MAX_DEPTH:
            raise FetchError(f"its entry {quote(name)} is over {MAX_DEPTH} folders deep")
        return self._root.joinpath(*parts)

    def _spend(self, count: int) -> None:
        trio.from_thread.check_cancelled()
        self._bytes += count
        if 0 < (most := self._settings.max_bytes) < self._bytes:
            raise over_limit(f"it unpacks to over {most} bytes", "decompression_size_limit")


class _SmallHeaders(io.BufferedReader):
    """tarfile keeps a header whole, however large, whether it reads it at once or in pieces."""

    room: float = _MAX_HEADER_BYTES  # For the reads until the next entry is given.

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self.room:
            raise tarfile.ReadError("a header is too large")
        self.room -= size
        trio.from_thread.check_cancelled()
        return super().read(size)


class _SmallIndex(io.BufferedReader):
    """zipfile reads the whole list of entries into memory before any can be counted."""

    def __init__(self, file: Any, max_files: int) -> None:
        super().__init__(file)
        self._max_files = max_files

    def read(self, size: int | None = -1) -> bytes:
        if self._max_files and (size or 0) > _CHUNK_BYTES + self._max_files * _MAX_PATH_BYTES:
            what = f"its list of entries is too long for {self._max_files} of them"
            raise over_limit(what, "decompression_file_count_limit")
        return super().read(size)


def _read_tar(file: Any, tree: _Tree) -> None:
    with tarfile.open(fileobj=(reader := _SmallHeaders(file)), mode="r:") as archive:
        for entry in archive:
            reader.room = math.inf
            if entry.isdir():
                tree.add_folder(entry.name, entry.mode)
            elif entry.issym():
                tree.add_link(entry.name, entry.linkname)
            elif entry.islnk():
                tree.add_hard_link(entry.name, entry.linkname)
            elif entry.isreg() and (content := archive.extractfile(entry)):
                tree.add_file(entry.name, content, entry.mode, entry.mtime)
            else:
                raise FetchError(f"its entry {quote(entry.name)} is a device or a FIFO")
            reader.room = _MAX_HEADER_BYTES


def _read_zip(file: IO[bytes], tree: _Tree) -> None:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            mode = entry.external_attr >> 16  # Zero from Windows.
            if entry.is_dir():
                tree.add_folder(entry.filename, mode & 0o777 or 0o755)
                continue
            # For the others, zipfile puts no bound on the memory that one read may take.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile("it uses a method other than deflate")
            with archive.open(entry) as content:
                if stat.S_ISLNK(mode):
                    tree.add_link(entry.filename, os.fsdecode(content.read(_MAX_PATH_BYTES)))
                else:
                    tree.add_file(entry.filename, content, mode & 0o777 or 0o644)
