"""The CNI networks that the operator has configured, and the plugins that they name. It blocks."""

import concurrent.futures
import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import structlog

from corelet.hooks.network._settings import CniSettings
from corelet.model import CNI_PREFIX, quote

Json = dict[str, Any]

MAX_FILE_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)  # Of a network or a plugin.
_VERSION = re.compile(rb"plugin (v?[0-9]+\.[0-9]+\S*)")
_VERSION_TIMEOUT_S = 3

log = structlog.get_logger()


@attrs.frozen(kw_only=True)
class CniFingerprint:
    modes: tuple[str, ...] = ()  # Those that a group can use, as `cni/NAME`.
    missing_modes: Mapping[str, str] = attrs.field(factory=dict)  # With the reasons.
    attributes: Mapping[str, str] = attrs.field(factory=dict)


def fingerprint_cni(settings: CniSettings, why_no_namespace: str) -> CniFingerprint:
    """Find the usable networks. With none configured, this costs one look at a folder."""
    networks = read_networks(settings.config_dir)
    if not networks:
        return CniFingerprint()
    reasons = {
        CNI_PREFIX + name: why_no_namespace or _why_unusable(plugins, settings)
        for name, plugins in networks.items()
    }
    paths = {path.name: path for folder in reversed(settings.path) for path in folder.glob("*")}
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        versions = dict(zip(paths, threads.map(_version, paths.values()), strict=True))
    return CniFingerprint(
        modes=tuple(mode for mode, why in reasons.items() if not why),
        missing_modes={mode: why for mode, why in reasons.items() if why},
        attributes={f"plugins.cni.version.{name}": text for name, text in versions.items() if text},
    )


def read_networks(directory: Path) -> dict[str, list[Json]]:
    """Give each network's plugins, by its name. The first file with a name wins."""
    networks: dict[str, list[Json]] = {}
    for path in _files_in(directory):
        try:
            with path.open("rb") as file:
                name, plugins = parse_network(file.read(MAX_FILE_BYTES + 1))
        except (OSError, ValueError) as error:
            log.warning(f"cannot use the CNI network in {path}: {error}")
        else:
            if networks.setdefault(name, plugins) is not plugins:
                log.warning(f"cannot use the CNI network in {path}: an earlier file has its name")
    return networks


def parse_network(content: bytes) -> tuple[str, list[Json]]:
    """Read a list of plugins, or a single one. Each gets the network's name and version."""
    if len(content) > MAX_FILE_BYTES:
        raise ValueError("the file is larger than 1 MiB")
    try:
        network = json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not (isinstance(network, dict) and _is_name(network.get("name"))):
        raise ValueError('it needs a "name" of letters, digits, dots, dashes and underscores')
    plugins = network.get("plugins", [network])
    if not (isinstance(plugins, list) and plugins):
        raise ValueError('"plugins" must be a list of at least one')
    if not all(isinstance(plugin, dict) and _is_name(plugin.get("type")) for plugin in plugins):
        raise ValueError('each plugin needs a "type", which is the name of a file in cni_path')
    shared = {key: network[key] for key in ("name", "cniVersion") if key in network}
    return network["name"], [plugin | shared for plugin in plugins]


def find_plugin(name: str, folders: tuple[Path, ...]) -> Path | None:
    return next(filter(_is_program, (folder / name for folder in folders)), None)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(_NAME.fullmatch(value))


def _is_program(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()


def _files_in(directory: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for path in sorted(directory.iterdir()):
            if path.suffix in (".conf", ".conflist", ".json") and path.is_file():
                yield path


def _why_unusable(plugins: list[Json], settings: CniSettings) -> str:
    ipams = (plugin.get("ipam") for plugin in plugins)
    for config in (*plugins, *(ipam for ipam in ipams if isinstance(ipam, dict))):
        if _is_name(name := config.get("type", "")) and not find_plugin(name, settings.path):
            where = ":".join(map(str, settings.path))
            return (
                f"its plugin {quote(name)} is not in {where}. Install it, or set client.cni_path."
            )
    return ""


def _version(path: Path) -> str:
    """Read what a plugin says of itself when it is given no command."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            [path], env={}, input=b"", capture_output=True, timeout=_VERSION_TIMEOUT_S
        )
        if match := _VERSION.search(done.stderr + done.stdout):
            return match[1].decode(errors="replace")
    return ""
