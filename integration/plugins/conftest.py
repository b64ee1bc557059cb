import pytest

from integration.support.podman import open_podman


@pytest.fixture(scope="package")
def podman():
    with open_podman() as running:
        yield running
