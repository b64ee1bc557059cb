"""Earlier releases of corelet, taken from the repository's history."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import REPOSITORY, require

FORMAT_1 = "978c5c6"  # The last commit that wrote this format of the data directory.
_PACKAGE = ("corelet", "runtime", "hooks", "drivers", "cgroupslib")

runs_tasks_of_format_1 = pytest.mark.skipif(
    not hasattr(os, "memfd_create"),
    reason=f"{FORMAT_1} starts no task on a Python without os.memfd_create, such as conda's",
)


@contextlib.contextmanager
def open_release(commit):
    """Gives what `Agent.start(through=...)` needs to run that commit, with today's libraries."""
    require(shutil.which("git"), "no git, to take an earlier release from the history")
    archive = subprocess.run(
        ["git", "-C", REPOSITORY, "archive", commit, *_PACKAGE], capture_output=True, check=False
    )
    require(
        archive.returncode == 0,
        f"cannot take commit {commit} from the history, which a shallow clone lacks: "
        + archive.stderr.decode(errors="replace"),
    )
    with tempfile.TemporaryDirectory(prefix="release") as folder:
        Path(folder).chmod(0o755)
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        # `python -m` looks in the working directory first.
        yield ("env", f"--chdir={folder}", f"PYTHONPATH={folder}")
