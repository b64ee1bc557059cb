import pytest

from integration.consul.site import open_site


@pytest.fixture(scope="package", params=["lone", pytest.param("joined", marks=pytest.mark.full)])
def shared_site(request):
    with open_site(request.param) as site:
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    if shared_site.consul.process.poll() is not None:
        shared_site.consul.start()
    if not shared_site.agent.is_running:
        shared_site.agent.start()
    shared_site.clear()
