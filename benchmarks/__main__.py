"""Runs the parts that are asked for, and prints each figure as it comes."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import click

from benchmarks._commands import commands
from benchmarks._figures import HEADING, Figure
from benchmarks._growth import growth, history
from benchmarks._neighbours import PICTURE, neighbours
from benchmarks._processes import BUSYBOX
from benchmarks._sizes import Sizes
from benchmarks._starts import docker, overlap, starts
from benchmarks._weight import weight

_PARTS: dict[str, Callable[[Sizes], Iterator[Figure]]] = {
    part.__name__: part
    for part in (starts, weight, docker, overlap, neighbours, growth, history, commands)
}


def _size_options(command: Callable[..., None]) -> Callable[..., None]:
    for field in reversed(attrs.fields(Sizes)):
        flag, text = f"--{field.name.replace('_', '-')}", field.metadata["help"]
        option = click.option(
            flag, type=click.IntRange(min=1), default=field.default, show_default=True, help=text
        )
        command = option(command)
    return command


@click.command(epilog=f"`neighbours` also draws {PICTURE}. Exits with 1 if a target is missed.")
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@_size_options
def main(parts: Sequence[str], **sizes: Any) -> None:
    """Measure corelet beside real Nomad, on a host that is otherwise quiet."""
    if os.geteuid() != 0:
        raise click.ClickException("cannot start the agents: run this as root")
    for program in (BUSYBOX, "dockerd", os.environ.get("NOMAD", "nomad")):
        if not shutil.which(program):
            raise click.ClickException(f"cannot find {program}: `make bench` installs it")
    click.echo(HEADING)
    is_missed, began = False, time.monotonic()
    for name in parts or _PARTS:
        click.echo(f"{name} (at {time.monotonic() - began:.0f} s, load {os.getloadavg()[0]:.2f})")
        for figure in _PARTS[name](Sizes(**sizes)):
            click.echo(str(figure))
            is_missed |= figure.is_missed
    raise SystemExit(is_missed)


main(prog_name="python -m benchmarks")
