"""The blocks that a policy may have, their capabilities, and what each `policy` stands for."""

import re
from collections.abc import Mapping

import attrs


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_READ = _names("""
    list-jobs parse-job read-job csi-list-volume csi-read-volume read-job-scaling
    list-scaling-policies read-scaling-policy host-volume-read
""")
_WRITE = _names("""
    scale-job submit-job dispatch-job read-logs read-fs alloc-exec alloc-lifecycle
    csi-mount-volume csi-write-volume submit-recommendation host-volume-create
""")
_SCALE = _names("""
    list-scaling-policies read-scaling-policy read-job-scaling scale-job read-job
    submit-recommendation
""")
_ONLY_BY_NAME = _names("""
    alloc-node-exec sentinel-override csi-register-plugin host-volume-register host-volume-write
    host-volume-delete register-job revert-job deregister-job purge-job evaluate-job plan-job
    tag-job-version stable-job fail-deployment pause-deployment promote-deployment
    unblock-deployment cancel-deployment set-alloc-health-deployment gc-allocation
    pause-allocation force-periodic-job delete-service-registration
""")

NAMESPACE_CAPABILITIES = tuple(dict.fromkeys([*_READ, *_WRITE, *_ONLY_BY_NAME]))
VARIABLE_CAPABILITIES = ("list", "read", "write", "destroy")


@attrs.frozen
class BlockType:
    """One kind of block in a policy. "deny" is a level and a capability of every kind."""

    wire: str  # Its key in the parsed rules.
    levels: Mapping[str, tuple[str, ...]]  # Each `policy`, with the capabilities that it gives.
    capabilities: tuple[str, ...] = ()
    label: re.Pattern[str] | None = None  # None if it takes none, and so can be given only once.


_NAME = re.compile(r"[a-zA-Z0-9*-]{1,128}")
_LEVELS: Mapping[str, tuple[str, ...]] = {"read": (), "write": ()}
_POOLS, _MOUNTS = ("delete", "read", "write"), ("mount-readonly", "mount-readwrite")
_OPERATOR = _names("license-read keyring-read keyring-rotate keyring-delete snapshot-save")

BLOCK_TYPES: Mapping[str, BlockType] = {
    "namespace": BlockType(
        "Namespaces",
        {"read": _READ, "write": (*_READ, *_WRITE), "scale": _SCALE},
        NAMESPACE_CAPABILITIES,
        _NAME,
    ),
    "node_pool": BlockType(
        "NodePools",
        {"read": ("read",), "write": _POOLS},
        _POOLS,
        re.compile(r"[a-zA-Z0-9_*-]{1,128}"),
    ),
    "host_volume": BlockType(
        "HostVolumes", {"read": _MOUNTS[:1], "write": _MOUNTS}, _MOUNTS, _NAME
    ),
    "agent": BlockType("Agent", _LEVELS),
    "node": BlockType("Node", _LEVELS),
    "operator": BlockType("Operator", {"read": _OPERATOR[:2], "write": _OPERATOR}, _OPERATOR),
    "quota": BlockType("Quota", _LEVELS),
    "plugin": BlockType("Plugin", {"list": (), **_LEVELS}),
    "metrics": BlockType("Metrics", {"read": ()}),  # corelet's own: Nomad guards no metrics.
}
