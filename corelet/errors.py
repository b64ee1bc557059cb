"""Errors that several parts raise or unwrap."""

import os


class NotFoundError(Exception):
    """The request names something that does not exist."""


class ConflictError(Exception):
    """The request cannot be carried out as things stand."""


def first_error(error: BaseException) -> BaseException:
    """Nurseries wrap what is raised in them, and a user wants only the error itself."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def why_connection_failed(error: BaseException) -> str:
    """Describe a failure without a library's message, which may quote a header."""
    import ssl  # Most commands never need it.

    while deeper := error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__:
        error = deeper
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}"
    if isinstance(error, OSError) and error.errno:
        return (os.strerror(error.errno) if error.errno > 0 else str(error.strerror)).lower()
    return "the connection was closed"
