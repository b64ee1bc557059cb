import pytest

from corelet.drivers.docker._engine import choose_api_version


@pytest.mark.parametrize(
    ("oldest", "newest", "chosen"),
    [
        ("1.12", "1.41", "1.41"),
        ("1.24", "1.45", "1.45"),
        ("1.44", "1.52", "1.45"),
        ("1.24", "1.100", "1.45"),
        ("1.50", "1.60", "1.50"),
    ],
)
def test_no_version_is_newer_than_was_tested_while_the_engine_takes_one(oldest, newest, chosen):
    assert choose_api_version({"MinAPIVersion": oldest, "ApiVersion": newest}) == chosen
