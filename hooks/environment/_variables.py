"""The variables that a job gives its tasks and services, as Nomad names them.

`corelet/jobspec/references/_possible_names.py` lists the same names, for checking a job file.
"""

import functools
from collections.abc import Callable, Iterator, Mapping

import attrs

from corelet.addresses import host_and_port
from corelet.hooks._interface import AllocSetup, TaskSetup
from corelet.hooks.environment._interpolation import Interpolator
from corelet.jobspec import exported_name, meta_keys_by_name, names_in
from corelet.model import BRIDGE_INTERFACE, AllocatedPort, Allocation, Node, Task, node_variables


@attrs.frozen(kw_only=True)
class JobVariables:
    env: dict[str, str]
    unexported: dict[str, str]  # The node's, secrets, and `NOMAD_*` as the job spells them.
    unresolved: list[tuple[str, str]]  # Each name that was left as text, with "meta" or "env".


def job_variables(alloc: Allocation, node: Node, task: Task | None) -> dict[str, str]:
    """Give what `${...}` may name outside a run, as in services and checks."""
    found = _variables(alloc, node, task, _limits(alloc, task.name) if task else {}, {}, {})
    return found.unexported | found.env


def filler_for(
    alloc: Allocation, node: Node, task: Task | None, env: Mapping[str, str] | None = None
) -> Callable[[str], str]:
    """Give a function that fills in `${...}` from `job_variables`, and from a run's `env`."""
    values = {**job_variables(alloc, node, task), **(env or {})}
    return functools.partial(Interpolator().leniently, values=values)


def run_variables(
    setup: TaskSetup, cgroup_parent: str, inherited: Mapping[str, str]
) -> JobVariables:
    """Give the environment of one run, laid over what it inherits from the agent."""
    parent, name, dirs = setup.parent, setup.task.name, setup.dirs
    sees_host = setup.capabilities.filesystem == "none"
    of_run = {
        **setup.env,  # Its identities and tokens.
        "NOMAD_PARENT_CGROUP": cgroup_parent,
        "NOMAD_ALLOC_DIR": str(dirs.alloc) if sees_host else "/alloc",
        "NOMAD_TASK_DIR": str(dirs.local) if sees_host else "/local",
        "NOMAD_SECRETS_DIR": str(dirs.secrets) if sees_host else "/secrets",
        "NOMAD_CPU_CORES": str(parent.cpus.get(name, "")),
        **_limits(parent.alloc, name),
        **dict(_bridge_variables(parent)),
    }
    env = {**inherited, **setup.env}
    return _variables(parent.alloc, setup.node, setup.task, of_run, env, setup.unexported)


def names_of_a_run(setup: AllocSetup) -> list[str]:
    """List the names that `run_variables` has and `job_variables` lacks."""
    bridge = [name for name, _ in _bridge_variables(setup)]
    own = ("PARENT_CGROUP", "ALLOC_DIR", "TASK_DIR", "SECRETS_DIR", "CPU_CORES")
    return [*bridge, *map(exported_name, bridge), *(f"NOMAD_{name}" for name in own)]


def _variables(
    alloc: Allocation,
    node: Node,
    task: Task | None,
    given: Mapping[str, str],
    inherited: Mapping[str, str],
    secrets: Mapping[str, str],
) -> JobVariables:
    fill, unexported = Interpolator(), {**node_variables(node), **secrets}
    nomad = {**given, **_alloc_variables(alloc, node, task)}
    meta = {**alloc.job.meta, **alloc.group.meta, **(task.meta if task else {})}
    known = unexported | _exported(nomad) | nomad
    meta, in_meta_keys = _with_filled_keys(meta, known, fill)
    keys = meta_keys_by_name(meta)
    meta, in_meta = fill.together(meta, keys, known)
    nomad |= {name: meta[key] for name, key in keys.items()}

    env = {**inherited, **_exported(nomad)}
    # Where two names are exported as one, the one that is written so wins.
    env |= {name: value for name, value in nomad.items() if name in env}
    known = unexported | nomad | env
    own, in_env_keys = _with_filled_keys(task.env if task else {}, known, fill)
    own, in_env = fill.together(own, {name: name for name in own}, known)
    unresolved = [(name, "meta") for name in in_meta_keys + in_meta]
    unresolved += [(name, "env") for name in in_env_keys + in_env]
    return JobVariables(env=env | own, unexported=unexported | nomad, unresolved=unresolved)


def _exported(variables: Mapping[str, str]) -> dict[str, str]:
    return {exported_name(name): value for name, value in variables.items()}


def _with_filled_keys(
    texts: Mapping[str, str], known: Mapping[str, str], fill: Interpolator
) -> tuple[dict[str, str], list[str]]:
    left = [name for key in texts for name in names_in(key) if name not in known]
    return {fill.leniently(key, known): text for key, text in texts.items()}, left


def _alloc_variables(alloc: Allocation, node: Node, task: Task | None) -> dict[str, str]:
    job = alloc.job
    optional = {"NOMAD_JOB_PARENT_ID": job.parent_id, "NOMAD_TASK_NAME": task and task.name}
    variables = {
        **{name: value for name, value in optional.items() if value},
        "NOMAD_ALLOC_ID": alloc.id,
        "NOMAD_SHORT_ALLOC_ID": alloc.id[:8],
        "NOMAD_ALLOC_NAME": alloc.name,
        "NOMAD_ALLOC_INDEX": str(alloc.index),
        "NOMAD_GROUP_NAME": alloc.group_name,
        "NOMAD_JOB_ID": job.id,
        "NOMAD_JOB_NAME": job.name,
        "NOMAD_NAMESPACE": job.namespace,
        "NOMAD_REGION": node.region,
        "NOMAD_DC": node.datacenter,
    }
    for port in alloc.ports:
        variables.update(_port_variables(port, task.name if task else ""))
    if job.parameterized_job:  # Empty, unless the dispatch or the job's own meta sets them.
        variables |= dict.fromkeys(meta_keys_by_name(job.parameterized_job.meta_optional), "")
    return variables


def _limits(alloc: Allocation, task: str) -> dict[str, str]:
    resources = alloc.resources[task]
    limits = {"NOMAD_CPU_LIMIT": resources.cpu_mhz, "NOMAD_MEMORY_LIMIT": resources.memory_mb}
    if resources.memory_max_mb:
        limits["NOMAD_MEMORY_MAX_LIMIT"] = resources.memory_max_mb
    return {name: str(limit) for name, limit in limits.items()}


def _bridge_variables(setup: AllocSetup) -> Iterator[tuple[str, str]]:
    if address := setup.bridge_address:
        for port in setup.alloc.ports:
            yield f"NOMAD_ALLOC_INTERFACE_{port.label}", BRIDGE_INTERFACE
            yield f"NOMAD_ALLOC_IP_{port.label}", address
            yield f"NOMAD_ALLOC_ADDR_{port.label}", host_and_port(address, port.inside)


def _port_variables(port: AllocatedPort, task: str) -> Iterator[tuple[str, str]]:
    is_v6 = ":" in port.host_ip
    address = host_and_port(port.host_ip, port.value)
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
