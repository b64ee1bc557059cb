"""The sum of a token's policies, and the questions that it answers."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import attrs

from corelet.identity import submitted_job_id
from corelet.model import Allocation

Level = Literal["read", "write"]
Section = Literal["agent", "node", "operator", "metrics"]

_SECTIONS: tuple[Section, ...] = ("agent", "node", "operator", "metrics")
_Granted = Mapping[str, frozenset[str]]  # By name or glob, what all the policies together say.


class TokenError(Exception):
    """The token allows nothing. The message can follow "Permission denied: "."""


class AclUnavailableError(Exception):
    """No server answers, and the token has not been seen before."""


@attrs.frozen
class TaskScope:
    """The workload that holds an identity."""

    namespace: str
    job_id: str
    group: str
    task: str = ""  # Empty for a service.

    @classmethod
    def of(cls, alloc: Allocation, task: str) -> Self:
        return cls(alloc.job.namespace, submitted_job_id(alloc.job), alloc.group_name, task)

    @property
    def own_paths(self) -> list[str]:
        """The variables that it may read with no policy."""
        # With a slash in it, a name would spell the path of some other group or task.
        plain = itertools.takewhile(
            lambda name: name and "/" not in name, (self.job_id, self.group, self.task)
        )
        return list(itertools.accumulate(plain, "{}/{}".format, initial="nomad/jobs"))


@attrs.frozen(kw_only=True)
class Permissions:
    """What a token may do. Wherever "deny" has been granted, nothing else counts."""

    is_unlimited: bool = False
    namespaces: _Granted = attrs.Factory(dict)
    variables: _Granted = attrs.Factory(dict)  # A namespace and a path, with a NUL between.
    node_pools: _Granted = attrs.Factory(dict)
    host_volumes: _Granted = attrs.Factory(dict)
    sections: _Granted = attrs.Factory(dict)  # Levels, and the operator's capabilities.
    has_policies: bool = False
    workload: TaskScope | None = None  # Set for an identity that this node has checked itself.

    @classmethod
    def from_rules(cls, policies: Iterable[Mapping[str, Any]]) -> Self:
        """Add up policies' `RulesJSON`, in which every capability is spelt out."""
        policies = list(policies)

        def named(block: str) -> list[Mapping[str, Any]]:
            return [rule for rules in policies for rule in rules.get(block) or ()]

        def by_name(block: str) -> _Granted:
            return _merged((rule["Name"], rule) for rule in named(block))

        return cls(
            namespaces=by_name("Namespaces"),
            variables=_merged(
                (f"{rule['Name']}\0{path['PathSpec']}", path)
                for rule in named("Namespaces")
                for path in (rule.get("Variables") or {}).get("Paths") or ()
            ),
            node_pools=by_name("NodePools"),
            host_volumes=by_name("HostVolumes"),
            sections=_merged(
                (section, {"Capabilities": [rule["Policy"], *(rule.get("Capabilities") or ())]})
                for rules in policies
                for section in _SECTIONS
                if (rule := rules.get(section.title()))
            ),
            has_policies=bool(policies),
        )

    def allows_namespace(self, namespace: str, capability: str) -> bool:
        """For the namespace "*", say whether there is any in which it is allowed."""
        if namespace == "*":
            return self._has_any(self.namespaces.values(), capability)
        return self._has(_closest(self.namespaces, namespace), capability)

    def sees_namespace(self, namespace: str) -> bool:
        """Whether it has any right at all in the namespace."""
        granted = _closest(self.namespaces, namespace)
        return self.is_unlimited or bool(granted and "deny" not in granted)

    def allows_variable(self, namespace: str, path: str, capability: str) -> bool:
        key, own = f"{namespace}\0{path}", self.workload
        is_own = own and namespace == own.namespace and path in own.own_paths
        if is_own and key not in self.variables and capability in ("read", "list"):
            return True
        return self._has(_closest(self.variables, key), capability)

    def allows_some_variable(self, capability: str) -> bool:
        return self._has_any(self.variables.values(), capability)

    def lists_variables(self, namespace: str) -> bool:
        """Whether there may be a variable in the namespace, or for "*" in any, that it can list."""
        if self.workload and namespace in ("*", self.workload.namespace):
            return True
        rules = (
            granted
            for key, granted in self.variables.items()
            if namespace == "*" or _matches(key.partition("\0")[0], namespace)
        )
        return self._has_any(rules, "list")

    def allows_node_pool(self, name: str, capability: str) -> bool:
        if name == "*":
            return self._has_any(self.node_pools.values(), capability)
        return self._has(_closest(self.node_pools, name), capability)

    def allows_host_volume(self, name: str, *, is_read_only: bool) -> bool:
        granted = _closest(self.host_volumes, name)
        return self._has(granted, "mount-readwrite") or (
            is_read_only and self._has(granted, "mount-readonly")
        )

    def allows(self, section: Section, level: str) -> bool:
        """`level` may also be a capability of the `operator` block."""
        granted = self.sections.get(section, frozenset())
        return self._has(granted, level) or self._has(granted, "write")

    def allows_node(self, level: Level) -> bool:
        return self.allows("node", level)

    def allows_agent(self, level: Level) -> bool:
        return self.allows("agent", level)

    def _has(self, granted: frozenset[str], capability: str) -> bool:
        return self.is_unlimited or (capability in granted and "deny" not in granted)

    def _has_any(self, rules: Iterable[frozenset[str]], capability: str) -> bool:
        return self.is_unlimited or any(self._has(granted, capability) for granted in rules)


EVERYTHING = Permissions(is_unlimited=True, has_policies=True)


def _merged(rules: Iterable[tuple[str, Mapping[str, Any]]]) -> _Granted:
    granted: dict[str, frozenset[str]] = defaultdict(frozenset)
    for name, rule in rules:
        granted[name] |= frozenset(rule.get("Capabilities") or ())
    return dict(granted)


def _closest(rules: _Granted, name: str) -> frozenset[str]:
    """Give the rule that decides: the exact one, or the glob that spells most of the name."""
    if name in rules:
        return rules[name]
    globs = [glob for glob in rules if _matches(glob, name)]
    if not globs:
        return frozenset()
    # Of equally close ones, Nomad takes the last in alphabetical order.
    return rules[max(globs, key=lambda glob: (len(glob.replace("*", "")), glob))]


def _matches(glob: str, name: str) -> bool:
    """Match with "*" as the only special character, and with no backtracking."""
    if "*" not in glob:
        return glob == name
    first, *middle, last = glob.split("*")
    start, end = len(first), len(name) - len(last)
    if start > end or not (name.startswith(first) and name.endswith(last)):
        return False
    for part in middle:
        if (found := name.find(part, start, end)) < 0:
            return False
        start = found + len(part)
    return True
