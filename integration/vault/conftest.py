import pytest

from integration.support.vault import vault_server


@pytest.fixture(scope="package")
def vault(tmp_path_factory):
    with vault_server(tmp_path_factory.mktemp("vault")) as server:
        yield server
