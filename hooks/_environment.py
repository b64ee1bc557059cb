"""A task's environment, as Nomad builds it, and its config with `${...}` filled in."""

import re
from collections.abc import Iterator, Mapping

import attrs

from corelet.hooks._interface import TaskHook, TaskSetup
from corelet.hooks._interpolation import Interpolator
from corelet.model import AllocatedPort, node_variables

# The agent's own credentials, which its tasks do not inherit.
DENIED_VARIABLES = frozenset(
    {
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "CONSUL_HTTP_TOKEN",
        "CONSUL_TOKEN",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "NOTIFY_SOCKET",
        "VAULT_TOKEN",
    }
)

_UNFIT_FOR_A_NAME = re.compile(r"[^A-Za-z0-9_.]")


@attrs.frozen
class Environment(TaskHook):
    host_env: Mapping[str, str]
    cgroup_parent: str
    denied: frozenset[str] = DENIED_VARIABLES

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        fill = Interpolator()
        node = node_variables(setup.node)
        alloc, task = setup.parent.alloc, setup.task

        as_written = {"NOMAD_PARENT_CGROUP": self.cgroup_parent, **_task_variables(setup)}
        for port in alloc.ports:
            as_written.update(_port_variables(port, task.name))
        known = node | as_written
        for key, value in {**alloc.job.meta, **alloc.group.meta, **task.meta}.items():
            key, value = fill.leniently(key, known), fill.leniently(value, known)
            as_written[f"NOMAD_META_{key.upper()}"] = as_written[f"NOMAD_META_{key}"] = value

        env = self._inherited() if setup.capabilities.filesystem != "image" else {}
        env |= {_UNFIT_FOR_A_NAME.sub("_", name): value for name, value in as_written.items()}
        known = node | as_written | env
        own = {fill.leniently(k, known): fill.leniently(v, known) for k, v in task.env.items()}
        config = fill.strictly(task.config, known | own, task.literals)
        user = fill.leniently(task.user, known | own)
        return attrs.evolve(setup, env=env | own, config=config, user=user)

    def _inherited(self) -> dict[str, str]:
        # The agent's NOMAD_* hold its token and its job variables, and would pass for the task's.
        return {
            name: value
            for name, value in self.host_env.items()
            if name not in self.denied and not name.startswith("NOMAD_")
        }


def _task_variables(setup: TaskSetup) -> dict[str, str]:
    alloc, name, dirs = setup.parent.alloc, setup.task.name, setup.dirs
    resources = alloc.resources[name]
    sees_host = setup.capabilities.filesystem == "none"
    variables = {
        "NOMAD_ALLOC_DIR": dirs.alloc if sees_host else "/alloc",
        "NOMAD_TASK_DIR": dirs.local if sees_host else "/local",
        "NOMAD_SECRETS_DIR": dirs.secrets if sees_host else "/secrets",
        "NOMAD_ALLOC_ID": alloc.id,
        "NOMAD_SHORT_ALLOC_ID": alloc.id[:8],
        "NOMAD_ALLOC_NAME": alloc.name,
        "NOMAD_ALLOC_INDEX": alloc.index,
        "NOMAD_TASK_NAME": name,
        "NOMAD_GROUP_NAME": alloc.group_name,
        "NOMAD_JOB_ID": alloc.job.id,
        "NOMAD_JOB_NAME": alloc.job.name,
        "NOMAD_JOB_PARENT_ID": alloc.job.parent_id or None,
        "NOMAD_NAMESPACE": alloc.job.namespace,
        "NOMAD_REGION": setup.node.region,
        "NOMAD_DC": setup.node.datacenter,
        "NOMAD_CPU_LIMIT": resources.cpu_mhz,
        "NOMAD_CPU_CORES": setup.parent.cpus.get(name, ""),
        "NOMAD_MEMORY_LIMIT": resources.memory_mb,
        "NOMAD_MEMORY_MAX_LIMIT": resources.memory_max_mb or None,
    }
    return {key: str(value) for key, value in variables.items() if value is not None}


def _port_variables(port: AllocatedPort, task: str) -> Iterator[tuple[str, str]]:
    is_v6 = ":" in port.host_ip
    address = f"[{port.host_ip}]:{port.value}" if is_v6 else f"{port.host_ip}:{port.value}"
    inner = str(port.to if port.to > 0 else port.value)
    # Another task's own port is known by that task's name too.
    label = port.label if port.task in ("", task) else f"{port.task}_{port.label}"
    for prefix, value in (
        ("PORT", inner),
        ("ALLOC_PORT", inner),
        ("HOST_PORT", str(port.value)),
        ("IP", port.host_ip),
        ("IPv6" if is_v6 else "IPv4", port.host_ip),
        ("HOST_IP", port.host_ip),
        ("ADDR", address),
        ("HOST_ADDR", address),
    ):
        yield f"NOMAD_{prefix}_{label}", value
