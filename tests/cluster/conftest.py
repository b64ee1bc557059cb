import pytest
import trio

from tests.cluster.scripted import Site
from tests.runtime.harness import inline


@pytest.fixture
def site(monkeypatch):
    """The clock would jump while a thread works, so none is used."""
    monkeypatch.setattr(trio.to_thread, "run_sync", inline)
    return Site()
