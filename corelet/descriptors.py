"""Running out of descriptors, which can befall any call, passes, and is no fault of ours."""

import errno
import resource

ADVICE = "Raise the agent's limit on open files, which under systemd is LimitNOFILE."


def why_out_of_descriptors(error: BaseException | None) -> str:
    """In words for the operator, or nothing if the error has another cause."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return f"the agent has too many open files. {ADVICE}"
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return ""


def descriptors_above(newest: int) -> int:
    """The most that are left: the kernel gives out the lowest number that is free."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - newest - 1
