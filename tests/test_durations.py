import pytest
from hypothesis import given, strategies

from corelet.durations import format_duration, parse_duration


@pytest.mark.parametrize(
    ("duration_ns", "text"),
    [
        (0, "0s"),
        (1, "1ns"),
        (1500, "1.5\u00b5s"),
        (999_999_999, "999.999999ms"),
        (10**10, "10s"),
        (600 * 10**9, "10m0s"),
        (3601 * 10**9, "1h0m1s"),
        (-(10**9), "-1s"),
    ],
)
def test_a_duration_is_shown_as_go_shows_it(duration_ns, text):
    assert format_duration(duration_ns) == text


@given(strategies.integers(0, 2**63 - 1) | strategies.integers(0, 10**9))
def test_what_is_shown_reads_back_the_same(duration_ns):
    assert parse_duration(format_duration(duration_ns)) == duration_ns
