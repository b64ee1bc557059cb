"""What several commands share. As in Nomad, a flag takes one dash or two."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from corelet.terminal import printable

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(path_type=Path, readable=False)  # Whoever reads it has the better message.


def option(name: str, parameter: str | None = None, **settings: Any) -> Callable[[F], F]:
    return click.option(f"-{name}", f"--{name}", parameter or name.replace("-", "_"), **settings)


def job_variables(command: F) -> F:
    """Adds the parameters `variables` and `var_files`."""
    var = option(
        "var",
        "variables",
        multiple=True,
        metavar="NAME=VALUE",
        callback=read_pairs,
        help="Set one of the job's variables.",
    )
    var_file = option(
        "var-file", "var_files", multiple=True, type=FILE, help="Read variables from a file."
    )
    return var(var_file(command))


def config_paths(command: F) -> F:
    """Adds the parameter `configs`."""
    text = "Read the agent's configuration from a file or a folder. Later ones override."
    return option("config", "configs", multiple=True, type=FILE, help=text)(command)


@contextlib.contextmanager
def reported(*kinds: type[Exception]) -> Iterator[None]:
    """End the command with the text of any such error, however deep in nurseries it arose."""
    try:
        yield
    except kinds as error:
        _fail(error)
    except BaseExceptionGroup as group:
        if group.split(kinds)[1] is not None:
            raise
        _fail(group)


def _fail(error: BaseException) -> None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    click.echo(printable(str(error)), err=True)
    raise SystemExit(1)


def read_pairs(
    _context: click.Context, _option: click.Parameter, texts: list[str]
) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} has no value. Write NAME=VALUE.")
    return dict(text.split("=", 1) for text in texts)
