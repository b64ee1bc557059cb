"""The functions of Nomad's job files."""

from pathlib import Path

from corelet.jobspec.hcl._evaluate import Function


def standard_functions(folder: Path | None) -> dict[str, Function]:
    return {}
