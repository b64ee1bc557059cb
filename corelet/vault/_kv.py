"""Version 2 of the KV engine keeps a secret under `data/`, which a job need not write."""

from typing import Literal

import attrs

_SECTIONS = ("data", "metadata", "subkeys")


@attrs.frozen
class Mount:
    """The secrets engine that serves a path."""

    path: str  # It ends in "/".
    is_kv_v2: bool

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(self.path)

    def api_path(self, path: str, section: Literal["data", "metadata"]) -> str:
        """Give the path at which Vault serves `path`. One that names a section is left alone."""
        if not self.is_kv_v2 or not self.holds(path):
            return path
        rest = path[len(self.path) :]
        first, slash, _ = rest.partition("/")
        # `secret/data` is the secret "data", but a list of `secret/metadata` is of the top folder.
        if first in _SECTIONS and (slash or first == section == "metadata"):
            return path
        return f"{self.path}{section}/{rest}".rstrip("/")
