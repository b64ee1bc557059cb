"""Wires the cluster's part to the agent. Imported only by an agent that has servers."""

import attrs
import structlog
import trio

from corelet.agent._cluster_config import ClusterConfig
from corelet.agent._config import AgentConfig, ConfigError
from corelet.agent._data_dir import DataDir
from corelet.agent._serving import collection_settings
from corelet.cluster import Cluster, ClusterSettings
from corelet.cluster.acl import Acl
from corelet.cluster.calls import Calls
from corelet.cluster.link import CertificateError, JoinError, Link
from corelet.runtime import Store
from corelet.runtime.operations import Operations

log = structlog.get_logger()


@attrs.define(eq=False)
class Joining:
    _config: AgentConfig
    _own: ClusterConfig
    _data: DataDir
    link: Link = attrs.field(init=False)
    acl: Acl = attrs.field(init=False)
    cluster: Cluster = attrs.field(init=False)  # Once `restore` has returned.

    def __attrs_post_init__(self) -> None:
        self.link = Link(self._own.link)
        self.acl = Acl(self.link, enabled=self._config.http.needs_token)

    async def load_certificates(self) -> None:
        try:
            await self.link.reload_certificates()
        except CertificateError as error:
            raise ConfigError(str(error)) from None

    async def restore(self, store: Store, node_id: str) -> Cluster:
        client = self._config.client
        settings = ClusterSettings(
            check_job=client.problems_with,
            introduction=self._introduction_token,
            meta=client.node.meta,
            collection=collection_settings(self._config, self._data),
            max_allocs=self._own.max_allocs,
        )
        self.cluster = Cluster(self.link, settings, store, node_id)
        await self.cluster.restore()
        return self.cluster

    async def serve_link(self, operations: Operations) -> None:
        try:
            await self.link.serve(Calls(operations, self.acl, self.cluster).handle)
        except JoinError as error:
            raise ConfigError(str(error)) from None

    async def leave(self, *, is_interrupt: bool) -> None:
        own = self._own
        if own.drain and (own.leave_on_interrupt if is_interrupt else own.leave_on_terminate):
            await self.cluster.drain(own.drain)

    async def _introduction_token(self) -> str:
        """The file is read each time, so that putting it there is all that it takes."""
        if self._own.introduction_token:
            return self._own.introduction_token.strip()
        path = trio.Path(self._data.introduction_token)
        try:
            return (await path.read_text(encoding="utf-8-sig", errors="replace")).strip()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                log.warning(f"cannot read the introduction token {path}: {error.strerror}")
            return ""
