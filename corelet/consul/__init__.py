"""Consul's HTTP API. Only an agent that is told of a Consul imports this."""

from corelet.consul._client import (
    ConsulClient,
    ConsulError,
    ConsulRefusedError,
    ConsulUnreachableError,
    Indexed,
)
from corelet.consul._host import (
    ATTRIBUTE_PREFIXES,
    agent_service,
    find_nomad_clients,
    find_servers,
    list_local,
    read_attributes,
)
from corelet.consul._services import CHECK_ID_PREFIX, ConsulCheck, ConsulService
from corelet.consul._settings import ConsulSettings
