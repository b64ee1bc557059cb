"""Helpers for every test."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
REFERENCE_DIR = Path(os.environ.get("CORELET_REFERENCE_DIR", REPOSITORY.parent / "shared"))


def require(condition, reason):
    """A missing prerequisite fails under CI, and skips elsewhere."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def reference_files(pattern):
    """Outside test data, as parameters. With none to be found, one case says so."""
    found = [pytest.param(path, id=path.name) for path in sorted(REFERENCE_DIR.glob(pattern))]
    reason = f"no {pattern} under $CORELET_REFERENCE_DIR"
    return found or [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
