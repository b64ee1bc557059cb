import pytest

from tests.api.server.calls import Api
from tests.scheduler.harness import Site


@pytest.fixture
async def site():
    async with Site().running() as running:
        yield running


@pytest.fixture
def api(site):
    return Api(site.scheduler)
