"""A figure of corelet's, what it is compared with, and its target."""

from fractions import Fraction

import attrs

_ROW = "{:52} {:>9} {:>18} {:>8}  {:18} {}"
HEADING = _ROW.format("", "corelet", "beside", "ratio", "target", "").rstrip()


@attrs.frozen
class Figure:
    name: str  # With its unit.
    ours: float
    other: float | None = None
    whose: str = "Nomad"
    limit: float | None = None  # Ours is to be below it.
    target: str = ""

    @property
    def is_missed(self) -> bool:
        return self.limit is not None and not self.ours < self.limit

    def under(self, limit: float) -> "Figure":
        return attrs.evolve(self, limit=limit, target=f"under {_number(limit)}")

    def within(self, ratio: Fraction | float) -> "Figure":
        """Of the other's."""
        assert self.other is not None
        return attrs.evolve(self, limit=self.other * ratio, target=f"ratio under {ratio}")

    def __str__(self) -> str:
        other = "" if self.other is None else f"{self.whose} {_number(self.other)}"
        verdict = "" if self.limit is None else "MISSED" if self.is_missed else "met"
        cells = (self.name, _number(self.ours), other, self._ratio(), self.target, verdict)
        return _ROW.format(*cells).rstrip()

    def _ratio(self) -> str:
        if self.other is None or self.other <= 0 or self.ours <= 0:
            return ""
        ratio = self.ours / self.other
        return f"{ratio:.2f}" if ratio > 0.5 else f"1/{_number(1 / ratio)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
