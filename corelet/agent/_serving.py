"""The settings of the API and the scheduler, from the configuration and the data directory."""

import functools
import ipaddress
import os
from pathlib import Path
from urllib.parse import urlsplit

import attrs
import structlog

from corelet.acl import HostAcl
from corelet.addresses import host_and_port
from corelet.agent._data_dir import DataDir
from corelet.agent.config._agent import AgentConfig, HttpConfig, TlsFiles
from corelet.api import ApiLimits, ApiSettings, HostTokens, TlsSettings, Workloads
from corelet.model import Allocation, Node
from corelet.runtime import Client, DiskUsage
from corelet.runtime.operations import read_disk
from corelet.scheduler import Scheduler, SchedulerSettings

_MAX_SOCKET_PATH_BYTES = 107

log = structlog.get_logger()


def api_settings(http: HttpConfig, data: DataDir) -> ApiSettings:
    """Give the API's settings, making the operator's token if there is none. Blocks."""
    token = operator_token(data.token)
    advertised = urlsplit(f"//{http.advertise}").hostname
    return ApiSettings(
        address=http.address,
        other_addresses=http.other_addresses,
        port=http.port,
        socket_path=http.socket or _usual_socket(data),
        group=None if http.group_id is None else str(http.group_id),
        token=token if http.needs_token else None,
        operator_token=token,
        tls=_tls(http.tls) if http.tls else None,
        allowed_hosts=http.allowed_hosts.union([advertised] if advertised else []),
        limits=ApiLimits(
            connections_per_address=http.connections_per_address, handshake_s=http.handshake_s
        ),
    )


def names_of(node: Node) -> frozenset[str]:
    """Give the names by which a caller with a valid token may call this node."""
    return frozenset(filter(None, (node.name, node.attributes.get("unique.hostname"))))


def live_alloc(client: Client, alloc_id: str) -> Allocation | None:
    """Give an allocation that is not over, and whose identities therefore count."""
    runner = client.runners.get(alloc_id)
    return runner.setup.alloc if runner and not runner.status.is_terminal else None


def with_host_acl(
    settings: ApiSettings, acl: HostAcl, workloads: Workloads, scheduler: Scheduler
) -> ApiSettings:
    return attrs.evolve(
        settings,
        tokens=HostTokens(acl, workloads),
        # A proxy on the host lends its user to strangers, so a host that is in use never is.
        is_new_host=lambda: not (acl.is_bootstrapped or acl.tokens or scheduler.state.jobs),
    )


def collection_settings(config: AgentConfig, data: DataDir) -> SchedulerSettings:
    return attrs.evolve(config.scheduler, disk_usage=functools.partial(_disk_usage, data.allocs))


def advertised_address(http: HttpConfig) -> str:
    """Give the address at which a CLI is to dial this node. ":PORT" is on the node's own."""
    place = http.advertise
    if not place and not ipaddress.ip_address(http.address).is_unspecified:
        return host_and_port(http.address, http.port)
    return place if urlsplit(f"//{place}").port else f"{place}:{http.port}"


def _tls(files: TlsFiles) -> TlsSettings:
    return TlsSettings(
        cert_file=files.cert,
        key_file=files.key,
        ca_file=files.client_ca,
        verify_https_client=files.client_ca is not None,
        only_tls13=files.only_tls13,
    )


def _usual_socket(data: DataDir) -> Path | None:
    if len(os.fsencode(data.socket)) <= _MAX_SOCKET_PATH_BYTES:
        return data.socket
    log.warning(
        f"cannot make the socket {data.socket}: its path is over {_MAX_SOCKET_PATH_BYTES} bytes, "
        'so the API is on TCP only. Choose a shorter one with corelet { socket = "..." }.'
    )
    return None


def operator_token(path: Path) -> str:
    if not path.exists():
        # Renamed into place, so that a crash or a full disk cannot leave half a token.
        temporary = path.with_suffix(".new")
        temporary.unlink(missing_ok=True)
        with open(temporary, "x", opener=functools.partial(os.open, mode=0o600)) as file:
            print(os.urandom(32).hex(), file=file, flush=True)
            os.fsync(file.fileno())
        temporary.rename(path)
    return path.read_text(encoding="utf-8-sig", errors="replace").strip()


def _disk_usage(path: Path) -> DiskUsage:
    disk = read_disk(str(path))
    return DiskUsage(space_percent=disk.used_percent, inodes_percent=disk.inodes_percent)
