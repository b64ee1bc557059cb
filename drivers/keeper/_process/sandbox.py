"""A task's own root, built by a forked child in a mount namespace that the host never sees.

The root is the task's directory, where the task may have left links. Every source is cloned first,
and attached only once the host's root is gone, with /proc and its links to the outside last. So no
link, wherever it points, can lead a mount or a write out of the new root.
"""

import contextlib
import os
from collections.abc import Iterator

from . import init_program, linux, mounts, overlay, task_root
from .mounts import INERT, NO_DEV, NO_EXEC, NO_SUID, READ_ONLY, Trees
from .protocol import KeeperError, Message

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_HOST_SETTINGS = [
    f"proc/{name}" for name in ("acpi", "bus", "fs", "irq", "scsi", "sys", "sysrq-trigger")
]
_OWN_FOLDERS = ("proc", "sys", "dev")
_RESOLV_CONF = "/etc/resolv.conf"


@contextlib.contextmanager
def attempting(action: str, fix: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise KeeperError(f"cannot {action}: {reason}{fix and '. '}{fix}") from None


def namespaces(sandbox: Message) -> int:
    """Give the namespaces that a process can enter by itself. A pid namespace takes a fork."""
    return linux.CLONE_NEWNS | (0 if sandbox["host_ipc"] else linux.CLONE_NEWIPC)


def build(sandbox: Message, mount_point: str) -> None:
    """Move this process into a new root. `mount_point` is any directory of the keeper's."""
    umask = os.umask(0o022)
    with attempting("make the task's namespaces", "The agent must run as root"):
        linux.call("unshare", namespaces(sandbox))
        linux.call("mount", None, "/", None, mounts.MS_REC | mounts.MS_PRIVATE, None)
    with attempting("make the task's root"):
        has_init = not sandbox["host_pid"] and os.path.exists(init_program.FILE)
        init = mounts.clone_program(init_program.FILE) if has_init else None
        linux.call("mount", "tmpfs", mount_point, "tmpfs", NO_SUID | NO_DEV, "mode=755")
        os.chdir(mount_point)  # What has no source on the host is put together here.
    root = _open_task_directory(sandbox["root"])
    links, binds = _clone_binds(sandbox["binds"], {*_OWN_FOLDERS, *sandbox["writable"]}, root)
    own = [*_clone_own(sandbox), *_clone_kernel_folders(sandbox, init)]
    resolv_conf = mounts.clone_read_only(_RESOLV_CONF) if os.path.exists(_RESOLV_CONF) else None
    given = _clone_given(sandbox)

    with attempting("make the task's root"):
        proc = _clone_proc()
        os.mkdir("root")
        mounts.attach(mounts.clone(root, NO_SUID | NO_DEV), "root")
        os.chdir("root")
        linux.call("pivot_root", ".", ".")
        linux.call("umount2", ".", mounts.MNT_DETACH)
        os.chdir("/")
        task_root.prepare([*binds, *own, *given, ("/proc", proc)], links)
    _attach_all(binds, "A path below another entry of chroot_env must exist in that entry")
    _attach_all(own, "")
    fix = "Below a folder that comes from the host, such as /etc or /usr, it must exist already"
    _attach_all(given, fix)
    with attempting("make the task's root"):
        is_dangling = os.path.islink(_RESOLV_CONF) and not os.path.exists(_RESOLV_CONF)
        if resolv_conf is not None and is_dangling:
            mounts.attach(resolv_conf, _RESOLV_CONF)
        mounts.make_read_only("/dev")
        mounts.attach(proc, "/proc")
    os.umask(umask)


def cover_host_files(files: dict[str, str]) -> None:
    """Mount files over the host's for a task with no root of its own, and for no other."""
    with attempting("give the task its own dns or hostname", "The agent must run as root"):
        linux.call("unshare", linux.CLONE_NEWNS)
        linux.call("mount", None, "/", None, mounts.MS_REC | mounts.MS_SLAVE, None)
    for path, source in files.items():
        with attempting(f"give the task its own {path}", "The host must have a file of that name"):
            linux.call("mount", source, path, None, mounts.MS_BIND, None)


def _attach_all(trees: Trees, fix: str) -> None:
    for inside, tree in trees:
        with attempting(f"mount {inside} in the task", fix):
            mounts.attach(tree, inside)


def _open_task_directory(path: str) -> int:
    with attempting(f"mount {path} in the task", "It must be a directory, not a link"):
        return linux.open_task_directory(path)


def _clone_own(sandbox: Message) -> Trees:
    """The task's directories. As mount points they cannot be renamed, even by root."""
    trees = [
        (f"/{name}", mounts.clone(_open_task_directory(source), NO_SUID | NO_DEV))
        for name, source in sandbox["writable"].items()
    ]
    logs = _open_task_directory(f"{sandbox['writable']['alloc']}/logs")
    return [*trees, ("/alloc/logs", mounts.clone_read_only(logs))]


def _clone_given(sandbox: Message) -> Trees:
    """The group's files for /etc and the task's volumes, parents first."""
    files = [(inside, source, True) for inside, source in sandbox["etc_files"].items()]
    trees = []
    for inside, source, is_read_only in sorted([*files, *map(tuple, sandbox["mounts"])]):
        with attempting(f"mount {source} in the task"):
            restrictions = NO_SUID | NO_DEV | (READ_ONLY if is_read_only else 0)
            trees.append((inside, mounts.clone(source, restrictions)))
    return trees


def _clone_binds(binds: dict[str, str], taken: set[str], root: int) -> tuple[dict[str, str], Trees]:
    """Links to make and trees to attach, by their paths inside, parents first."""
    links: dict[str, str] = {}
    trees: Trees = []
    overlays = overlay.Overlays(root)
    sources = {os.path.normpath("/" + inside.lstrip("/")): host for host, inside in binds.items()}
    reals = {host: _real_path(host) for host in sources.values()}
    mirrored = [inside for inside, host in sources.items() if reals[host] == host == inside]
    for inside, host in sorted(sources.items()):
        if inside.split("/")[1] in {"", *taken}:
            raise KeeperError(
                f"cannot mount {host} at {inside}: the task has its own. "
                "Choose another path in chroot_env"
            )
        if (real := reals[host]) is None:
            continue
        if overlay.has_own_files(root, inside) and os.path.isdir(host):
            fix = "Put them in local/ instead"
            with attempting(f"add the task's own files to the host's {inside}", fix):
                trees += overlays.merge(host, inside)
            continue
        if inside == host and mounts.is_below(host, mirrored):
            if mounts.is_below(f"{real}/", mirrored):
                continue  # It comes with its parent.
        elif inside == host != real and mounts.is_below(real, mirrored):
            if not mounts.is_below(inside, links):  # Else it comes with that.
                links[inside] = real  # As on the host, so that `/bin/../share` is found.
            continue
        with attempting(f"mount {host} in the task", "The exec driver needs Linux 5.12 or later"):
            trees.append((inside, mounts.clone_read_only(host)))
    return links, trees


def _real_path(path: str) -> str | None:
    """The kernel's own answer, or None if nothing is there."""
    try:
        with linux.closing(os.open(path, os.O_PATH)) as fd:
            return os.readlink(f"/proc/self/fd/{fd}")
    except (OSError, ValueError):
        return None


def _clone_proc() -> int:
    mounts.mount("proc", "proc", INERT)
    for path in filter(os.path.exists, _HOST_SETTINGS):
        linux.call("mount", path, path, None, mounts.MS_BIND, None)
        mounts.make_read_only(path)
    return mounts.clone("proc")


def _clone_kernel_folders(sandbox: Message, init: int | None) -> Trees:
    with attempting("make the task's root"):
        mounts.mount("sysfs", "sys", INERT | READ_ONLY)
        _mount_devices(sandbox)
        if init is not None:
            os.mknod(f".{init_program.PATH}")
            mounts.attach(init, f".{init_program.PATH}")
        trees = [("/sys", mounts.clone("sys")), ("/dev", mounts.clone("dev"))]
    for path in sandbox["devices"]:
        with attempting(f"give the task the device {path}"):
            trees.append((path, mounts.clone(path, READ_ONLY | NO_SUID)))
    return trees


def _mount_devices(sandbox: Message) -> None:
    mounts.mount("tmpfs", "dev", INERT, "mode=755")
    for name in _DEVICES:
        os.mknod(f"dev/{name}")
        mounts.attach(mounts.clone(f"/dev/{name}", READ_ONLY | NO_SUID), f"dev/{name}")
    for name, destination in _DEVICE_LINKS.items():
        os.symlink(destination, f"dev/{name}")
    mounts.mount("devpts", "dev/pts", NO_SUID | NO_EXEC, "newinstance,ptmxmode=0666,mode=0620")
    if sandbox["host_ipc"]:
        mounts.attach(mounts.clone("/dev/shm", INERT), "dev/shm")
    else:
        mounts.mount("tmpfs", "dev/shm", INERT, f"mode=1777,size={sandbox['shm_bytes'] or '64m'}")
    if size := sandbox["huge_page_size"].removesuffix("B"):
        mounts.mount("hugetlbfs", "dev/hugepages", INERT, f"mode=1777,pagesize={size}")
    mounts.mount("mqueue", "dev/mqueue", INERT)
