"""Consul's HTTP API. Only an agent that is told of a Consul imports this."""

from corelet.consul._client import (
    ConsulClient,
    ConsulError,
    ConsulRefusedError,
    ConsulUnreachableError,
    Indexed,
)
from corelet.consul._settings import ConsulSettings
