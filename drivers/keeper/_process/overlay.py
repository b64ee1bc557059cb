"""Shows a task its own files, such as `etc/app.conf`, in a folder that comes from the host.

An overlay adds empty places to the host's folder, and each file is mounted on its place. The task's
folder is not itself a layer: its modes would open up the host's closed folders of the same names.
"""

import contextlib
import errno
import itertools
import os
import re
import stat
from collections.abc import Iterator

from . import mounts
from .mounts import Trees

MAX_ENTRIES = 1000

_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW
_ACL = "system.posix_acl_access"


def has_own_files(root: int, inside: str) -> bool:
    if not os.access(inside.lstrip("/"), os.F_OK, dir_fd=root):
        return False
    try:
        with _opened(root, inside) as folder, os.scandir(folder) as entries:
            return next(entries, None) is not None
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextlib.contextmanager
def _opened(root: int, inside: str) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        folder = root
        for name in inside.strip("/").split("/"):
            folder = os.open(name, _FOLDER, dir_fd=folder)
            stack.callback(os.close, folder)
        yield folder


class Overlays:
    """Makes overlays in the current directory, which is a tmpfs of the caller's."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._layers = itertools.count()
        self._entries = itertools.count(1)

    def merge(self, host: str, inside: str) -> Trees:
        """Read-only trees of the host's folder with the task's files on top, parents first."""
        host, layer = os.path.realpath(host), f"layer.{next(self._layers)}"
        below = _mounted_below(host)  # An overlay leaves these out.
        on_top = list(self._add_places(layer, host, inside, below))
        lower = os.open(host, os.O_DIRECTORY)
        options = f"lowerdir={layer}:/proc/self/fd/{lower}"
        mounts.mount("overlay", f"{layer}.merged", mounts.READ_ONLY, options)
        os.close(lower)
        kept = [(inside + path[len(host) :], mounts.clone_read_only(path)) for path in below]
        return [(inside, mounts.clone_read_only(f"{layer}.merged")), *kept, *on_top]

    def _add_places(
        self, layer: str, host: str, inside: str, below: set[str]
    ) -> Iterator[tuple[str, int]]:
        """Add places as deep as the host's folders go, and drop what they cover from `below`."""
        _make_like(layer, host)
        with _opened(self._root, inside) as folder, os.scandir(folder) as entries:
            for name in (entry.name for entry in entries):
                if next(self._entries) > MAX_ENTRIES:
                    raise OSError(errno.E2BIG, f"there are over {MAX_ENTRIES}")
                place, hosts, path = f"{layer}/{name}", f"{host}/{name}", f"{inside}/{name}"
                own = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
                facts = os.fstat(own)
                is_folder = stat.S_ISDIR(facts.st_mode)
                if facts.st_mode == mounts.MOUNT_POINT_MODE:
                    pass  # Left by an earlier run, under another chroot_env.
                elif is_folder and os.path.isdir(hosts) and not os.path.islink(hosts):
                    if hosts in below:
                        below.remove(hosts)
                        yield from self.merge(hosts, path)
                    else:
                        yield from self._add_places(place, hosts, path, below)
                else:
                    below -= {other for other in below if f"{other}/".startswith(f"{hosts}/")}
                    if stat.S_ISLNK(facts.st_mode):
                        os.symlink(os.readlink("", dir_fd=own), place)
                    else:
                        (os.mkdir if is_folder else os.mknod)(place)
                        yield path, mounts.clone_read_only(os.dup(own))
                os.close(own)


def _make_like(path: str, host: str) -> None:
    """Make a folder with the host's owner and modes, since an overlay takes its top layer's."""
    facts = os.stat(host)
    os.mkdir(path)
    os.chown(path, facts.st_uid, facts.st_gid)
    os.chmod(path, stat.S_IMODE(facts.st_mode))
    with contextlib.suppress(OSError):
        os.setxattr(path, _ACL, os.getxattr(host, _ACL))


def _mounted_below(folder: str) -> set[str]:
    """The topmost mount points in `folder`."""
    with open("/proc/self/mountinfo", "rb") as file:
        written = [line.split(b" ")[4] for line in file]
    paths = [
        re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), raw) for raw in written
    ]
    below = {path for path in map(os.fsdecode, paths) if path.startswith(f"{folder}/")}
    return {path for path in below if os.path.exists(path) and not mounts.is_below(path, below)}
