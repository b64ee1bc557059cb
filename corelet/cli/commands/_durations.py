"""Reads the flags that are durations."""

from corelet.cli._flags import UsageError


def seconds(text: str) -> float:
    from corelet.durations import parse_duration

    try:
        return max(0, min(parse_duration(text), 2**62)) / 1e9
    except ValueError:
        raise UsageError(f"{text!r} is no duration. Write one such as 30s.") from None
