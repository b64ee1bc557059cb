"""The flags and error handling of the commands that read files on this host."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from corelet.cli._flags import PAIRS, argument, combined, option
from corelet.cli._format import CliError, warn
from corelet.errors import first_error

if TYPE_CHECKING:
    from corelet.agent import AgentConfig

_PATHS: dict[str, Any] = {"multiple": True, "read": Path}
_CONFIG_HELP = "Read the agent's configuration from a file or a folder. Later ones override."

job_files = argument("files", metavar="FILE...", **_PATHS)
job_variables = combined(
    option("var", "variables", **PAIRS, help="Set one of the job's variables."),
    option("var-file", "var_files", metavar="FILE", **_PATHS, help="Read variables from a file."),
)
config_paths = option("config", "configs", metavar="PATH", **_PATHS, help=_CONFIG_HELP)


def read_config(paths: Sequence[Path]) -> "AgentConfig":
    """Loads the agent's configuration, and prints its warnings."""
    from corelet.agent import load_config

    config = load_config(paths)
    for warning in config.warnings:
        warn(f"Warning: {warning}")
    return config


def agent_errors() -> contextlib.AbstractContextManager[None]:
    """Ends the command with the text of any error that the agent's code explains to its user."""
    from corelet.agent import EXPLAINED_ERRORS

    return reported(*EXPLAINED_ERRORS)


@contextlib.contextmanager
def reported(*kinds: type[Exception]) -> Iterator[None]:
    """Ends the command with the text of an error of these kinds, even from inside a nursery."""
    try:
        yield
    except kinds as error:
        raise CliError(str(first_error(error))) from None
    except BaseExceptionGroup as group:
        if group.split(kinds)[1] is not None:
            raise
        raise CliError(str(first_error(group))) from None
