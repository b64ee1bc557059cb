"""What a valid job may ask for, and corelet cannot run yet."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from corelet.model._job import Job, TaskGroup
from corelet.model._names import quote, wire_name
from corelet.model._policies import SECOND, JobUpdate, RestartPolicy, UpdateStrategy
from corelet.model._problem import Problem, WirePath
from corelet.model._resources import EphemeralDisk, Network, Port, Resources
from corelet.model._task import Task

# Each field is refused unless it has its default. The text is its name in a job file.
REFUSED: Mapping[type, Mapping[str, str]] = {
    Job: {
        "type": "type",
        "stop": "Stop",
        "update": "update",
        "periodic": "periodic",
        "parameterized_job": "parameterized",
        "dispatched": "Dispatched",
        "payload": "Payload",
        "multiregion": "multiregion",
        "consul_namespace": "ConsulNamespace",
        "vault_namespace": "VaultNamespace",
    },
    TaskGroup: {
        "update": "update",
        "services": "service",
        "volumes": "volume",
        "scaling": "scaling",
        "consul": "consul",
        "disconnect": "disconnect",
        "stop_after_client_disconnect_ns": "stop_after_client_disconnect",
        "max_client_disconnect_ns": "max_client_disconnect",
        "prevent_reschedule_on_lost": "prevent_reschedule_on_lost",
    },
    Task: {
        "services": "service",
        "artifacts": "artifact",
        "templates": "template",
        "volume_mounts": "volume_mount",
        "dispatch_payload": "dispatch_payload",
        "scaling_policies": "scaling",
        "identity": "identity",
        "identities": "identity",
        "actions": "action",
        "secrets": "secret",
        "schedule": "schedule",
        "consul": "consul",
        "vault": "vault",
        "csi_plugin_config": "csi_plugin",
        "kind": "kind",
    },
    Resources: {"disk_mb": "disk", "iops": "iops"},
    EphemeralDisk: {"sticky": "sticky", "migrate": "migrate"},
    RestartPolicy: {"render_templates": "render_templates"},
    Network: {
        "mode": "mode",
        "device": "device",
        "cidr": "cidr",
        "ip": "ip",
        "hostname": "hostname",
        "dns": "dns",
        "cni": "cni",
    },
    Port: {"host_network": "host_network", "ignore_collision": "ignore_collision"},
}
# Besides the default. Those of `update` are what every service job is given unasked.
_ALSO_ACCEPTED: Mapping[tuple[type, str], object] = {
    (Job, "type"): "batch",
    (Job, "update"): JobUpdate(stagger_ns=30 * SECOND, max_parallel=1),
    (TaskGroup, "update"): UpdateStrategy(),
    (Network, "mode"): "host",
}


def unsupported(job: Job) -> list[Problem]:
    return list(_search(job, ()))


def _search(value: Any, path: WirePath) -> Iterator[Problem]:
    cls = type(value)
    if cls is tuple:
        for index, item in enumerate(value):
            yield from _search(item, (*path, index))
    if cls not in REFUSED:
        return
    for field in attrs.fields(cls):
        item, here = getattr(value, field.name), (*path, wire_name(field.name))
        if name := REFUSED[cls].get(field.name):
            default = _default(field)
            if item not in (default, _ALSO_ACCEPTED.get((cls, field.name), default)):
                what = f"{name} = {quote(item)}" if isinstance(item, str) else repr(name)
                yield _refusal((*here, 0) if isinstance(item, tuple) else here, what)
        else:
            yield from _search(item, here)


def _default(field: Any) -> object:
    return field.default.factory() if hasattr(field.default, "factory") else field.default


def _refusal(path: WirePath, what: str) -> Problem:
    return Problem(
        path, f"cannot run a job with {what}: corelet does not support it yet; remove it"
    )
