"""A task's own root, built by a forked child in a mount namespace that the host never sees.

Every source is cloned first, and attached only once the host's root is gone. So no link, wherever
it points, can lead a mount or a write out of the new root.
"""

import contextlib
import os
import stat
import struct
from collections.abc import Iterator

from . import linux, pause
from .protocol import Message, RefusalError

# The first four mean the same to mount(2) and to mount_setattr(2).
_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC = 1, 2, 4, 8
_INERT = _NO_SUID | _NO_DEV | _NO_EXEC
_MS_BIND, _MS_REC, _MS_PRIVATE, _MS_SLAVE = 0x1000, 0x4000, 0x40000, 0x80000
_MNT_DETACH = 2
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4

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
        raise RefusalError(f"cannot {action}: {reason}{fix and '. '}{fix}") from None


def namespaces(sandbox: Message) -> int:
    """Those that a process can enter by itself. A pid namespace takes a fork."""
    return linux.CLONE_NEWNS | (0 if sandbox["host_ipc"] else linux.CLONE_NEWIPC)


def build(sandbox: Message, mount_point: str) -> None:
    """Move this process into a new root. `mount_point` is any directory of the keeper's."""
    umask = os.umask(0o022)
    with attempting("make the task's namespaces", "The agent must run as root"):
        linux.call("unshare", namespaces(sandbox))
        linux.call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
    links, trees = _clone_binds(sandbox["binds"], {*_OWN_FOLDERS, *sandbox["writable"]})
    for name, source in sandbox["writable"].items():
        with attempting(f"mount {source} in the task", "It must be a directory, not a link"):
            trees[f"/{name}"] = _clone(linux.open_task_directory(source), _NO_SUID | _NO_DEV)
    resolv_conf = _clone_read_only(_RESOLV_CONF) if os.path.exists(_RESOLV_CONF) else None
    given = _clone_given(sandbox)

    with attempting("make the task's root"):
        _mount("tmpfs", mount_point, _NO_SUID | _NO_DEV, "mode=755")
        os.chdir(mount_point)
        _mount_kernel_folders()
        _mount_devices(host_ipc=sandbox["host_ipc"])
        for path in sandbox.get("devices", ()):
            with attempting(f"give the task the device {path}"):
                _attach(_clone(os.open(path, os.O_PATH), _READ_ONLY | _NO_SUID), f".{path}")
        linux.call("pivot_root", ".", ".")
        linux.call("umount2", ".", _MNT_DETACH)
        os.chdir("/")
        if not sandbox["host_pid"]:
            pause.install()
        for inside, destination in links.items():
            os.makedirs(os.path.dirname(inside), exist_ok=True)
            os.symlink(destination, inside)
    for inside, tree in trees.items():
        fix = "A path below another entry of chroot_env must exist in that entry"
        with attempting(f"mount {inside} in the task", fix):
            _attach(tree, inside)
    for inside, tree in given:
        fix = "Below a folder that comes from the host, such as /etc or /usr, it must exist already"
        with attempting(f"mount {inside} in the task", fix):
            _attach(tree, inside)
    with attempting("make the task's root"):
        is_dangling = os.path.islink(_RESOLV_CONF) and not os.path.exists(_RESOLV_CONF)
        if resolv_conf is not None and is_dangling:
            _attach(resolv_conf, _RESOLV_CONF)
        for folder in ("/", "/dev"):
            _restrict(_AT_FDCWD, folder, 0, _READ_ONLY)
    os.umask(umask)


def cover_host_files(files: dict[str, str]) -> None:
    """For a task with no root of its own. It goes on seeing what the host mounts."""
    with attempting("give the task its own dns or hostname", "The agent must run as root"):
        linux.call("unshare", linux.CLONE_NEWNS)
        linux.call("mount", None, "/", None, _MS_REC | _MS_SLAVE, None)
    for path, source in files.items():
        with attempting(f"give the task its own {path}", "The host must have a file of that name"):
            linux.call("mount", source, path, None, _MS_BIND, None)


def _clone_given(sandbox: Message) -> list[tuple[str, int]]:
    """The group's files for /etc and the task's volumes, parents first."""
    files = [(inside, source, True) for inside, source in sandbox["etc_files"].items()]
    trees = []
    for inside, source, is_read_only in sorted([*files, *map(tuple, sandbox["mounts"])]):
        with attempting(f"mount {source} in the task"):
            restrictions = _NO_SUID | _NO_DEV | (_READ_ONLY if is_read_only else 0)
            trees.append((inside, _clone(os.open(source, os.O_PATH), restrictions)))
    return trees


def _clone_binds(binds: dict[str, str], taken: set[str]) -> tuple[dict[str, str], dict[str, int]]:
    """Links to make and trees to attach, by their paths inside, parents first."""
    links: dict[str, str] = {}
    trees: dict[str, int] = {}
    sources = {os.path.normpath("/" + inside.lstrip("/")): host for host, inside in binds.items()}
    mirrored = [
        inside for inside, host in sources.items() if os.path.realpath(host) == host == inside
    ]
    for inside, host in sorted(sources.items()):
        if inside.split("/")[1] in {"", *taken}:
            raise RefusalError(
                f"cannot mount {host} at {inside}: the task has its own. "
                "Choose another path in chroot_env"
            )
        if not os.path.exists(host):
            continue
        real = os.path.realpath(host)
        if inside == host and any(host.startswith(f"{other}/") for other in mirrored):
            if any(f"{real}/".startswith(f"{other}/") for other in mirrored):
                continue  # It comes with its parent.
        elif inside == host != real and any(real.startswith(f"{other}/") for other in mirrored):
            if not any(inside.startswith(f"{link}/") for link in links):  # Else it comes with that.
                links[inside] = real  # As on the host, so that `/bin/../share` is found.
            continue
        with attempting(f"mount {host} in the task", "The exec driver needs Linux 5.12 or later"):
            trees[inside] = _clone_read_only(host)
    return links, trees


def _clone_read_only(path: str) -> int:
    return _clone(os.open(path, os.O_PATH), _READ_ONLY | _NO_SUID | _NO_DEV)


def _clone(source: int, restrictions: int) -> int:
    """A detached copy of the mounts at `source`, which is closed."""
    whole = _AT_EMPTY_PATH | _AT_RECURSIVE
    tree = linux.call("syscall", _OPEN_TREE, source, "", whole | _OPEN_TREE_CLONE | os.O_CLOEXEC)
    os.close(source)
    _restrict(tree, "", whole, restrictions)
    return tree


def _restrict(directory: int, path: str, flags: int, restrictions: int) -> None:
    change = struct.pack("4Q", restrictions, 0, 0, 0)
    linux.call("syscall", _MOUNT_SETATTR, directory, path, flags, change, len(change))


def _attach(tree: int, path: str) -> None:
    if stat.S_ISDIR(os.fstat(tree).st_mode):
        path = os.path.realpath(path)
        os.makedirs(path, exist_ok=True)
    elif not os.path.lexists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.mknod(path)
    linux.call("syscall", _MOVE_MOUNT, tree, "", _AT_FDCWD, path, _MOVE_MOUNT_F_EMPTY_PATH)
    os.close(tree)


def _mount(kind: str, path: str, flags: int, options: str | None = None) -> None:
    os.makedirs(path, exist_ok=True)
    linux.call("mount", kind, path, kind, flags, options)


def _mount_kernel_folders() -> None:
    _mount("proc", "proc", _INERT)
    for path in filter(os.path.exists, _HOST_SETTINGS):
        linux.call("mount", path, path, None, _MS_BIND, None)
        _restrict(_AT_FDCWD, path, 0, _READ_ONLY)
    _mount("sysfs", "sys", _INERT | _READ_ONLY)


def _mount_devices(*, host_ipc: bool) -> None:
    _mount("tmpfs", "dev", _INERT, "mode=755")
    for name in _DEVICES:
        _attach(_clone(os.open(f"/dev/{name}", os.O_PATH), _READ_ONLY | _NO_SUID), f"dev/{name}")
    for name, destination in _DEVICE_LINKS.items():
        os.symlink(destination, f"dev/{name}")
    _mount("devpts", "dev/pts", _NO_SUID | _NO_EXEC, "newinstance,ptmxmode=0666,mode=0620")
    if host_ipc:
        _attach(_clone(os.open("/dev/shm", os.O_PATH), _INERT), "dev/shm")
    else:
        _mount("tmpfs", "dev/shm", _INERT, "mode=1777,size=64m")
    _mount("mqueue", "dev/mqueue", _INERT)
