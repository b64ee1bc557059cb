"""A task's environment, as Nomad builds it, and its config with `${...}` filled in."""

import re
from collections.abc import Iterator, Mapping

import attrs

from corelet.hooks._interface import AllocSetup, TaskHook, TaskSetup
from corelet.hooks._interpolation import Interpolator
from corelet.model import BRIDGE_INTERFACE, AllocatedPort, Allocation, Node, Task, node_variables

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
        fill, task = Interpolator(), setup.task
        node = node_variables(setup.node)
        own_place = {"NOMAD_PARENT_CGROUP": self.cgroup_parent, **_task_variables(setup)}
        own_place.update(_bridge_variables(setup.parent))
        as_written = _with_alloc_variables(own_place, setup.parent.alloc, task, node, fill)

        env = self._inherited(setup)
        env |= {_UNFIT_FOR_A_NAME.sub("_", name): value for name, value in as_written.items()}
        own = _filled(task.env, node | as_written | env, fill)
        return attrs.evolve(setup, env=env | own, unexported=node | as_written)

    def _inherited(self, setup: TaskSetup) -> dict[str, str]:
        filesystem, left_out = setup.capabilities.filesystem, self.denied
        if filesystem == "image":
            return {}
        if filesystem == "chroot":
            left_out |= {"TMPDIR", "PWD"}  # They name folders that the task does not have.
        if filesystem == "chroot" or setup.task.user:
            left_out |= {"HOME", "USER", "LOGNAME"}
        # The agent's NOMAD_* hold its token and its job variables, and would pass for the task's.
        return {
            name: value
            for name, value in self.host_env.items()
            if name not in left_out and not name.startswith("NOMAD_")
        }


class FillConfig(TaskHook):
    """Runs after every hook that adds to the environment."""

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        fill, task = Interpolator(), setup.task
        config = fill.strictly(task.config, setup.variables, task.literals)
        return attrs.evolve(setup, config=config, user=fill.leniently(task.user, setup.variables))


def job_variables(alloc: Allocation, node: Node, task: Task | None) -> dict[str, str]:
    """What `${...}` may name outside a run: in a group's or a task's services and checks."""
    fill, known = Interpolator(), node_variables(node)
    known |= _with_alloc_variables({}, alloc, task, known, fill)
    return known | _filled(task.env if task else {}, known, fill)


def _filled(
    texts: Mapping[str, str], known: Mapping[str, str], fill: Interpolator
) -> dict[str, str]:
    return {fill.leniently(key, known): fill.leniently(text, known) for key, text in texts.items()}


def _with_alloc_variables(
    given: Mapping[str, str],
    alloc: Allocation,
    task: Task | None,
    node: Mapping[str, str],
    fill: Interpolator,
) -> dict[str, str]:
    optional = {"NOMAD_JOB_PARENT_ID": alloc.job.parent_id, "NOMAD_TASK_NAME": task and task.name}
    variables = {
        **given,
        **{name: value for name, value in optional.items() if value},
        "NOMAD_ALLOC_ID": alloc.id,
        "NOMAD_SHORT_ALLOC_ID": alloc.id[:8],
        "NOMAD_ALLOC_NAME": alloc.name,
        "NOMAD_ALLOC_INDEX": str(alloc.index),
        "NOMAD_GROUP_NAME": alloc.group_name,
        "NOMAD_JOB_ID": alloc.job.id,
        "NOMAD_JOB_NAME": alloc.job.name,
        "NOMAD_NAMESPACE": alloc.job.namespace,
        "NOMAD_REGION": node["node.region"],
        "NOMAD_DC": node["node.datacenter"],
    }
    for port in alloc.ports:
        variables.update(_port_variables(port, task.name if task else ""))
    meta = {**alloc.job.meta, **alloc.group.meta, **(task.meta if task else {})}
    for key, value in _filled(meta, {**node, **variables}, fill).items():
        variables[f"NOMAD_META_{key.upper()}"] = variables[f"NOMAD_META_{key}"] = value
    return variables


def _task_variables(setup: TaskSetup) -> dict[str, str]:
    alloc, name, dirs = setup.parent.alloc, setup.task.name, setup.dirs
    resources = alloc.resources[name]
    sees_host = setup.capabilities.filesystem == "none"
    variables = {
        "NOMAD_ALLOC_DIR": dirs.alloc if sees_host else "/alloc",
        "NOMAD_TASK_DIR": dirs.local if sees_host else "/local",
        "NOMAD_SECRETS_DIR": dirs.secrets if sees_host else "/secrets",
        "NOMAD_CPU_LIMIT": resources.cpu_mhz,
        "NOMAD_CPU_CORES": setup.parent.cpus.get(name, ""),
        "NOMAD_MEMORY_LIMIT": resources.memory_mb,
        "NOMAD_MEMORY_MAX_LIMIT": resources.memory_max_mb or None,
    }
    return {key: str(value) for key, value in variables.items() if value is not None}


def _bridge_variables(setup: AllocSetup) -> Iterator[tuple[str, str]]:
    if address := setup.bridge_address:
        for port in setup.alloc.ports:
            yield f"NOMAD_ALLOC_INTERFACE_{port.label}", BRIDGE_INTERFACE
            yield f"NOMAD_ALLOC_IP_{port.label}", address
            yield f"NOMAD_ALLOC_ADDR_{port.label}", f"{address}:{port.inside}"


def _port_variables(port: AllocatedPort, task: str) -> Iterator[tuple[str, str]]:
    is_v6 = ":" in port.host_ip
    address = f"[{port.host_ip}]:{port.value}" if is_v6 else f"{port.host_ip}:{port.value}"
    inner = str(port.inside)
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
