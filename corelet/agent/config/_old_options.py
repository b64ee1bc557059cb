"""The keys of `client.options` that held drivers' settings before Nomad had `plugin` blocks."""

from collections.abc import Callable, Mapping
from typing import Any

from corelet.agent.config import _values as read
from corelet.jobspec.hcl import Located, Value, to_string

_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")


def _switch(value: Value) -> bool | str:
    """Read a boolean as Go does. Anything else is left for the driver's schema to refuse."""
    text = to_string(value)
    return text.lower() in _TRUE if text.lower() in (*_TRUE, *_FALSE) else text


def _list(value: Value) -> list[str]:
    return sorted(read.names(value))


# For each key: its driver and its path in that driver's `config`, and its reader.
OLD_OPTIONS: Mapping[str, tuple[str, Callable[[Value], Any]]] = {
    f"client.options.{key}": row
    for key, row in {
        "driver.raw_exec.enable": ("raw_exec.enabled", _switch),
        "docker.endpoint": ("docker.endpoint", to_string),
        "docker.auth.config": ("docker.auth.config", to_string),
        "docker.auth.helper": ("docker.auth.helper", to_string),
        "docker.tls.cert": ("docker.tls.cert", to_string),
        "docker.tls.key": ("docker.tls.key", to_string),
        "docker.tls.ca": ("docker.tls.ca", to_string),
        "docker.cleanup.image": ("docker.gc.image", _switch),
        "docker.cleanup.image.delay": ("docker.gc.image_delay", to_string),
        "docker.cleanup.container": ("docker.gc.container", _switch),
        "docker.volumes.enabled": ("docker.volumes.enabled", _switch),
        "docker.volumes.selinuxlabel": ("docker.volumes.selinuxlabel", to_string),
        "docker.caps.allowlist": ("docker.allow_caps", _list),
        "docker.caps.whitelist": ("docker.allow_caps", _list),
        "docker.privileged.enabled": ("docker.allow_privileged", _switch),
        "docker.nvidia_runtime": ("docker.nvidia_runtime", to_string),
    }.items()
}


def driver_of(name: str) -> str:
    return OLD_OPTIONS[name][0].partition(".")[0]


def as_plugin_config(options: Mapping[str, Located]) -> Located:
    """Arrange one driver's options, already read, as the `config` of its `plugin` block."""
    config = Located(next(iter(options.values())).at, {})
    for name, option in options.items():
        _, *blocks, key = OLD_OPTIONS[name][0].split(".")
        node = config
        for block in blocks:
            node = node.value.setdefault(block, Located(option.at, {}))
        value = option.value
        if isinstance(value, list):
            value = [Located(option.at, item) for item in value]
        node.value[key] = Located(option.at, value)
    return config
