"""The task's directory as its root. A job or an earlier run may have left anything there."""

import os
import stat
from collections.abc import Mapping

from . import mounts

_MAX_NAME_BYTES = 200


def prepare(trees: mounts.Trees, links: Mapping[str, str]) -> None:
    """Make the mount points and the links, in the new root and before anything is attached."""
    is_folder = {os.path.normpath(inside): mounts.is_folder(tree) for inside, tree in trees}
    paths = {*is_folder, *links}
    for path in sorted(paths):
        if mounts.is_below(path, paths):
            continue  # It lies in another mount.
        names = path.split("/")
        for depth in range(2, len(names)):
            _make_folder("/".join(names[:depth]))
        if path not in is_folder:
            _make_link(path, links[path])
        elif is_folder[path]:
            _make_folder(path)
        elif not _keep_if(path, stat.S_IFREG):
            os.mknod(path, mounts.MOUNT_POINT_MODE)


def _make_folder(path: str) -> None:
    if not _keep_if(path, stat.S_IFDIR):
        os.mkdir(path)


def _make_link(path: str, destination: str) -> None:
    # Only one of our own: in a sticky folder the kernel may not follow another user's.
    is_there = os.path.islink(path) and os.readlink(path) == destination
    if not (is_there and os.lstat(path).st_uid == os.geteuid()):
        _keep_if(path, None)
        os.symlink(destination, path)


def _keep_if(path: str, kind: int | None) -> bool:
    """Whether `path` is of that kind. If not it is made free, and no data is lost."""
    try:
        found = stat.S_IFMT(os.lstat(path).st_mode)
    except FileNotFoundError:
        return False
    if found == kind:
        return True
    if found == stat.S_IFLNK:
        os.unlink(path)
    elif found == stat.S_IFDIR and not os.listdir(path):
        os.rmdir(path)
    else:
        folder, name = os.path.split(os.fsencode(path))
        aside = b"%b.moved-%b" % (name[:_MAX_NAME_BYTES], os.urandom(4).hex().encode())
        os.rename(path, os.path.join(folder, aside))
    return False
