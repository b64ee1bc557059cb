"""How the agent's `client` block configures the bridge and CNI."""

from ipaddress import IPv4Network
from pathlib import Path

import attrs


@attrs.frozen(kw_only=True)
class BridgeSettings:
    name: str = "corelet"
    subnet: IPv4Network = IPv4Network("172.26.64.0/20")  # Nomad's, which jobs may have written in.
    hairpin: bool = False
    maps_every_address: bool = True
    api_port: int = 4646  # Never mapped: the task would get the API's callers, and their token.


@attrs.frozen(kw_only=True)
class CniSettings:
    path: tuple[Path, ...] = (Path("/opt/cni/bin"),)  # Where the plugins are.
    config_dir: Path = Path("/opt/cni/config")
