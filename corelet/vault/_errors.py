"""The ways in which a call to Vault fails."""


class VaultError(Exception):
    """A call failed. The text holds no path, token or value, so it may always be shown.

    `detail` has Vault's own words. They may repeat the request's path or parameters, but never
    its token.
    """

    def __init__(self, message: str, *, status: int = 0, detail: str = "") -> None:
        super().__init__(message)
        self.status = status  # Zero if Vault did not answer.
        self.detail = detail

    @property
    def in_full(self) -> str:
        """The text and the detail, for a request that held nothing secret."""
        return f"{self}: {self.detail}" if self.detail else str(self)


class UnavailableError(VaultError):
    """Vault is sealed, out of reach or in trouble. The same call may work later."""


class RefusedError(VaultError):
    """Vault understood the request, and would not carry it out."""


class DeniedError(RefusedError):
    """The token is no longer valid, or its policies do not allow the request."""


class NoSecretError(RefusedError):
    """Nothing is at the path, or the version there has been deleted."""
