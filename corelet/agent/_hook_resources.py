"""Makes what the hooks need that has saved state, a background task or a process of its own."""

import os
from typing import TYPE_CHECKING

import trio

from corelet import hooks
from corelet.acl import HostAcl
from corelet.agent._data_dir import DataDir
from corelet.agent._templates import TemplateResources
from corelet.agent.config._client import ClientConfig
from corelet.concurrency import keep_running
from corelet.identity import HostSigner
from corelet.registry import Catalogue, Variables
from corelet.runtime import Fingerprint
from corelet.store import Store

if TYPE_CHECKING:  # Each is imported only by an agent that uses it.
    from corelet.agent._vault import VaultResources
    from corelet.cluster import Cluster
    from corelet.hooks.consul import ConsulResources


class HookResources:
    """What the lists in `_hooks` are built from. It is made before the cpus and the node."""

    def __init__(
        self,
        config: ClientConfig,
        data: DataDir,
        store: Store,
        cluster: "Cluster | None",
        *,
        has_variables: bool,
        has_tmpfs: bool,
    ) -> None:
        self.config, self.data, self.cluster, self.has_tmpfs = config, data, cluster, has_tmpfs
        self.catalogue, self.variables = Catalogue(store), Variables(store)
        self.host_signer, self.acl = HostSigner(store), HostAcl(store)
        self.signer = cluster.signer if cluster else self.host_signer
        self.identities = hooks.Identities(self.signer, store)
        self.task_api = hooks.TaskApi() if has_variables else None  # `corelet run` has no API.
        self.check_results = hooks.CheckResults(store)
        self.vault: VaultResources | None = None
        if config.vault:
            from corelet.agent import _vault

            self.vault = _vault.VaultResources(config.vault, self.identities, store)
        self.fingerprints: list[Fingerprint] = [self.vault.fingerprint] if self.vault else []
        self.consul: ConsulResources | None = None
        if config.consul:
            from corelet.hooks import consul

            results = self.check_results
            self.consul = consul.ConsulResources(config.consul, store, self.identities, results)
            self.fingerprints.append(self.consul.fingerprint)
        self.templates = TemplateResources(
            config.templates,
            store,
            self.catalogue,
            self.variables if has_variables else None,
            cluster=cluster,
            acl=self.acl,
            consul=(self.consul.client, self.consul.task_token) if self.consul else None,
            vault=self.vault.sessions if self.vault else None,
        )
        sources = self.templates.sources
        secrets: dict[str, hooks.Provider] = {"nomad": hooks.VariableSecrets(sources["variables"])}
        if self.vault:
            secrets["vault"] = self.vault.secrets
        self.secret_blocks = hooks.SecretBlocks(secrets)
        self.artifact_store = hooks.ArtifactStore(data.artifacts)
        self.artifacts = hooks.Artifacts(config.artifacts, self.artifact_store, dict(os.environ))
        self.disk_guard = hooks.DiskGuard(data.allocs)

    async def start(self, nursery: trio.Nursery) -> None:
        for saved in (self.catalogue, self.variables, self.check_results):
            await saved.restore()
        for part in (self.host_signer, self.identities, self.acl):
            await part.restore()
        if self.consul:
            await self.consul.start(nursery)
        if self.vault:
            await self.vault.start(nursery)
        await self.templates.start(nursery)
        nursery.start_soon(keep_running, "the disk guard", self.disk_guard.serve)

    def pids(self) -> tuple[int, ...]:
        return *self.templates.renderer.pids, *self.artifacts.pids()
