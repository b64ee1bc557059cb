import pytest

from integration.unruly.scene import open_scene


@pytest.fixture
def scene():
    with open_scene() as opened:
        yield opened
