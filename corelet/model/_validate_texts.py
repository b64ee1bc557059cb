"""Checks of the texts that reach a task's environment."""

from collections.abc import Mapping

from corelet.model._checking import Problems
from corelet.model._names import quote, wire_name
from corelet.model._problem import Problem

MAX_VARIABLE_BYTES = 128 * 1024 - 1  # The kernel's MAX_ARG_STRLEN, less the closing NUL.


def check_text(value: object, *fields: str) -> Problems:
    for field in fields:
        if why := _why_not_a_variable(field, getattr(value, field)):
            yield Problem((wire_name(field),), f"cannot use this {field}: {why}")


def check_variables(variables: Mapping[str, str]) -> Problems:
    for name, value in variables.items():
        if why := _why_not_a_variable(name, value):
            yield Problem((name,), f"cannot pass {quote(name)} to a process: {why}")


def _why_not_a_variable(name: str, value: str) -> str:
    if not name or "=" in name:
        return 'give it a name that is not blank and has no "="'
    if "\0" in name or "\0" in value:
        return "remove the NUL character"
    if len(f"{name}={value}".encode()) > MAX_VARIABLE_BYTES:
        return f"shorten it to {MAX_VARIABLE_BYTES} bytes, with its name"
    return ""
