"""The settings of the part that runs tasks, under `corelet run` and in an agent alike."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from corelet.cgroupslib import NO_CPUS, CpuSet
from corelet.hooks import (
    DENIED_VARIABLES,
    ArtifactSettings,
    BridgeSettings,
    DeniedUsers,
    HookChecks,
)
from corelet.hooks.templates import TemplateSettings
from corelet.model import Job, Problem
from corelet.runtime import (
    DriverBinary,
    DriverFindings,
    NodeSettings,
    capabilities_of,
    check_driver_configs,
)

if TYPE_CHECKING:  # Each is imported only by an agent that uses it.
    from corelet.consul import ConsulSettings
    from corelet.vault import VaultSettings

DRIVER_NOT_ALLOWED = "driver.allowlist or driver.denylist in client.options rules it out"


@attrs.frozen(kw_only=True)
class ClientConfig:
    """The `client`, `plugin` and `corelet` settings that decide how tasks are run."""

    node: NodeSettings = NodeSettings()
    cgroup_parent: str = "corelet"
    has_cgroup_parent: bool = False  # The configuration names one, so `corelet run` uses it too.
    reservable_cpus: CpuSet | None = None  # None for all.
    host_cpus: CpuSet = NO_CPUS  # Kept for the host: no task runs on them.
    host_level: bool = False  # Close reserved cpus to the whole machine.
    pids_limit: int = 0  # For each task. 0 for a share of what the kernel allows.
    max_kill_timeout_s: float = 0  # 0 is no limit.
    chroot_env: Mapping[str, str] | None = None
    denied_env: frozenset[str] = DENIED_VARIABLES
    denied_users: DeniedUsers = DeniedUsers()
    allowed_drivers: frozenset[str] = frozenset()  # Empty for all.
    denied_drivers: frozenset[str] = frozenset()
    bridge: BridgeSettings = BridgeSettings()
    artifacts: ArtifactSettings = ArtifactSettings()
    registers_consul_services: bool = False
    consul: "ConsulSettings | None" = None
    vault: "VaultSettings | None" = None
    templates: TemplateSettings = TemplateSettings()
    disable_remote_exec: bool = False
    # Each `plugin` block's `config`, as Nomad's JSON would hold it.
    plugins: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    # Nomad's own plugins. They are found once, so a reload does not compare them.
    driver_binaries: tuple[DriverBinary, ...] = attrs.field(default=(), eq=False)

    def check_job(self, job: Job) -> DriverFindings:
        """Find the problems that the drivers and the hooks have with a job. Blocks."""
        findings = check_driver_configs(job, self.plugins, self.driver_binaries)
        hooks = HookChecks(
            capabilities_of=lambda driver: capabilities_of(driver, self.driver_binaries),
            registers_consul_services=self.registers_consul_services,
            has_consul=self.consul is not None,
            has_vault=self.vault is not None,
            functions=self.templates.policy(
                has_consul=self.consul is not None, has_vault=self.vault is not None
            ),
        )
        return attrs.evolve(findings, refusals=(*findings.refusals, *hooks.refusals(job)))

    def problems_with(self, job: Job) -> Sequence[Problem]:
        """Give every reason not to run a job on this host. Blocks."""
        findings = self.check_job(job)
        return (*findings.mistakes, *findings.refusals)

    def allows_driver(self, name: str) -> bool:
        return name in (self.allowed_drivers or {name}) - self.denied_drivers

    def allowed_cpus(self, online: CpuSet) -> CpuSet:
        return (online if self.reservable_cpus is None else self.reservable_cpus) - self.host_cpus

    def for_one_user(self) -> "ClientConfig":
        """Turn `raw_exec` on and put ports on loopback, for an operator who runs their own jobs."""
        raw_exec = {"enabled": True, **self.plugins.get("raw_exec", {})}
        node = attrs.evolve(self.node, network_interface=self.node.network_interface or "lo")
        return attrs.evolve(self, node=node, plugins={**self.plugins, "raw_exec": raw_exec})
