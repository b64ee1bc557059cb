"""Tries a limit from both sides, in a child process that has little memory and cpu time.

An *attempt* is a function, plain or async, of a size. It gives the refusal, if one came.
"""

import inspect
import multiprocessing
import resource
import traceback
from pathlib import Path

import pytest
import trio

MEMORY_BYTES = 768 << 20  # Above what the test's own process has.
CPU_S = 60


def check_limit(attempt, most, words, *, below=None):
    """`below` is for a limit that no input meets exactly."""
    accepted, refused = _capped(attempt, below or most), _capped(attempt, most + 1)
    assert not accepted, accepted[:500]
    assert words in refused, refused[:500]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def case_id(value):
    return getattr(value, "__name__", None)


def _capped(attempt, size):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_in_child, args=(attempt, size, sender))
    with receiver:
        with sender:
            child.start()
        try:
            has_returned, text = receiver.recv()
        except EOFError:
            has_returned, text = False, "it was killed, as by the cap on cpu time"
        finally:
            child.kill()
            child.join()
    assert has_returned, f"at a size of {size}: {text}"
    return text


def _in_child(attempt, size, sender):
    data_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    try:
        refusal = trio.run(attempt, size) if inspect.iscoroutinefunction(attempt) else attempt(size)
        sender.send((True, refusal or ""))
    except BaseException:
        sender.send((False, traceback.format_exc()))
