"""What tasks look up while they run: each other's services, and variables."""

from collections.abc import Iterable, Mapping

import attrs

from corelet.hashing import sha256


@attrs.frozen(kw_only=True)
class Registration:
    """One instance of a service."""

    id: str
    name: str
    namespace: str
    node_id: str
    datacenter: str
    job_id: str
    alloc_id: str
    tags: tuple[str, ...] = ()
    address: str = ""
    port: int = 0
    create_index: int = attrs.field(default=0, eq=False)
    modify_index: int = attrs.field(default=0, eq=False)

    def to_wire(self) -> dict[str, object]:
        return {
            "ID": self.id,
            "ServiceName": self.name,
            "Namespace": self.namespace,
            "NodeID": self.node_id,
            "Datacenter": self.datacenter,
            "JobID": self.job_id,
            "AllocID": self.alloc_id,
            "Tags": list(self.tags),
            "Address": self.address,
            "Port": self.port,
            "CreateIndex": self.create_index,
            "ModifyIndex": self.modify_index,
        }


@attrs.frozen(kw_only=True)
class Variable:
    """A Nomad variable: secret items under one path."""

    namespace: str
    path: str
    items: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    create_index: int = 0
    modify_index: int = 0
    create_time_ns: int = 0
    modify_time_ns: int = 0

    def metadata(self) -> dict[str, object]:
        """Gives all but its items, under Nomad's names."""
        return {
            "Namespace": self.namespace,
            "Path": self.path,
            "CreateIndex": self.create_index,
            "ModifyIndex": self.modify_index,
            "CreateTime": self.create_time_ns,
            "ModifyTime": self.modify_time_ns,
        }


def choose_instances(instances: Iterable[Registration], count: int, key: str) -> list[Registration]:
    """Picks instances by rendezvous hashing, so a key keeps its choice as others come and go."""

    def rank(instance: Registration) -> bytes:
        return sha256(f"{key} {instance.id}".encode())

    return sorted(instances, key=rank)[:count]


def tags_by_service(instances: Iterable[Registration]) -> dict[str, list[str]]:
    tags: dict[str, set[str]] = {}
    for instance in instances:
        tags.setdefault(instance.name, set()).update(instance.tags)
    return {name: sorted(tags[name]) for name in sorted(tags)}
