"""System calls that Python 3.11 lacks, and facts about processes."""

import contextlib
import ctypes
import fcntl
import functools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

CLONE_NEWNS = 0x00020000
CLONE_NEWIPC = 0x08000000
CLONE_NEWPID = 0x20000000

ADDR_NO_RANDOMIZE = 0x0040000

PR_SET_DUMPABLE = 4
PR_SET_KEEPCAPS = 8
_PR_SET_NAME = 15
PR_CAPBSET_READ = 23
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
PR_CAP_AMBIENT = 47

# In the order of their numbers.
CAPABILITIES = (
    *("chown", "dac_override", "dac_read_search", "fowner", "fsetid", "kill", "setgid", "setuid"),
    *("setpcap", "linux_immutable", "net_bind_service", "net_broadcast", "net_admin", "net_raw"),
    *("ipc_lock", "ipc_owner", "sys_module", "sys_rawio", "sys_chroot", "sys_ptrace", "sys_pacct"),
    *("sys_admin", "sys_boot", "sys_nice", "sys_resource", "sys_time", "sys_tty_config", "mknod"),
    *("lease", "audit_write", "audit_control", "setfcap", "mac_override", "mac_admin", "syslog"),
    *("wake_alarm", "block_suspend", "audit_read", "perfmon", "bpf", "checkpoint_restore"),
)

# Builds for old systems, such as conda's, lack these in `os` and `signal`, whatever their version.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = struct.Struct("Q52xi")  # The mask, and the wait status.

_libc = ctypes.CDLL(None, use_errno=True)
# Found here once, and not by each forked child.
_FUNCTIONS = {
    name: getattr(_libc, name)
    for name in (
        *("capset", "memfd_create", "mount", "personality", "pivot_root", "prctl"),
        *("sched_setaffinity", "setns", "syscall", "tee", "umount2", "unlockpt", "unshare"),
    )
}
_FUNCTIONS["prctl"].argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    return _checked(_FUNCTIONS[function](*map(_to_c, arguments)))


def _to_c(value: int | str | bytes | None) -> object:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return os.fsencode(value) if isinstance(value, str) else value


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def pidfd_open(pid: int) -> int:
    return call("syscall", _SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    call("syscall", _SYS_PIDFD_SEND_SIGNAL, pidfd, number, None, 0)


def memfd_create(name: str) -> int:
    return call("memfd_create", name, _MFD_CLOEXEC)


def prctl(option: int, first: int, second: int = 0) -> int:
    return _checked(_FUNCTIONS["prctl"](option, first, second, 0, 0))


def set_process_name(name: str) -> None:
    text = ctypes.create_string_buffer(name.encode())
    prctl(_PR_SET_NAME, ctypes.addressof(text))


def _read_proc(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


class ProcessFacts(NamedTuple):
    parent: int
    start_ticks: int


def process_facts(pid: int) -> ProcessFacts | None:
    """Read them, unless the process has been reaped or /proc hides it as another user's."""
    try:
        fields = _read_proc(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return ProcessFacts(int(fields[1]), int(fields[19]))


def process_name(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        return file.read().strip()
    return ""


def effective_uid(pid: int) -> int:
    with open(f"/proc/{pid}/status", "rb") as file:
        return int(file.read().partition(b"\nUid:")[2].split()[1])


def descriptor_table_size() -> int:
    """Give a number above every open descriptor. Listing them would slow with each task."""
    return int(_read_proc("/proc/self/status").partition(b"\nFDSize:")[2].split(None, 1)[0])


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def reaped_status(pidfd: int) -> int | None:
    """The wait status of a process that another has reaped. Only Linux 6.15 and later keep it."""
    try:
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    mask, status = _PIDFD_INFO.unpack(answer)
    return int(status) if mask & _PIDFD_INFO_EXIT else None


def open_terminal() -> tuple[int, int]:
    """Open both ends of a terminal, without `openpty`, which may load a task's modules."""
    master = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY)
    call("unlockpt", master)
    name = ctypes.create_string_buffer(64)
    if code := _libc.ptsname_r(master, name, len(name)):
        raise OSError(code, os.strerror(code))
    return master, os.open(name.value, os.O_RDWR | os.O_NOCTTY)


def wait_status(ended: os.waitid_result) -> int:
    return ended.si_status << 8 if ended.si_code == os.CLD_EXITED else ended.si_status


def open_task_directory(path: str) -> int:
    """Open a directory, refusing a link in the last two parts, which tasks may have replaced."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with closing(os.open(os.path.dirname(path), flags)) as parent:
        return os.open(os.path.basename(path), flags, dir_fd=parent)
