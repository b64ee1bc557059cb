"""Runs the command line in this process."""

import contextlib
import io
import os
from typing import NamedTuple
from unittest import mock

from corelet.cli import main


class Result(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


def run_main(*words, env=None):
    stdin, *outputs = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(3))
    with (
        mock.patch.dict(os.environ, env or {}),
        mock.patch("sys.stdin", stdin),
        contextlib.redirect_stdout(outputs[0]),
        contextlib.redirect_stderr(outputs[1]),
    ):
        status = main(words)
    return Result(status, *(one.buffer.getvalue().decode() for one in outputs))
