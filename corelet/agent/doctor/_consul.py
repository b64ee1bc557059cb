"""Asks the configured Consul what an agent would find there."""

import contextlib

import attrs
import trio

from corelet.consul import (
    ConsulClient,
    ConsulError,
    ConsulRefusedError,
    ConsulSettings,
    find_nomad_clients,
    read_attributes,
)

_SHARED_COST = "It removes every task's service that it does not know, corelet's too, every 30 s."
_SHARED_FIX = ("# Stop Nomad's client, or give one of the two a Consul agent of its own.",)


@attrs.frozen
class ConsulFinding:
    summary: str
    cost: str = ""  # Blank if all is well.
    fix: tuple[str, ...] = ()


def examine_consul(settings: ConsulSettings, nomad_pids: list[int]) -> list[ConsulFinding]:
    """`nomad_pids` are the Nomad clients on this host, which need not advertise themselves."""
    try:
        version, clients = trio.run(_ask, settings)
    except ConsulRefusedError as error:
        fix = ("# Give consul { token } the rights agent:read, node:read and service:write.",)
        return [ConsulFinding(str(error), "Services cannot be registered or checked.", fix)]
    except ConsulError as error:
        fix = ("# Start Consul's agent on this host, or correct consul { address }.",)
        return [ConsulFinding(str(error), "Tasks run, and their services wait for Consul.", fix)]
    findings = [ConsulFinding(f"Consul {version} answers at {settings.address}")]
    if clients:
        summary = "a Nomad client has registered with this Consul agent"
        findings.append(ConsulFinding(summary, _SHARED_COST, _SHARED_FIX))
    elif nomad_pids:
        summary = f"a Nomad client (pid {nomad_pids[0]}) runs here, and may use this Consul agent"
        findings.append(ConsulFinding(summary, _SHARED_COST, _SHARED_FIX))
    return findings


async def _ask(settings: ConsulSettings) -> tuple[str, list[str]]:
    async with contextlib.aclosing(ConsulClient(settings)) as client:
        attributes = await read_attributes(client)
        return attributes.get("consul.version", "of no version"), await find_nomad_clients(client)
