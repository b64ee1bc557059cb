"""When a periodic job is next launched, by cron expressions in Nomad's dialect.

cronsim finds the minute, and knows what to do when clocks change. Seconds, years, `?` and the
`@` names are added here. So is the rule that either of two day fields is enough.
It and zoneinfo are imported late, since few jobs are periodic.
"""

import bisect
import contextlib
import datetime
import functools
import re
from collections.abc import Iterator

import attrs

from corelet.model._policies import SECOND, Periodic

MAX_CRON_CHARACTERS = 500

_YEARS = range(1970, 2100)
_YEAR_TERM = re.compile(r"(?:\*|([0-9]{4})(?:-([0-9]{4}))?)(?:/([1-9][0-9]?))?")
_ANY_TIME = datetime.datetime(2000, 1, 1)
_NAMED = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_FIELDS = (
    "write minute, hour, day, month and weekday. A sixth field is the year, "
    "and with seven the first is the second"
)


@attrs.frozen
class Cron:
    seconds: tuple[int, ...]
    minutes: tuple[str, ...]  # Five-field expressions, of which one must match.
    years: tuple[int, ...]

    def times_after(self, after_s: int, zone: datetime.tzinfo) -> Iterator[int]:
        """Yields the next time of each five-field expression that has one."""
        for expression in self.minutes:
            minutes = self._minutes_from(expression, after_s - after_s % 60, zone)
            times = (minute_s + second for minute_s in minutes for second in self.seconds)
            # In an hour that the clocks repeat, cronsim may name its first pass.
            if (found := next((time_s for time_s in times if time_s > after_s), None)) is not None:
                yield found

    def _minutes_from(self, expression: str, from_s: int, zone: datetime.tzinfo) -> Iterator[int]:
        from cronsim import CronSim

        first = datetime.datetime.fromtimestamp(from_s, zone).year
        for year in self.years[bisect.bisect_left(self.years, first) :]:
            start_s = max(from_s, datetime.datetime(year, 1, 1, tzinfo=zone).timestamp())
            for minute in CronSim(expression, datetime.datetime.fromtimestamp(start_s - 1, zone)):
                if minute.year > year:
                    break
                yield int(minute.timestamp())
            else:
                return  # It never matches.


@functools.lru_cache(maxsize=256)
def read_cron(text: str) -> Cron:
    """Parses a cron expression, or raises ValueError with the fix."""
    from cronsim import CronSim, CronSimError

    if len(text) > MAX_CRON_CHARACTERS:
        raise ValueError(f"shorten it to {MAX_CRON_CHARACTERS} characters")
    fields = ["*" if word == "?" else word for word in _NAMED.get(text.strip(), text).split()]
    if not 5 <= len(fields) <= 7:
        raise ValueError(f"use one of {', '.join(_NAMED)}, or {_FIELDS}")
    if len(fields) < 7:
        fields = ["0", *fields, "*"][:7]
    second, minute, hour, day, month, weekday, year = fields
    if re.search("[0-9]W", day.upper()):
        raise ValueError("corelet does not support W, the nearest weekday; name days or use LW")
    try:
        CronSim(f"0 0 * {month} *", _ANY_TIME)
        seconds = CronSim(f"{second} {minute} {hour} {day} * {weekday}", _ANY_TIME).seconds
    except (CronSimError, ValueError, AssertionError) as error:
        field = str(error).removeprefix("Bad ") if isinstance(error, CronSimError) else "syntax"
        raise ValueError(f"its {field} is wrong; {_FIELDS}") from None
    minutes = []
    days = [(day, weekday)] if "*" in (day, weekday) else [(day, "*"), ("*", weekday)]
    for day_field, weekday_field in days:
        expression = f"{minute} {hour} {day_field} {month} {weekday_field}"
        with contextlib.suppress(CronSimError):  # February 30 is how people write "never".
            CronSim(expression, _ANY_TIME)
            minutes.append(expression)
    return Cron(tuple(sorted(seconds)), tuple(minutes), _read_years(year))


def _read_years(text: str) -> tuple[int, ...]:
    years: set[int] = set()
    for term in text.split(","):
        named = range(0)
        if found := _YEAR_TERM.fullmatch(term):
            first, last, step = found.groups()
            last = last or (first if first and not step else _YEARS[-1])
            named = range(int(first or _YEARS[0]), int(last) + 1, int(step or 1))
        if not (named and named[0] in _YEARS and named[-1] in _YEARS):
            raise ValueError(f"its year is not from {_YEARS[0]} to {_YEARS[-1]}; {_FIELDS}")
        years.update(named)
    return tuple(sorted(years))


def read_zone(name: str) -> datetime.tzinfo:
    """Finds a time zone, or raises ValueError with the fix."""
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError('name one such as "Europe/Paris" or "UTC"') from None


def next_launch_ns(periodic: Periodic, after_ns: int) -> int | None:
    """Gives the wall-clock time of the next launch, or None if there will be none."""
    zone = read_zone(periodic.time_zone)
    crons = map(read_cron, periodic.specs or (periodic.spec,)) if periodic.enabled else ()
    times_s = (time_s for cron in crons for time_s in cron.times_after(after_ns // SECOND, zone))
    return min((time_s * SECOND for time_s in times_s), default=None)
