"""Durations as Nomad shows them."""


def format_duration(duration_ns: int) -> str:
    """Like Go's: `500ms`, `1.5s`, `30m0s`, `24h0m0s`."""
    if 0 < duration_ns < 10**9:
        return f"{duration_ns / 1e6:g}ms"
    minutes, rest_ns = divmod(duration_ns, 60 * 10**9)
    hours, minutes = divmod(minutes, 60)
    seconds = f"{rest_ns / 1e9:.9f}".rstrip("0").rstrip(".")
    return (
        (f"{hours}h" if hours else "") + (f"{minutes}m" if hours or minutes else "") + f"{seconds}s"
    )
