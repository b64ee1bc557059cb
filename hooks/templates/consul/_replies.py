"""Turns Consul's replies into the values that templates see, with Nomad's fields and order."""

import base64
from collections.abc import Mapping, Sequence, Set
from typing import Any

Wire = Mapping[str, Any]
Found = Sequence[Wire] | None

_CHECK_TEXTS = ("Node", "CheckID", "Name", "Status", "Notes", "Output", "ServiceID", "ServiceName")


def value(found: Found) -> str | None:
    return _decoded(found[0]) if found else None


def pairs(prefix: str, found: Found, *, is_deep: bool) -> list[Wire]:
    """List the keys under a prefix, less folders. Unless `is_deep`, only those directly in it."""
    listed: list[Wire] = [
        {
            "Path": pair["Key"],
            "Key": pair["Key"].removeprefix(prefix).lstrip("/"),
            "Value": _decoded(pair),
            **{name: pair[name] for name in ("CreateIndex", "ModifyIndex", "LockIndex", "Flags")},
            "Session": pair.get("Session", ""),
        }
        for pair in found or ()
    ]
    leaves = (pair for pair in listed if pair["Key"] and not pair["Key"].endswith("/"))
    return [pair for pair in leaves if is_deep or "/" not in pair["Key"]]


def instances(statuses: Set[str], found: Found, *, is_sorted: bool) -> list[Wire]:
    listed = [one for one in map(_instance, found or ()) if statuses & {"any", one["Status"]}]
    return sorted(listed, key=lambda one: (one["Node"], one["ID"])) if is_sorted else listed


def services(found: Mapping[str, Sequence[str] | None] | None) -> list[Wire]:
    by_name = found or {}
    return [{"Name": name, "Tags": sorted(by_name[name] or ())} for name in sorted(by_name)]


def nodes(found: Found, *, is_sorted: bool) -> list[Wire]:
    listed = list(map(_node, found or ()))
    return sorted(listed, key=lambda one: (one["Node"], one["Address"])) if is_sorted else listed


def node_with_services(found: Wire | None) -> Wire:
    if not found:
        return {"Node": None, "Services": []}
    listed = [
        {
            "ID": service["ID"],
            "Service": service["Service"],
            "Tags": sorted(service["Tags"] or ()),
            "Meta": service.get("Meta"),
            "Port": service.get("Port", 0),
            "Address": service.get("Address", ""),
            "EnableTagOverride": service["EnableTagOverride"],
        }
        for service in (found["Services"] or {}).values()
    ]
    listed.sort(key=lambda service: (service["Service"], service["ID"]))
    return {"Node": _node(found["Node"]), "Services": listed}


def size_of(shaped: object) -> int:
    """Count the things in an answer, to tell whether a later one has fewer."""
    if isinstance(shaped, dict):
        return bool(shaped["Node"]) + len(shaped["Services"])
    return len(shaped) if isinstance(shaped, list) else int(shaped is not None)


def _decoded(pair: Wire) -> str:
    return base64.b64decode(pair["Value"] or "").decode(errors="surrogateescape")


def _node(node: Wire) -> Wire:
    names = ("ID", "Node", "Address", "Datacenter")
    maps = {name: node.get(name) for name in ("TaggedAddresses", "Meta")}
    return {name: node.get(name, "") for name in names} | maps


def _instance(entry: Wire) -> Wire:
    node, service, checks = entry["Node"], entry["Service"], entry["Checks"] or ()
    weights = service.get("Weights") or {}
    return {
        "Node": node["Node"],
        "NodeID": node.get("ID", ""),
        "NodeAddress": node["Address"],
        "NodeTaggedAddresses": node.get("TaggedAddresses"),
        "NodeMeta": node.get("Meta"),
        "ServiceMeta": service.get("Meta"),
        "Address": service.get("Address") or node["Address"],
        "ServiceTaggedAddresses": service.get("TaggedAddresses"),
        "ID": service["ID"],
        "Name": service["Service"],
        "Tags": sorted(service["Tags"] or ()),
        "Checks": list(map(_check, checks)),
        "Status": _status(checks),
        "Port": service.get("Port", 0),
        "Weights": {name: weights.get(name, 0) for name in ("Passing", "Warning")},
    }


def _check(check: Wire) -> Wire:
    more = {"ServiceTags": check.get("ServiceTags") or [], "Type": check.get("Type", "")}
    return {name: check.get(name, "") for name in _CHECK_TEXTS} | more


def _status(checks: Sequence[Wire]) -> str:
    """Give the worst of the node's and the service's checks."""
    ids, statuses = [check["CheckID"] for check in checks], {check["Status"] for check in checks}
    if any(id_ == "_node_maintenance" or id_.startswith("_service_maintenance:") for id_ in ids):
        return "maintenance"
    return next((worst for worst in ("critical", "warning") if worst in statuses), "passing")
