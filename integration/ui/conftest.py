import pytest

from integration.support.browser import open_browser


@pytest.fixture(scope="package")
def chromium():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    """A new tab. Every test also shows that the page had no fault and asked nobody else."""
    with chromium.another_tab() as tab:
        tab.resize(1400, 1000)
        yield tab
        assert tab.faults() == []
        assert len({url.split("/")[2] for url in tab.requests()}) <= 1
