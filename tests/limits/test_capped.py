"""The caps hold."""

import pytest

from tests.limits import capped


def test_an_attempt_that_takes_too_much_memory_fails():
    with pytest.raises(AssertionError, match="MemoryError"):
        capped.check_limit(lambda size: bytearray(size)[:0], 2 * capped.MEMORY_BYTES, "")


@pytest.mark.full
def test_an_attempt_that_never_ends_fails(monkeypatch):
    monkeypatch.setattr(capped, "CPU_S", 1)
    with pytest.raises(AssertionError, match="cap on cpu time"):
        capped.check_limit(lambda size: sum(range(size)), 10**18, "")
