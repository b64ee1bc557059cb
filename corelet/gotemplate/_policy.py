"""Which functions an agent lets templates call."""

import fnmatch
from typing import NamedTuple

from corelet.gotemplate._lookups import LOOKUPS

_SOURCE_OF = {name: lookup.source for lookup in LOOKUPS.values() for name in lookup.functions}


class FunctionPolicy(NamedTuple):
    """What the agent's configuration says about templates' functions."""

    has_consul: bool = False
    has_vault: bool = False
    denied: tuple[str, ...] = ()  # Names, in which `*` stands for any text.

    def why_refused(self, name: str) -> str:
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in self.denied):
            return f"{name!r} is in this agent's client.template.function_denylist; remove the call"
        if _SOURCE_OF.get(name) == "consul" and not self.has_consul:
            return (
                f"{name!r} needs Consul, which this agent is not told of; "
                "add a consul block to its configuration, or use nomadService or nomadVar"
            )
        if _SOURCE_OF.get(name) == "vault" and not self.has_vault:
            return (
                f"{name!r} needs Vault, which this agent is not told of; "
                "add a vault block to its configuration, or use nomadVar"
            )
        return ""
