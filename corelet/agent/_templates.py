"""Wires templates to their data sources. Those of Consul and Vault are imported only if used."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from corelet import hooks
from corelet.acl import HostAcl
from corelet.concurrency import keep_running
from corelet.hooks.templates import TemplateSettings
from corelet.registry import Catalogue, Variables
from corelet.store import Store

if TYPE_CHECKING:
    from corelet.cluster import Cluster
    from corelet.consul import ConsulClient
    from corelet.hooks.templates.consul import ConsulSources
    from corelet.hooks.templates.vault import VaultSources
    from corelet.vault import Sessions


class TemplateResources:
    """The hook that renders templates, with its process and its data sources.

    `consul` is the client, and what gives the token of an allocation's task.
    """

    def __init__(
        self,
        settings: TemplateSettings,
        store: Store,
        catalogue: Catalogue,
        variables: Variables | None,
        *,
        cluster: "Cluster | None",
        acl: HostAcl | None = None,
        consul: "tuple[ConsulClient, Callable[[str, str], str]] | None" = None,
        vault: "Sessions | None" = None,
    ) -> None:
        self.sources = dict(hooks.host_data_sources(catalogue, variables, acl))
        if cluster:
            give = functools.partial(cluster.lookups.data_source_of, retry=settings.nomad_retry)
            self.sources = dict.fromkeys(("services", "variables"), give)
        self._remote: dict[str, ConsulSources | VaultSources] = {}
        if consul:
            from corelet.hooks.templates import consul as of_consul

            self._remote["consul"] = of_consul.ConsulSources(*consul, settings)
        if vault:
            from corelet.hooks.templates import vault as of_vault

            self._remote["vault"] = of_vault.VaultSources(vault, store, settings)
        self.sources |= {name: remote.data_source_of for name, remote in self._remote.items()}
        policy = settings.policy(has_consul=consul is not None, has_vault=vault is not None)
        self.renderer = hooks.Renderer(policy)
        self.hook = hooks.Templates(self.renderer, store, self.sources, settings)
        self.alloc_hooks = (*self._remote.values(), self.hook.for_allocs())

    async def start(self, nursery: trio.Nursery) -> None:
        await self.hook.restore()
        for name, remote in self._remote.items():
            await remote.restore()
            nursery.start_soon(keep_running, f"the templates' reads of {name}", remote.serve)
        nursery.start_soon(keep_running, "the renderer", self.renderer.serve)
