"""Why the scheduler turns a request down."""


class NotFoundError(Exception):
    """The request names something that does not exist."""


class ConflictError(Exception):
    """The request cannot be carried out as things stand."""
