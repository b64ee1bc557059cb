"""A sticky disk as the tar stream that Nomad's clients exchange. It blocks.

No link is followed on either side. Files, folders and symbolic links are copied, with their owners,
modes and times. A sender that fails ends the stream with a file of a special name that says why.
"""

import contextlib
import errno
import os
import shutil
import stat
import tarfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

from corelet.hooks._libc import call_libc
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.hooks.storage._sticky_disk import disk_folders
from corelet.hooks.storage._trees import remove_tree
from corelet.model import Allocation, quote

MAX_DEPTH = 200  # Of folders.
SPARE_BYTES = 64 << 20  # Left free on the receiver's file system, for the agent's own state.
_CHUNK_BYTES = 256 << 10
_BLOCK_BYTES = tarfile.BLOCKSIZE
_MAX_ERROR_BYTES = 1000


def pack(directory: Path, alloc: Allocation) -> Generator[bytes, None, None]:
    """Give the archive of an allocation's disk, in chunks."""
    buffer = bytearray()
    try:
        for parent, name in disk_folders(alloc.group):
            with contextlib.suppress(FileNotFoundError), Beneath(directory).find(parent) as folder:
                for data in _entry(folder, name, f"{parent}/{name}"):
                    buffer += data
                    if len(buffer) >= _CHUNK_BYTES:
                        yield bytes(buffer)
                        buffer.clear()
    except OSError as error:
        text = why_refused(error).encode(errors="replace")
        info = tarfile.TarInfo(_error_name(alloc.id))
        info.size = len(text)
        buffer += info.tobuf() + text + bytes(-len(text) % _BLOCK_BYTES)
    yield bytes(buffer) + bytes(2 * _BLOCK_BYTES)


def _entry(parent: int, name: str, path: str) -> Iterator[bytes]:
    with contextlib.ExitStack() as stack:

        def opened(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        try:
            found = opened(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent))
        except FileNotFoundError:
            return
        status, info = os.fstat(found), tarfile.TarInfo(path)
        info.mode, info.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        info.uid, info.gid = status.st_uid, status.st_gid
        if stat.S_ISLNK(status.st_mode):
            info.type, info.linkname = tarfile.SYMTYPE, os.readlink("", dir_fd=found)
            yield info.tobuf(tarfile.GNU_FORMAT)
        elif stat.S_ISDIR(status.st_mode):
            if path.count("/") > MAX_DEPTH:
                raise OSError(errno.ELOOP, f"its folders are nested over {MAX_DEPTH} deep")
            info.type = tarfile.DIRTYPE
            yield info.tobuf(tarfile.GNU_FORMAT)
            for inner in sorted(os.listdir(f"/proc/self/fd/{found}")):
                yield from _entry(found, inner, f"{path}/{inner}")
        elif stat.S_ISREG(status.st_mode):
            file = opened(os.open(f"/proc/self/fd/{found}", os.O_RDONLY | os.O_NONBLOCK))
            info.size = status.st_size
            yield info.tobuf(tarfile.GNU_FORMAT)
            yield from _content(file, info.size, path)


def _content(file: int, size: int, path: str) -> Iterator[bytes]:
    """Give exactly `size` bytes and their padding, even before an error, as the header promised."""
    failure = None
    for offset in range(0, size, _CHUNK_BYTES):
        wanted, data = min(_CHUNK_BYTES, size - offset), b""
        try:
            if not failure and len(data := os.pread(file, wanted, offset)) < wanted:
                raise OSError(errno.EAGAIN, f"{quote(path)} shrank while it was read")
        except OSError as error:
            failure = error
        yield data.ljust(wanted, b"\0")
    yield bytes(-size % _BLOCK_BYTES)
    if failure:
        raise failure


def unpack(stream: IO[bytes], target: Path, alloc: Allocation) -> None:
    """Write what `alloc` takes over from its predecessor's archive, durably, or raise `OSError`."""
    folders, root = disk_folders(alloc.group), Beneath(target)
    remove_tree(target)  # An earlier try may have been cut short.
    target.mkdir(mode=0o700)
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK_BYTES) as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                content = archive.extractfile(info) if info.isreg() else None
                if content and info.name == _error_name(alloc.previous_id):
                    why = content.read(_MAX_ERROR_BYTES).decode(errors="replace")
                    raise OSError(errno.EIO, f"its node cannot read them: {why}")
                names = info.name.split("/")
                if ".." in names:
                    raise OSError(errno.EINVAL, f"the archive names {quote(info.name)}, outside it")
                if tuple(names[:2]) in folders:  # The update may have removed a task.
                    with root.parent_of(info.name) as (parent, name):
                        _create(info, content, parent, name)
    except (tarfile.TarError, OverflowError, ValueError) as error:
        raise OSError(errno.EINVAL, f"the archive is damaged: {error}") from None
    folder = os.open(target, os.O_DIRECTORY)
    try:
        call_libc("syncfs", folder)
    finally:
        os.close(folder)


def _create(info: tarfile.TarInfo, content: IO[bytes] | None, parent: int, name: str) -> None:
    is_root = os.geteuid() == 0
    owner = (info.uid, info.gid) if is_root else (-1, -1)
    if info.issym():
        os.symlink(info.linkname, name, dir_fd=parent)
        os.chown(name, *owner, dir_fd=parent, follow_symlinks=False)
        return
    if info.isdir():
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
        flags, mode = os.O_DIRECTORY, info.mode & 0o3777 | (0 if is_root else stat.S_IRWXU)
    elif content:
        room = os.statvfs(parent)
        if info.size > room.f_bavail * room.f_frsize - SPARE_BYTES:
            raise OSError(errno.ENOSPC, "this node has no room for them")
        # Another node must not be able to plant a set-user-id program here.
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, info.mode & 0o777
    else:
        return
    made = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=parent)
    try:
        if content:
            with open(made, "wb", closefd=False) as file:
                shutil.copyfileobj(content, file, _CHUNK_BYTES)
        os.fchown(made, *owner)
        os.fchmod(made, mode)
        os.utime(made, (info.mtime, info.mtime))
    finally:
        os.close(made)


def _error_name(alloc_id: str) -> str:
    return f"NOMAD-{alloc_id}-ERROR.txt"
