"""Wires the cluster's part to the agent. Imported only by an agent that has servers."""

import ssl
from collections.abc import Sequence

import attrs
import structlog
import trio
from starlette.routing import BaseRoute

from corelet.agent._data_dir import DataDir
from corelet.agent._serving import collection_settings
from corelet.agent.config._agent import AgentConfig, ConfigError
from corelet.agent.config._cluster import ClusterConfig
from corelet.api import ApiSettings, Workloads
from corelet.api.joined import ClusterTokens, Proxy, joined_routes
from corelet.cluster import Cluster, ClusterSettings
from corelet.cluster.acl import Acl
from corelet.cluster.calls import CallHandler
from corelet.cluster.rpc import (
    CertificateError,
    JoinError,
    RpcClient,
    load_certificates,
    parse_address,
)
from corelet.runtime.operations import Operations
from corelet.store import Store

_NOMAD_HTTP_PORT = 4646

log = structlog.get_logger()


class Joining:
    """The steps that an agent takes only if it has servers."""

    def __init__(self, agent: AgentConfig, config: ClusterConfig, data: DataDir) -> None:
        self._agent, self._config, self._data = agent, config, data
        self._rpc = RpcClient(config.rpc)
        self._acl = Acl(self._rpc, enabled=agent.http.needs_token, ttl_s=config.acl_ttl_s)
        self._http_tls: ssl.SSLContext | None = None

    async def load_certificates(self) -> None:
        try:
            await self._rpc.reload_certificates()
            if tls := self._config.http_tls:
                self._http_tls = await trio.to_thread.run_sync(load_certificates, tls)
        except CertificateError as error:
            raise ConfigError(str(error)) from None

    async def restore(self, store: Store, node_id: str) -> Cluster:
        client = self._agent.client
        settings = ClusterSettings(
            check_job=client.problems_with,
            introduction=self._introduction_token,
            meta=client.node.meta,
            collection=collection_settings(self._agent, self._data),
            max_allocs=self._config.max_allocs,
            serves_tls=self._agent.http.tls is not None,
            http_tls=lambda: self._http_tls,
        )
        cluster = Cluster(self._rpc, settings, store, node_id)
        await cluster.restore()
        return cluster

    async def serve_rpc(self, cluster: Cluster, operations: Operations) -> None:
        try:
            await self._rpc.serve(CallHandler(operations, self._acl, cluster).handle)
        except JoinError as error:
            raise ConfigError(str(error)) from None

    def join_api(
        self,
        routes: Sequence[BaseRoute],
        settings: ApiSettings,
        operations: Operations,
        workloads: Workloads,
    ) -> tuple[list[BaseRoute], ApiSettings]:
        """Guard the node's routes with the cluster's tokens, and proxy the servers' routes."""
        tokens = ClusterTokens(self._acl, workloads)
        name = f"server.{self._config.rpc.region}.nomad"
        proxy = Proxy(self._server_urls, lambda: self._http_tls, server_name=name)
        joined = joined_routes(routes, operations, proxy)
        return joined, attrs.evolve(settings, tokens=tokens)

    def _server_urls(self) -> Sequence[str]:
        """Give the servers' HTTP addresses. No RPC names their ports, so the usual is assumed."""
        if self._config.http_urls:
            return self._config.http_urls
        known = self._rpc.statistics()
        scheme = "https" if self._config.http_tls or self._agent.http.tls else "http"
        found = map(parse_address, filter(None, (known.server, *known.known_servers)))
        servers = dict.fromkeys(attrs.evolve(server, port=_NOMAD_HTTP_PORT) for server in found)
        return [f"{scheme}://{server}" for server in servers]

    async def leave(self, cluster: Cluster, *, is_interrupt: bool) -> None:
        """Drain the node, if the configuration asks for that on this signal."""
        config = self._config
        leaves = config.leave_on_interrupt if is_interrupt else config.leave_on_terminate
        if config.drain and leaves:
            await cluster.drain(config.drain)

    async def _introduction_token(self) -> str:
        """Give the token. Its file is read at each try, so adding it needs no restart."""
        if given := self._config.introduction_token:
            return given.strip()
        path = trio.Path(self._data.introduction_token)
        try:
            return (await path.read_text(encoding="utf-8-sig", errors="replace")).strip()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                log.warning(f"cannot read the introduction token {path}: {error.strerror}")
            return ""
