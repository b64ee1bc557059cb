"""Devices, which Nomad lists by model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from corelet.model import DeviceInstance, Node


def node_devices(node: Node) -> list[dict[str, Any]] | None:
    listed = []
    for model, instances in _by_model(node.devices):
        # Nomad's attributes belong to the model, so only those that all share can be shown.
        shared = set.intersection(*(set(one.attributes.items()) for one in instances))
        listed.append(
            model
            | {
                "Attributes": {name: {"String": value} for name, value in sorted(shared)},
                "Instances": [
                    {
                        "ID": one.id,
                        "Healthy": one.healthy,
                        "HealthDescription": "" if one.healthy else "a device file is missing",
                        "Locality": None,
                    }
                    for one in instances
                ],
            }
        )
    return listed or None


def allocated_devices(node: Node, ids: Sequence[str]) -> list[dict[str, Any]] | None:
    models = _by_model(one for one in node.devices if one.id in ids)
    return [model | {"DeviceIDs": [one.id for one in owned]} for model, owned in models] or None


def _by_model(
    instances: Iterable[DeviceInstance],
) -> Iterator[tuple[dict[str, Any], list[DeviceInstance]]]:
    groups: dict[str, list[DeviceInstance]] = {}
    for instance in instances:
        groups.setdefault(instance.group, []).append(instance)
    for name, members in groups.items():
        yield dict(zip(("Vendor", "Type", "Name"), name.split("/", 2), strict=True)), members
