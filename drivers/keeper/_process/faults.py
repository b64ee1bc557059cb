"""The keeper's own log, which holds only its faults."""

import contextlib
import os
import sys

LOG_NAME = "keeper.log"
MAX_LOG_BYTES = 1024 * 1024


def log(error: Exception) -> None:
    with contextlib.suppress(OSError):
        if os.fstat(2).st_size <= MAX_LOG_BYTES:
            sys.__excepthook__(type(error), error, error.__traceback__)
