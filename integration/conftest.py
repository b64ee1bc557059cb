import pytest

from integration.agent import open_agent
from integration.engine import open_engine


@pytest.fixture(scope="session")
def docker_engine():
    with open_engine() as engine:
        yield engine


@pytest.fixture
def agent():
    with open_agent() as running:
        yield running
