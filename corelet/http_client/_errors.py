"""How a call fails. No message quotes a header, a query or a body, which may hold a secret."""


class HttpError(Exception):
    """A call gave no reply that can be used."""


class UnreachableError(HttpError):
    """No whole reply came. The server may still have acted on the request."""


class BadReplyError(HttpError):
    """The reply is too long, or is not what the API gives."""
