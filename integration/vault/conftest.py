import pytest

from integration.support.vault import vault_server
from integration.vault.site import open_site


@pytest.fixture(scope="package")
def vault(tmp_path_factory):
    with vault_server(tmp_path_factory.mktemp("vault")) as server:
        yield server


@pytest.fixture(scope="module", params=["lone", pytest.param("joined", marks=pytest.mark.full)])
def _site(request, vault):
    with open_site(vault, is_joined=request.param == "joined") as made:
        yield made


@pytest.fixture
def site(_site):
    """An agent that the package's Vault trusts: a lone host, and then a node of a real server."""
    yield _site
    _site.reset()
