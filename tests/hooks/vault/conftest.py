import attrs
import pytest
import trio

from corelet.model import Vault
from tests.hooks.vault.fakes import FakeVault
from tests.runtime.harness import MemoryStore, alloc, inline, task


@pytest.fixture
def vault():
    return FakeVault()


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def make_setup(setup_for, monkeypatch):
    """Gives the setup of a task with that `vault` block, and the list that gets its events."""
    monkeypatch.setattr(trio.to_thread, "run_sync", inline)

    def make(*, fields=None, **block):
        events = []
        made = setup_for(alloc(attrs.evolve(task("t"), vault=Vault(**block), **fields or {})))
        made.dirs.secrets.mkdir(parents=True, exist_ok=True)
        return attrs.evolve(made, emit=lambda _, message: events.append(message)), events

    return make
