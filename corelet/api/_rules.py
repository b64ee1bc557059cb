"""What a route demands of its caller. Every route names one of these, and none has a default."""

from collections.abc import Callable
from typing import Literal

import attrs

from corelet.acl import NAMESPACE_CAPABILITIES, Level, Permissions, Section

# Where the namespace is found: in the query, by the object that `{id}` names, or in the body. For
# the last, any namespace gets a request to its handler, which must then call `demand`.
Subject = Literal["query", "alloc", "eval", "deployment", "body"]


@attrs.frozen
class Rule:
    """A test of a caller's permissions, given a namespace and the `{id}` in the route's path."""

    need: str  # It follows "the token needs".
    allows: Callable[[Permissions, str, str], bool]
    subject: Subject = "query"

    def __or__(self, other: "Rule") -> "Rule":
        def allows(permissions: Permissions, namespace: str, name: str) -> bool:
            return any(rule.allows(permissions, namespace, name) for rule in (self, other))

        return Rule(f"{self.need}, or {other.need}", allows, self.subject)

    def __and__(self, other: "Rule") -> "Rule":
        def allows(permissions: Permissions, namespace: str, name: str) -> bool:
            return all(rule.allows(permissions, namespace, name) for rule in (self, other))

        return Rule(f"both {self.need} and {other.need}", allows, self.subject)


def in_namespace(*capabilities: str, of: Subject = "query") -> Rule:
    """Demand any one of these capabilities."""
    assert set(capabilities) <= set(NAMESPACE_CAPABILITIES), capabilities
    return Rule(
        f"{' or '.join(capabilities)} in the namespace",
        lambda held, namespace, _: any(held.allows_namespace(namespace, c) for c in capabilities),
        of,
    )


def on_variable(capability: str, of: Subject = "query") -> Rule:
    def allows(held: Permissions, namespace: str, path: str) -> bool:
        if of == "body" and namespace == "*":
            return held.allows_some_variable(capability)
        return held.allows_variable(namespace, path, capability)

    return Rule(f"{capability} on the variable's path", allows, of)


def on_node_pool(capability: str) -> Rule:
    """Demand it on the pool that `{id}` names, or on any pool if the path has none."""
    return Rule(
        f"{capability} on the node pool",
        lambda held, _, name: held.allows_node_pool(name or "*", capability),
    )


def section(name: Section, level: Level) -> Rule:
    return Rule(f'{name} {{ policy = "{level}" }}', lambda held, *_: held.allows(name, level))


def on_operator(capability: str) -> Rule:
    return Rule(
        f"the operator's capability {capability}",
        lambda held, *_: held.allows("operator", capability),
    )


# For whoever can reach the port, by any name and with no token.
PUBLIC = Rule("nothing", lambda *_: True)
# For whoever the gate lets in. The handler shows each only what they may see.
ANY_CALLER = Rule("to be valid", lambda *_: True)
MANAGEMENT = Rule("to be a management token", lambda held, *_: held.is_unlimited)
WORKLOAD = Rule("to be a workload identity", lambda held, *_: held.workload is not None)

NODE_READ, NODE_WRITE = section("node", "read"), section("node", "write")
AGENT_READ, AGENT_WRITE = section("agent", "read"), section("agent", "write")
OPERATOR_READ, OPERATOR_WRITE = section("operator", "read"), section("operator", "write")
METRICS = section("metrics", "read") | NODE_READ

READ_JOB = in_namespace("read-job")
READ_SERVICES = READ_JOB | WORKLOAD
LIST_VARIABLES = Rule(
    "list on a variable's path", lambda held, namespace, _: held.lists_variables(namespace)
)
