"""Helpers for every test."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
REFERENCE_DIR = Path(os.environ.get("CORELET_REFERENCE_DIR", REPOSITORY.parent / "shared"))


def require(condition, reason):
    """A missing prerequisite fails under CI, and skips elsewhere."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def make_certificates(folder):
    """The paths of a certificate for 127.0.0.1, its key, and its authority.

    The authority lists no key usage. Go accepts that, and Python's defaults from 3.13 on do not.
    """
    require(shutil.which("openssl"), "no openssl: install it")
    new = "openssl req -x509 -newkey ed25519 -nodes"
    script = f"""
        {new} -subj /CN=authority -out ca.pem -keyout ca-key.pem
        {new} -subj /CN=server -out cert.pem -keyout key.pem -CA ca.pem -CAkey ca-key.pem \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    return {name: str(folder / f"{name}.pem") for name in ("cert", "key", "ca")}


def reference_files(pattern):
    """Outside test data, as parameters. With none to be found, one case says so."""
    found = [pytest.param(path, id=path.name) for path in sorted(REFERENCE_DIR.glob(pattern))]
    reason = f"no {pattern} under $CORELET_REFERENCE_DIR"
    return found or [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
