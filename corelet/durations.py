"""Durations as Nomad reads and shows them."""

import re
from fractions import Fraction

_MAX_CHARS = 300
_NANOSECONDS = {"ns": 1, "us": 10**3, "\u00b5s": 10**3, "\u03bcs": 10**3, "ms": 10**6}
_NANOSECONDS |= {"s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_PART = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_NANOSECONDS)})"


def parse_duration(text: str) -> int:
    """Nanoseconds, from text such as `1h30m`. It takes no sign."""
    if len(text) > _MAX_CHARS or not re.fullmatch(f"0|(?:{_PART})+", text):
        raise ValueError(f'cannot read {text[:60]!r} as a duration: write it like "90s" or "5m"')
    return sum(int(Fraction(count) * _NANOSECONDS[unit]) for count, unit in re.findall(_PART, text))


def format_duration(duration_ns: int) -> str:
    """Like Go's: `500ms`, `1.5s`, `30m0s`, `24h0m0s`."""
    if duration_ns < 0:
        return f"-{format_duration(-duration_ns)}"
    if 0 < duration_ns < 10**9:
        unit = "ms" if duration_ns >= 10**6 else "\u00b5s" if duration_ns >= 10**3 else "ns"
        return _in_unit(duration_ns, unit)
    minutes, rest_ns = divmod(duration_ns, 60 * 10**9)
    hours, minutes = divmod(minutes, 60)
    start = (f"{hours}h" if hours else "") + (f"{minutes}m" if hours or minutes else "")
    return start + _in_unit(rest_ns, "s")


def _in_unit(duration_ns: int, unit: str) -> str:
    return f"{duration_ns / _NANOSECONDS[unit]:.9f}".rstrip("0").rstrip(".") + unit
