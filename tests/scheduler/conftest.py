import pytest

from tests.scheduler.harness import Site


@pytest.fixture
async def site():
    """For time to jump, the test itself must ask for `autojump_clock`."""
    async with Site().running() as running:
        yield running
