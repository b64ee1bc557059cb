"""What the commands that read files on this host share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from corelet.cli._flags import PAIRS, F, argument, option
from corelet.cli._format import CliError
from corelet.errors import first_error


def job_files(command: F) -> F:
    """Adds the parameter `files`."""
    return argument("files", metavar="FILE...", multiple=True, read=Path)(command)


def job_variables(command: F) -> F:
    """Adds the parameters `variables` and `var_files`."""
    var = option("var", "variables", **PAIRS, help="Set one of the job's variables.")
    text = "Read variables from a file."
    var_file = option("var-file", "var_files", metavar="FILE", multiple=True, read=Path, help=text)
    return var(var_file(command))


def config_paths(command: F) -> F:
    """Adds the parameter `configs`."""
    text = "Read the agent's configuration from a file or a folder. Later ones override."
    return option("config", "configs", metavar="PATH", multiple=True, read=Path, help=text)(command)


@contextlib.contextmanager
def reported(*kinds: type[Exception]) -> Iterator[None]:
    """End the command with the text of any such error, however deep in nurseries it arose."""
    try:
        yield
    except kinds as error:
        raise _as_failure(error) from None
    except BaseExceptionGroup as group:
        if group.split(kinds)[1] is not None:
            raise
        raise _as_failure(group) from None


def _as_failure(error: BaseException) -> CliError:
    return CliError(str(first_error(error)))
