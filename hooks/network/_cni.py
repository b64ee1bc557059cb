"""Joins and leaves a CNI network by running its plugins. Every function blocks.

What the plugins are given is saved in the allocation's home before the first one runs. So a later
agent can undo a join that was cut short, also after the network's file has changed or gone.
"""

import contextlib
import fcntl
import ipaddress
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
import structlog

from corelet.hooks._interface import HookError
from corelet.hooks.network import _namespace as namespaces
from corelet.hooks.network._cni_config import MAX_FILE_BYTES, Json, find_plugin, read_networks
from corelet.hooks.network._copies import CNI_RECORD, MOUNT
from corelet.hooks.network._rules import EVERY_ADDRESS, Endpoint
from corelet.hooks.network._settings import CniSettings
from corelet.hooks.storage._beneath import Beneath
from corelet.model import BRIDGE_INTERFACE, Dns, quote
from corelet.terminal import one_line

PLUGIN_TIMEOUT_S = 60.0
_LOCK = "cni.lock"
_WITHOUT_RESULT_IN_DEL = ("", "0.1.0", "0.2.0", "0.3.0", "0.3.1")  # Versions of the specification.

log = structlog.get_logger()


@attrs.frozen(kw_only=True)
class Attachment:
    """What the plugins gave an allocation."""

    address: str  # IPv4, if it has one.
    ipv6_address: str
    dns: Dns


def join(
    settings: CniSettings,
    name: str,
    home: Path,
    ports: Mapping[Endpoint, int],
    args: Mapping[str, str],
) -> Attachment:
    """Connect the namespace in `home`, unless that has been done."""
    if "result" in (record := _read_record(home)):
        return read_result(record["result"])
    leave(home, is_strict=False)
    if not (plugins := read_networks(settings.config_dir).get(name)):
        raise HookError(
            f"cannot join the CNI network {quote(name)}: no file in {settings.config_dir} has it. "
            "Add one, or set client.cni_config_dir."
        )
    record = {
        "plugins": [_with_ports(plugin, ports) for plugin in plugins],
        "path": list(map(str, settings.path)),
        "args": ";".join(f"{key}={value}" for key, value in args.items()),
    }
    _write_record(home, record)
    try:
        result = None
        with _locked(home) as lock:
            for plugin in record["plugins"]:
                result = _parse_result(plugin, _run("ADD", plugin, result, record, home, lock))
        attachment = read_result(result)
    except HookError:
        leave(home, is_strict=False)
        raise
    _write_record(home, record | {"result": result})
    return attachment


def leave(home: Path, *, is_strict: bool = True) -> None:
    """Have each plugin undo its part. If one fails, `is_strict` keeps the record to try again."""
    if not (record := _read_record(home)):
        return
    result, failures = record.pop("result", record.get("former_result")), []
    _write_record(home, record | {"former_result": result})  # From here on it is not connected.
    with _locked(home) as lock:
        for plugin in reversed(record["plugins"]):
            takes_result = plugin.get("cniVersion", "") not in _WITHOUT_RESULT_IN_DEL
            try:
                _run("DEL", plugin, result if takes_result else None, record, home, lock)
            except HookError as error:
                failures.append(error)
    # After a join that never ended, a plugin may well refuse to undo what it never did.
    if failures and is_strict and result:
        raise failures[0]
    for failure in failures:
        log.warning(str(failure), alloc_id=home.name)
    (home / CNI_RECORD).unlink()


def read_result(result: Json | None) -> Attachment:
    """Prefer the addresses inside the namespace. Before version 0.3.0 they are `ip4` and `ip6`."""
    result = result or {}
    try:
        interfaces, dns = result.get("interfaces") or [], result.get("dns") or {}
        inside = {index for index, found in enumerate(interfaces) if found.get("sandbox")}
        entries = sorted(result.get("ips") or [], key=lambda ip: ip.get("interface") not in inside)
        texts = [entry["address"] for entry in entries]
        texts += [result[key]["ip"] for key in ("ip4", "ip6") if key in result]
        addresses = [str(ipaddress.ip_interface(text).ip) for text in texts]
        servers, searches, options = (
            tuple(" ".join(dns.get(key) or ()).split())
            for key in ("nameservers", "search", "options")
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise HookError(f"cannot read the CNI plugins' result: {error!r}") from None
    if not addresses:
        raise HookError('cannot use the CNI network: it gave no address. Add "ipam" to its file.')
    return Attachment(
        address=min(addresses, key=lambda address: ":" in address),
        ipv6_address=next((address for address in addresses if ":" in address), ""),
        dns=Dns(servers=servers, searches=searches, options=options),
    )


def _with_ports(plugin: Json, ports: Mapping[Endpoint, int]) -> Json:
    capabilities = plugin.get("capabilities")
    if not (ports and isinstance(capabilities, dict) and capabilities.get("portMappings")):
        return plugin
    mappings = [
        {"hostPort": port, "containerPort": inner, "protocol": protocol}
        | ({} if address == EVERY_ADDRESS else {"hostIP": address})
        for (address, port), inner in ports.items()
        for protocol in ("tcp", "udp")
    ]
    return plugin | {"runtimeConfig": {"portMappings": mappings}}


@contextlib.contextmanager
def _locked(home: Path) -> Iterator[int]:
    """Plugins inherit this lock, so that one that outlives its agent ends before the next runs."""
    with open(home / _LOCK, "wb") as file:
        deadline = time.monotonic() + PLUGIN_TIMEOUT_S
        while time.monotonic() < deadline:  # flock has no timeout of its own.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A plugin may have left a daemon that shares it.


def _run(
    command: str, plugin: Json, previous: Json | None, record: Json, home: Path, lock: int
) -> bytes:
    verb = "join" if command == "ADD" else "leave"
    failed = f"cannot {verb} the CNI network {quote(plugin['name'])}: its plugin {plugin['type']}"
    if not (program := find_plugin(plugin["type"], tuple(map(Path, record["path"])))):
        raise HookError(f"{failed} is not in {':'.join(record['path'])}. Install it.")
    env = {
        "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin",  # For iptables.
        "CNI_COMMAND": command,
        "CNI_CONTAINERID": home.name,
        "CNI_NETNS": str((home / MOUNT).absolute()) if namespaces.exists(home / MOUNT) else "",
        "CNI_IFNAME": BRIDGE_INTERFACE,
        "CNI_ARGS": record["args"],
        "CNI_PATH": ":".join(record["path"]),
    }
    request = json.dumps(plugin | ({"prevResult": previous} if previous else {})).encode()
    # Files, since a pipe would kill a plugin that outlives the agent, in the middle of its work.
    with tempfile.TemporaryFile(dir=home) as output, tempfile.TemporaryFile(dir=home) as errors:
        with subprocess.Popen(
            [program],
            env=env,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            pass_fds=[lock],
            start_new_session=True,
        ) as process:
            try:
                process.communicate(request, timeout=PLUGIN_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise HookError(f"{failed} did not end in {PLUGIN_TIMEOUT_S:g}s") from None
        answer, complaint = (os.pread(f.fileno(), MAX_FILE_BYTES, 0) for f in (output, errors))
    if process.returncode:
        why = _error_in(answer) or (complaint or answer).decode(errors="replace").strip()
        raise HookError(f"{failed} failed: {one_line(why[:500]) or f'status {process.returncode}'}")
    return answer


def _error_in(answer: bytes) -> str:
    with contextlib.suppress(AttributeError, RecursionError, ValueError):
        error = json.loads(answer)
        return "; ".join(str(error[key]) for key in ("msg", "details") if error.get(key))
    return ""


def _parse_result(plugin: Json, answer: bytes) -> Json:
    with contextlib.suppress(RecursionError, ValueError):
        if isinstance(result := json.loads(answer), dict):
            return result
    raise HookError(f"cannot read the result of the CNI plugin {plugin['type']}: it is not JSON")


def _read_record(home: Path) -> Json:
    try:
        record: Json = json.loads((home / CNI_RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return record


def _write_record(home: Path, record: Json) -> None:
    with Beneath(home).replacing(CNI_RECORD, mode=0o600) as file:
        file.write(json.dumps(record).encode())
