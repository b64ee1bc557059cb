import pytest

from integration.engine import open_engine


@pytest.fixture(scope="session")
def docker_engine():
    with open_engine() as engine:
        yield engine
