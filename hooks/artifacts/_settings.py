"""The agent's `client.artifact` block, and how a fetch fails."""

import attrs

MAX_DEPTH = 100  # Of folders.


@attrs.frozen(kw_only=True)
class ArtifactSettings:
    """The limits on fetching artifacts. The defaults are Nomad's, and zero means no limit."""

    http_timeout_s: float = 30 * 60
    http_max_bytes: int = 100 * 10**9
    git_timeout_s: float = 30 * 60
    max_bytes: int = 100 * 10**9  # Unpacked, or checked out.
    max_files: int = 4096  # In an archive.
    variables: frozenset[str] = frozenset()  # More of the agent's environment, to pass to git.


class FetchError(Exception):
    """Says why an artifact cannot be fetched. It never quotes a login, a query or a header."""

    def __init__(self, message: str, *, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient  # Whether another try in a moment is worth it.


def over_limit(what: str, setting: str) -> FetchError:
    return FetchError(f"{what}. Raise {setting} in the agent's client.artifact block")
