import pytest

from tests.runtime.operations.node import open_node


@pytest.fixture
async def node(tmp_path):
    async with open_node(tmp_path) as host:
        yield host
