"""Distributions of latency, drawn so that their tails can be seen."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PERCENTILES = (0, 50, 90, 99, 99.9)
_COLOURS = ("#777777", "#0072b2", "#e69f00", "#cc3311")


def plot_tails(panels: Mapping[str, Mapping[str, Sequence[float]]], path: Path) -> None:
    """A panel for each key, and in it a curve for each set of times in milliseconds."""
    from matplotlib.figure import Figure  # Only this part needs it.

    figure = Figure(figsize=(10, 4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        _draw_tails(axes, title.capitalize(), curves)
    all_axes[0].set_ylabel("Time for a fixed piece of work, ms")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def plot_lending(settings: Mapping[str, tuple[Sequence[float], float]], path: Path) -> None:
    """For each setting, Redis's times in milliseconds and the cpus that the batch job got."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    tails, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_tails(tails, "Redis", {name: times for name, (times, _) in settings.items()})
    tails.set_ylabel("Time to answer, ms")
    cpus = [count for _, count in settings.values()]
    bars.bar_label(bars.bar(range(len(cpus)), cpus, color=_COLOURS), fmt="%.2f")
    bars.margins(y=0.1)
    bars.set(title="The batch job beside it", ylabel="Cpus that it got", xticks=[])
    figure.legend(*tails.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def _draw_tails(axes: Any, title: str, curves: Mapping[str, Sequence[float]]) -> None:
    for (label, times), colour in zip(curves.items(), _COLOURS, strict=True):
        one_in = [len(times) / (len(times) - rank) for rank in range(len(times))]
        axes.loglog(one_in, sorted(times), label=label, color=colour)
    ticks = [100 / (100 - percentile) for percentile in _PERCENTILES]
    axes.set_xticks(ticks, [f"{percentile:g}" for percentile in _PERCENTILES])
    axes.set(title=title, xlabel="Percentile", xlim=(1, ticks[-1]))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
