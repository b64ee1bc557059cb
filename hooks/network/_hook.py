"""Makes an allocation's network before its first task, and removes it after its last."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import attrs
import structlog
import trio

from corelet.cgroupslib import CgroupError
from corelet.drivers import LINUX_CAPABILITIES, NetworkNamespace
from corelet.hooks._interface import AllocHook, AllocSetup, HookError
from corelet.hooks.environment._variables import filler_for
from corelet.hooks.network import _copies as copies
from corelet.hooks.network import _namespace as namespaces
from corelet.hooks.network._resolver import HOST_FILES, resolv_conf
from corelet.hooks.network._rules import EVERY_ADDRESS, Endpoint, find_program
from corelet.hooks.network._settings import BridgeSettings, CniSettings
from corelet.hooks.storage._beneath import Beneath, why_refused
from corelet.hooks.storage._trees import remove_tree
from corelet.model import (
    CNI_PREFIX,
    Allocation,
    Cni,
    Dns,
    Network,
    Node,
    check_network_names,
    network_of,
)

T = TypeVar("T")

_REAPED = "removed the network of an allocation that has no record"

log = structlog.get_logger()


@attrs.frozen
class Networks(AllocHook):
    """Gives an allocation its network namespace, port mappings and resolver files."""

    settings: BridgeSettings
    directory: Path  # Out of the tasks' reach. Each allocation has a folder in it.
    node: Callable[[], Node]
    cni: CniSettings = CniSettings()
    _limiter: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(1))
    # So that a slow plugin holds up no other kind of network.
    _cni_limiter: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(1))

    async def prerun(self, setup: AllocSetup) -> AllocSetup:
        network = network_of(setup.alloc.group)
        if not (network.is_isolated or network.dns):
            return setup
        node = self.node()
        network = _filled_in(network, setup, node)
        try:
            return await self._in_thread(lambda: self._make(setup, network, node), network.mode)
        except OSError as error:
            raise HookError(f"cannot make the group's network: {why_refused(error)}") from error
        except CgroupError as error:
            raise HookError(str(error)) from error

    async def postrun(self, setup: AllocSetup) -> None:
        network = network_of(setup.alloc.group)
        if network.is_isolated or network.dns:
            await self._in_thread(lambda: _remove(self.directory / setup.alloc.id), network.mode)

    async def destroy(self, setup: AllocSetup) -> None:
        await self.postrun(setup)  # It may have failed the first time.

    async def reap(self, live_alloc_ids: frozenset[str]) -> None:
        node_id = self.node().id
        await self._in_thread(lambda: self._reap(node_id, live_alloc_ids))

    async def _in_thread(self, work: Callable[[], T], mode: str = "") -> T:
        limiter = self._cni_limiter if mode.startswith(CNI_PREFIX) else self._limiter
        return await trio.to_thread.run_sync(namespaces.in_own_thread, work, limiter=limiter)

    def _reap(self, node_id: str, live_alloc_ids: frozenset[str]) -> None:
        keep = set(live_alloc_ids)
        lost = {home.name for home in self.directory.glob("*")} - keep
        # An older copy of the data directory has no home for what was started since.
        for home in copies.homes_elsewhere(self.directory):
            if home.name not in keep | lost and copies.node_of(home) == node_id:
                if copies.has_processes(home):  # Not ours, then: that copy is in use.
                    keep.add(home.name)
                else:
                    lost.add(home.name)
        for alloc_id in sorted(lost):
            with _logged(alloc_id=alloc_id):
                _remove(self.directory / alloc_id)
                log.warning(_REAPED, alloc_id=alloc_id)
        has_bridge = any(name == self.settings.name for _, name in socket.if_nameindex())
        if has_bridge and "bridge" not in why_no_namespaces():
            from corelet.hooks.network import _bridge

            with _logged(bridge=self.settings.name):
                for alloc_id in _bridge.reap(self.settings.name, node_id, keep):
                    log.warning(_REAPED, alloc_id=alloc_id)

    def _make(self, setup: AllocSetup, network: Network, node: Node) -> AllocSetup:
        home = self.directory / setup.alloc.id
        home.mkdir(parents=True, exist_ok=True)
        dns = network.dns
        if network.is_isolated:
            namespace, offered = self._make_namespace(home, setup.alloc, network, node)
            setup, dns = attrs.evolve(setup, network=namespace), dns or offered
        texts = [
            path.read_text(errors="replace") for path in map(Path, HOST_FILES) if path.exists()
        ]
        text = resolv_conf(dns, texts, is_bridged=network.is_isolated and network.mode != "none")
        if text is not None:
            setup = attrs.evolve(setup, resolv_conf=_write_once(home / "resolv.conf", text))
        return setup

    def _make_namespace(
        self, home: Path, alloc: Allocation, network: Network, node: Node
    ) -> tuple[NetworkNamespace, Dns | None]:
        """Make and connect it. A CNI network may also offer name servers."""
        from corelet.hooks.network import _bridge, _links  # pyroute2 takes 8 MB.

        path, address, ipv6_address, hosts, dns = home / copies.MOUNT, "127.0.0.1", "", None, None
        copies.take_over(home)
        if not namespaces.exists(path):
            (home / "hosts").unlink(missing_ok=True)  # After a reboot the address may differ.
            _leave_cni(home, is_strict=False)
            namespaces.create(path)
        copies.write_record(home, node.id)
        namespaces.inside(path, _links.raise_loopback)
        namespaces.inside(path, namespaces.open_to_every_user)
        ports = host_endpoints(alloc, node, self.settings)
        if network.mode == "bridge":
            # The configuration may name another by the time that this one is left.
            name = _write_once(home / "bridge", self.settings.name).read_text()
            settings = attrs.evolve(self.settings, name=name)
            address = _bridge.join(settings, path, ports, node_id=node.id, alloc_id=alloc.id)
        elif network.mode.startswith(CNI_PREFIX):
            from corelet.hooks.network import _cni

            if any(port == self.settings.api_port for _, port in ports):
                port = self.settings.api_port
                raise HookError(f"cannot map port {port}: the agent's API has it. Choose another.")
            name, args = network.mode.removeprefix(CNI_PREFIX), cni_args(network, alloc, node)
            joined = _cni.join(self.cni, name, home, ports, args)
            address, ipv6_address, dns = joined.address, joined.ipv6_address, joined.dns
        if network.hostname:
            text = f"127.0.0.1 localhost\n::1 localhost\n{address} {network.hostname}\n"
            hosts = _write_once(home / "hosts", text)
        namespace = NetworkNamespace(
            path=path,
            address=address,
            ipv6_address=ipv6_address,
            hostname=network.hostname,
            hosts=hosts,
        )
        return namespace, dns


def cni_args(network: Network, alloc: Allocation, node: Node) -> dict[str, str]:
    """Give Nomad's arguments, which a job cannot replace, and those of its `cni` block."""
    own = {
        "IgnoreUnknown": "true",
        "NOMAD_ALLOC_ID": alloc.id,
        "NOMAD_GROUP_NAME": alloc.group_name,
        "NOMAD_JOB_ID": alloc.job.id,
        "NOMAD_NAMESPACE": alloc.job.namespace,
        "NOMAD_REGION": node.region,
    }
    given = {key: value for key, value in (network.cni or Cni()).args.items() if key not in own}
    # A job's or a group's name may hold a separator, and there is no way to quote one.
    return {key: value for key, value in own.items() if not {*value} & {*";=\0"}} | given


def why_no_namespaces() -> dict[str, str]:
    """Give the reason and the fix for each network mode that this host lacks. Blocks."""
    held = int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16)
    needed = sum(1 << LINUX_CAPABILITIES.index(name) for name in ("net_admin", "sys_admin"))
    if os.geteuid() != 0 or held & needed != needed:
        why = "it needs root, with net_admin and sys_admin. Run corelet so, or remove `mode`."
        return dict.fromkeys(("bridge", "none"), why)
    return {} if find_program("nft") else {"bridge": "this host has no nft. Install nftables."}


def host_endpoints(alloc: Allocation, node: Node, settings: BridgeSettings) -> dict[Endpoint, int]:
    """Map host ports to inner ones, on every address if placement had only one to choose."""
    offered = [address for address in node.addresses if ":" not in address]
    is_wide = settings.maps_every_address and not node.host_networks
    endpoints = {}
    for port in alloc.ports:
        widens = is_wide and offered == [port.host_ip] and not port.host_ip.startswith("127.")
        address = EVERY_ADDRESS if widens else port.host_ip
        endpoints[address, port.value] = port.inside
    return endpoints


def _filled_in(network: Network, setup: AllocSetup, node: Node) -> Network:
    fill = filler_for(setup.alloc, node, None, {"NOMAD_ALLOC_DIR": str(setup.directory / "alloc")})
    cni = network.cni and Cni(args={key: fill(text) for key, text in network.cni.args.items()})
    dns = network.dns and Dns(
        **{name: tuple(map(fill, texts)) for name, texts in attrs.asdict(network.dns).items()}
    )
    network = attrs.evolve(network, hostname=fill(network.hostname), dns=dns, cni=cni)
    for problem in check_network_names(network, filled_in=True):
        raise HookError(problem.message)
    return network


def _write_once(path: Path, text: str) -> Path:
    """Write a file unless it exists: replacing it would take its mount from the running tasks."""
    if not path.exists():
        with Beneath(path.parent).replacing(path.name, mode=0o644) as file:
            file.write(text.encode())
    return path


def _remove(home: Path) -> None:
    others = copies.other_homes(home)
    if home.is_dir():
        copies.take_over(home)
    for folder in (*others, home):
        if (folder / "bridge").exists():
            from corelet.hooks.network import _bridge

            _bridge.leave((folder / "bridge").read_text(), folder / copies.MOUNT)
        _leave_cni(folder, is_strict=True)
        namespaces.remove(folder / copies.MOUNT)
    remove_tree(home)


def _leave_cni(home: Path, *, is_strict: bool) -> None:
    if (home / copies.CNI_RECORD).exists():
        from corelet.hooks.network import _cni

        _cni.leave(home, is_strict=is_strict)


@contextlib.contextmanager
def _logged(**about: str) -> Iterator[None]:
    """Log a failure to remove a network, so that it holds up neither the others nor the start."""
    try:
        yield
    except (OSError, HookError, CgroupError) as error:
        log.error("cannot remove a network that has no record", reason=str(error), **about)
