"""The address and the port of a service or a check, by its `address_mode`. No I/O."""

from collections.abc import Callable

import attrs

from corelet.hooks._interface import AllocSetup, HookError, RunningTask
from corelet.model import AllocatedPort, Check, Service, Task, network_of, quote

_LOOPBACK = "127.0.0.1"
_LAST_PORT = 65535


@attrs.frozen
class Addresses:
    """Where the services of one task, or of a group, can be reached."""

    _setup: AllocSetup
    _task: Task | None
    _running: RunningTask | None  # The task's run, for the address that its driver gave it.
    _fill: Callable[[str], str]

    def of_service(self, service: Service) -> tuple[str, int]:
        """Give the host, which is blank if the job names none, and the port. May raise."""
        label, mode, running = self._fill(service.port_label), service.address_mode, self._running
        if mode in ("", "auto") and not service.address and running and running.driver_address:
            mode = "driver" if running.driver_advertises else "host"
        return self._find(mode, label, self._fill(service.address))

    def of_check(self, service: Service, check: Check) -> tuple[str, int]:
        """As in Nomad, a check takes its service's port and `address`, but not its mode."""
        label = self._fill(check.port_label or service.port_label)
        host, port = self._find(check.address_mode, label, self._fill(service.address))
        return host or _LOOPBACK, port

    def _find(self, mode: str, label: str, address: str) -> tuple[str, int]:
        ports = self._setup.alloc.ports
        own = [port for port in ports if port.task in ("", self._task and self._task.name)]
        port = next((port for port in own if port.label == label), None)
        if mode in ("alloc", "alloc_ipv6"):
            return self._alloc_address(mode), port.inside if port else _number(label)
        if mode == "driver":
            return self._driver_address(), self._driver_port(label, port)
        if port:
            return address or port.host_ip, port.value
        # With no port, there is an address only if it is plain which one is meant.
        hosts = {port.host_ip for port in own}
        return address or (hosts.pop() if len(hosts) == 1 and not label else ""), _number(label)

    def _alloc_address(self, mode: str) -> str:
        network, setup = self._setup.network, self._setup
        is_ipv6 = mode == "alloc_ipv6"
        if address := (network and network.ipv6_address) if is_ipv6 else setup.bridge_address:
            return address
        network_mode = quote(network_of(setup.alloc.group).mode or "host")
        raise HookError(
            f"cannot use address_mode = {quote(mode)}: the network mode {network_mode} gave the "
            f"allocation no {'IPv6 ' * is_ipv6}address of its own. Use another of either."
        )

    def _driver_address(self) -> str:
        if (
            address := (self._running and self._running.driver_address)
            or self._setup.bridge_address
        ):
            return address
        raise HookError(
            'cannot use address_mode = "driver": the driver gave the task no address of its own. '
            'Write "host", or give the task a network.'
        )

    def _driver_port(self, label: str, port: AllocatedPort | None) -> int:
        if self._running and label in self._running.driver_ports:
            return self._running.driver_ports[label]
        return port.inside if port else _number(label)


def _number(label: str) -> int:
    if not label:
        return 0
    if label.isascii() and label.isdecimal() and len(label) <= 5 and 0 < int(label) <= _LAST_PORT:
        return int(label)
    raise HookError(
        f"cannot find a service's port {quote(label)}: declare it in the group's network block"
    )
