"""The program that is pid 1 of a sandbox: a few instructions that wait for ever.

It takes 4 kB a task, where `sleep` takes 150 kB and an idle interpreter over 2 MB. And it needs
nothing of the task's root.
"""

import contextlib
import os
import struct

from . import journal

FILE = "init"  # All sandboxes mount this one, read-only, and so share its page.
PATH = "/dev/.corelet-init"

# For each machine, its number in ELF and the instructions.
_PROGRAMS = {
    "x86_64": (
        62,
        "b822000000"  # mov eax, SYS_pause
        "0f05"  # syscall
        "ebf7",  # jmp to the start
    ),
    "aarch64": (
        183,
        "000080d2 010080d2 020080d2 030080d2"  # mov x0 to x3, 0
        "280980d2"  # mov x8, SYS_ppoll
        "010000d4"  # svc 0
        "faffff17",  # b to the start
    ),
}

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHH6x"), struct.Struct("<IIQQQQQQ")
_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1.
_ET_EXEC, _PT_LOAD, _PT_GNU_STACK = 2, 1, 0x6474E551
_READ_EXECUTE, _READ_WRITE = 5, 6
_ADDRESS, _LARGEST_PAGE = 0x400000, 0x10000


def executable(machine: str) -> bytes | None:
    """A static ELF file, if we have the instructions of that machine."""
    if machine not in _PROGRAMS:
        return None
    number, instructions = _PROGRAMS[machine]
    code, start = bytes.fromhex(instructions), _HEADER.size + 2 * _SEGMENT.size
    size = start + len(code)
    layout = (_HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 2)  # No sections, two segments.
    return (
        _HEADER.pack(_IDENTITY, _ET_EXEC, number, 1, _ADDRESS + start, *layout)
        + _SEGMENT.pack(_PT_LOAD, _READ_EXECUTE, 0, _ADDRESS, _ADDRESS, size, size, _LARGEST_PAGE)
        + _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 0)
        + code
    )


_OWN = executable(os.uname().machine)


def install() -> None:
    """See that the keeper's directory has the program, if there is one for this machine.

    Nobody may read the file. The kernel then keeps other processes of the same user out of the
    process's /proc/PID/root, which leads to the task's secrets.
    """
    if _OWN and not os.path.exists(FILE):
        journal.write(f"{FILE}.new", _OWN)
        os.chmod(f"{FILE}.new", 0o111)
        os.rename(f"{FILE}.new", FILE)


def remove_if_stale() -> None:
    """Remove another release's file, or one that never reached the disk whole.

    A good one stays. A sandbox that a dead keeper began may be about to mount it.
    """
    with contextlib.suppress(OSError), open(FILE, "rb") as file:
        if file.read() != _OWN:
            os.unlink(FILE)
