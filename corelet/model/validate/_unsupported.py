"""Finds what a valid job asks for, and this node cannot do."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from corelet.model._job import Job, TaskGroup
from corelet.model._problem import Problem, WirePath, quote, wire_name
from corelet.model._resources import Network, Port, Resources, Volume, VolumeMount
from corelet.model._services import Check, Consul, Service
from corelet.model._task import Task, Template
from corelet.model.validate._artifacts import unsupported_artifacts
from corelet.model.validate._checking import under
from corelet.model.validate._network import unsupported_networks
from corelet.model.validate._volumes import unsupported_volumes


class Feature(enum.Flag):
    """What a node can do in one mode and not in another."""

    # With Nomad's servers: disconnects, and the fields that servers fill in.
    SERVERS = enum.auto()


_NO_FEATURES = Feature(0)

# Each field is refused unless it has its default. The text is its name in a job file.
REFUSED: Mapping[type, Mapping[str, str]] = {
    Job: {
        "stop": "Stop",
        "dispatched": "Dispatched",
        "payload": "Payload",
        "multiregion": "multiregion",
        "consul_namespace": "ConsulNamespace",
        "vault_namespace": "VaultNamespace",
    },
    TaskGroup: {
        "disconnect": "disconnect",
        "stop_after_client_disconnect_ns": "stop_after_client_disconnect",
        "max_client_disconnect_ns": "max_client_disconnect",
        "prevent_reschedule_on_lost": "prevent_reschedule_on_lost",
    },
    Task: {
        "schedule": "schedule",
        "csi_plugin_config": "csi_plugin",
        "kind": "kind",
    },
    Resources: {"iops": "iops"},
    Volume: {"mount_options": "mount_options"},
    VolumeMount: {"selinux_label": "selinux_label"},
    # What only Consul does is judged by the hooks, which know whether the agent has one.
    Service: {"cluster": "cluster", "connect": "connect"},
    Check: {"expose": "expose"},
    Consul: {"namespace": "namespace", "cluster": "cluster", "partition": "partition"},
    Template: {"vault_grace_ns": "vault_grace"},
    Network: {"device": "device", "cidr": "cidr", "ip": "ip"},
    Port: {"ignore_collision": "ignore_collision"},
}
# The fields above that a feature allows.
_ALLOWED_BY: Mapping[Feature, Mapping[type, Sequence[str]]] = {
    Feature.SERVERS: {
        Job: ("dispatched", "payload"),
        TaskGroup: (
            *("disconnect", "max_client_disconnect_ns", "prevent_reschedule_on_lost"),
            "stop_after_client_disconnect_ns",
        ),
    },
}
# Values that are accepted besides the default.
_ALSO_ACCEPTED: Mapping[tuple[type, str], object] = {
    (Consul, "namespace"): "default",
    (Consul, "cluster"): "",
    (Consul, "partition"): "default",
}
_CSI = 'cannot run a job with a volume of type = "csi": corelet has no CSI; use a host volume'


def unsupported(job: Job, features: Feature = _NO_FEATURES) -> list[Problem]:
    """List what a node with these features refuses. By default they are those of a lone host."""
    problems = list(_search(job, (), features))
    for index, group in enumerate(job.task_groups):
        path = ("TaskGroups", index)
        for check in (unsupported_networks, unsupported_volumes, unsupported_artifacts):
            problems += under(check(group), *path)
        for name in (name for name, volume in group.volumes.items() if volume.type == "csi"):
            problems.append(Problem((*path, "Volumes", name, "Type"), _CSI))
    return problems


def _search(value: Any, path: WirePath, features: Feature) -> Iterator[Problem]:
    cls = type(value)
    if cls is tuple or cls is dict:
        for key, item in enumerate(value) if cls is tuple else value.items():
            if type(item) in REFUSED:
                yield from _search(item, (*path, key), features)
    if cls not in REFUSED:
        return
    for field in attrs.fields(cls):
        item, here = getattr(value, field.name), (*path, wire_name(field.name))
        if not (name := REFUSED[cls].get(field.name)):
            yield from _search(item, here, features)
        elif not _is_accepted(cls, field, item, features):
            what = f"{name} = {quote(item)}" if isinstance(item, str) else repr(name)
            yield _refusal((*here, 0) if isinstance(item, tuple) else here, what)


def _is_accepted(cls: type, field: Any, item: object, features: Feature) -> bool:
    default = field.default.factory() if hasattr(field.default, "factory") else field.default
    also = _ALSO_ACCEPTED.get((cls, field.name), default)
    if item in (default, also):
        return True
    return any(field.name in _ALLOWED_BY.get(feature, {}).get(cls, ()) for feature in features)


def _refusal(path: WirePath, what: str) -> Problem:
    return Problem(
        path, f"cannot run a job with {what}: corelet does not support it yet; remove it"
    )
