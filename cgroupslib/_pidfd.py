"""The system calls for pidfds. Builds of Python for old systems, such as conda's, lack them."""

import functools
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ctypes

_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434


def pidfd_open(pid: int) -> int:
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def _syscall(*arguments: int) -> int:
    import ctypes

    result: int = _libc().syscall(*map(ctypes.c_long, arguments))
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


@functools.cache
def _libc() -> "ctypes.CDLL":
    import ctypes  # Late, since commands import this part for its cpu sets.

    return ctypes.CDLL(None, use_errno=True)
