import pytest
import trio

from corelet.cgroupslib import CpuSet
from corelet.drivers import Capabilities
from corelet.hooks import AllocSetup, TaskSetup
from corelet.model import Node
from tests.hooks.site import Site
from tests.runtime.harness import inline

NODE = Node(
    id="node-id",
    name="box",
    attributes={"kernel.name": "linux", "unique.network.ip-address": "127.0.0.1"},
    meta={"rack": "r1"},
    cpus=CpuSet.parse("0-3"),
    cpu_mhz=4000,
    memory_mb=1000,
    disk_mb=1000,
)


@pytest.fixture
def setup_for(tmp_path):
    def make(alloc, *, filesystem="chroot", cpus=None):
        def emit(type, message):
            pass

        parent = AllocSetup(alloc=alloc, directory=tmp_path / alloc.id, emit=emit, cpus=cpus or {})
        return TaskSetup(
            parent=parent,
            node=NODE,
            task=alloc.group.tasks[0],
            capabilities=Capabilities(filesystem=filesystem),
            is_first_run=True,
            emit=emit,
        )

    return make


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """A `Site` with no agent yet. The mock clock would not wait for a thread."""
    monkeypatch.setattr(trio.to_thread, "run_sync", inline)
    return Site(tmp_path)


@pytest.fixture
async def site(offline):
    async with offline.agent():
        yield offline
