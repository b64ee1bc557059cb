"""Nurseries wrap what is raised in them, and a user wants only the error itself."""


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
