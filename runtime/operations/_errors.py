"""Why an operation was refused."""

from typing import Literal

Kind = Literal["invalid", "forbidden", "missing", "conflict", "unavailable"]


class OperationError(Exception):
    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.kind = kind
