"""The functions of Nomad's job files. The evaluator itself has `try`, `can` and `convert`."""

from pathlib import Path

from corelet.jobspec.hcl._evaluate import Function
from corelet.jobspec.hcl._source import UnsupportedError
from corelet.jobspec.hcl._values import Value, unchanged


def standard_functions(folder: Path | None) -> dict[str, Function]:
    """Gives Nomad's functions. Paths start at `folder`; with none, the file functions fail."""
    # Late, since an agent's configuration can call none.
    from corelet.jobspec.hcl._functions import (
        _collections,
        _encodings,
        _files,
        _numbers,
        _strings,
        _time,
    )

    functions = _files.functions(folder or Path())
    if folder is None:
        reason = "this text did not come from a file. Pass the value in a variable instead."
        functions = dict.fromkeys(functions, _refused(reason))
    for module in (_collections, _encodings, _numbers, _strings, _time):
        functions |= module.FUNCTIONS
    reason = "corelet does not have it. Work the value out first, and pass it in a variable."
    return functions | dict.fromkeys(("bcrypt", "rsadecrypt"), _refused(reason))


def _refused(reason: str) -> Function:
    def refuse(*arguments: Value) -> Value:
        raise UnsupportedError(reason)

    return Function(refuse, (), rest=unchanged)
