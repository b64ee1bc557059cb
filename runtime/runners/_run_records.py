"""What is saved of a run, so that adopting or stopping it needs no hook and no job."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs

from corelet.cgroupslib import Limits, TaskCgroup
from corelet.drivers import LogSpec, Mount, NetworkNamespace, TaskDirs
from corelet.model import AllocatedPort, Allocation, Task, huge_pages_of, realtime_of
from corelet.runtime.runners._lifecycle import stop_rank
from corelet.store import Kind

T = TypeVar("T", bound=attrs.AttrsInstance)


@attrs.frozen(kw_only=True)
class RunSpec:
    """What the hooks prepared for a run. Each field reaches the driver's `TaskRun` by its name."""

    number: int
    config: Mapping[str, Any]
    env: Mapping[str, str]
    user: str
    dirs: TaskDirs
    logs: LogSpec
    cgroup: TaskCgroup
    device_files: tuple[str, ...] = ()
    network: NetworkNamespace | None = None
    resolv_conf: Path | None = None
    mounts: tuple[Mount, ...] = ()
    hidden: Mapping[str, str] = attrs.field(factory=dict, repr=False)  # Kept out of its events.
    handle: str = attrs.field(default="", repr=False)  # What the driver's `start` returned.

    @property
    def id(self) -> str:
        return self.cgroup.name


RUNS = Kind("run", RunSpec)


@attrs.frozen(kw_only=True)
class RunOwner:
    """The task that a run belongs to: as much of its job as it takes to find and stop the run."""

    alloc_id: str
    alloc_name: str
    namespace: str
    job_id: str
    job_name: str
    group_name: str
    task_name: str
    driver: str
    ports: tuple[AllocatedPort, ...]
    limits: Limits
    kill_signal: str
    kill_timeout_ns: int
    stop_rank: int

    @classmethod
    def of(
        cls, alloc: Allocation, task: Task, *, pids_limit: int, page_sizes: Iterable[str] = ()
    ) -> "RunOwner":
        resources = alloc.resources[task.name]
        pages, realtime = huge_pages_of([task]), realtime_of(task)
        return cls(
            alloc_id=alloc.id,
            alloc_name=alloc.name,
            namespace=alloc.job.namespace,
            job_id=alloc.job.id,
            job_name=alloc.job.name,
            group_name=alloc.group_name,
            task_name=task.name,
            driver=task.driver,
            ports=tuple(port for port in alloc.ports if port.task in ("", task.name)),
            limits=Limits(
                cpu_mhz=resources.cpu_mhz,
                memory_mb=resources.memory_mb,
                memory_max_mb=resources.memory_max_mb,
                pids=pids_limit,
                huge_pages={size: pages[size] for size in page_sizes},
                realtime_policy=realtime.policy,
                realtime_priority=realtime.priority,
            ),
            kill_signal=task.kill_signal,
            kill_timeout_ns=task.kill_timeout_ns,
            stop_rank=stop_rank(task),
        )

    @property
    def name(self) -> str:
        return f"{self.alloc_name}.{self.task_name}"


@attrs.frozen
class StartedRun:
    """A run as the inventory has it, which is enough to stop it if the state is lost."""

    owner: RunOwner
    spec: RunSpec


STARTED_RUNS = Kind("started-run", StartedRun)


def assemble(cls: type[T], *sources: object, **given: object) -> T:
    """Make a `cls`, taking each field that is not `given` from the last source that has it."""
    names = attrs.fields_dict(cls)
    found = {name: getattr(src, name) for src in sources for name in names if hasattr(src, name)}
    return cls(**found | given)


def new_run_id(alloc_id: str, task: str, number: int, chance: float) -> str:
    """Make an id with no text of the job in it, which is safe as a path or a unit's name.

    The middle part is random, because an older state file gives out a run's number again.
    """
    unique = zlib.crc32(f"{task!a} {chance}".encode())
    return f"{alloc_id.replace('-', '')}.{unique}.{number}"


def is_run_of(run_id: str, alloc_id: str) -> bool:
    return run_id.startswith(f"{alloc_id.replace('-', '')}.")


def task_key(alloc_id: str, task: str) -> str:
    return f"{alloc_id}/{task}"
