"""The interface between the runtime and every driver.

A *run* is one attempt at a task; a restart is a new run. The runtime saves a run's id before it
calls `start`, and names the run in every later call. So a driver need save nothing: it names what
it makes after `run.id`, or returns a handle by which to find it again.

For each run the calls are `prepare`, `start`, `wait` and `destroy`, with `stop` beside `wait`.
After a restart of the agent, `recover` stands in for the first two.
"""

import abc
import ipaddress
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from signal import Signals
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

import attrs
import trio
from attrs.validators import deep_mapping, ge, instance_of, optional

from corelet.cgroupslib import NO_CPUS, CpuSet, Limits, TaskCgroup, Usage
from corelet.model import AllocatedPort, Problem

INTERFACE_VERSION = 1
# The Linux capabilities that Nomad allows a task: Docker's defaults, less net_raw.
DEFAULT_CAPABILITIES = (
    *("audit_write", "chown", "dac_override", "fowner", "fsetid", "kill", "mknod"),
    *("net_bind_service", "setfcap", "setgid", "setpcap", "setuid", "sys_chroot"),
)

TaskConfigT = TypeVar("TaskConfigT")
PluginConfigT = TypeVar("PluginConfigT")

# What a driver hands back is checked as it is made, so that the fault is raised in the driver.
_TEXT, _FLAG, _WHOLE = instance_of(str), instance_of(bool), instance_of(int)


class DriverError(Exception):
    """A failure that the user should read. Only a `recoverable` one is tried again by policy."""

    def __init__(self, message: str, *, recoverable: bool = False) -> None:
        super().__init__(message)
        self.recoverable = recoverable


class StartInDoubtError(DriverError):
    """Raised by `recover` when the program may have begun. That counts as a failed start."""

    def __init__(self, message: str) -> None:
        super().__init__(message, recoverable=True)


@attrs.frozen(kw_only=True)
class Capabilities:
    """What a driver can do."""

    # "none": the task sees the host's paths. Otherwise it sees /alloc, /local and /secrets.
    # With "image" it does not inherit the agent's environment either.
    filesystem: Literal["none", "chroot", "image"] = "none"
    stop_signal: Signals = Signals.SIGINT  # For a task that names no `kill_signal`.
    signal: bool = False
    exec: bool = False
    statistics: bool = False  # Without it, a task's use is read from its cgroup.
    # Whether it honours these parts of a `TaskRun`. If not, a job that needs one is refused.
    network: bool = False
    resolv_conf: bool = False
    mounts: bool = False
    mount_propagation: bool = False  # Other than "private".
    realtime: bool = False  # `limits.realtime`.
    # "given": a task is born in `run.cgroup`. "own": it is born on `run.cpus` in a cgroup that its
    # engine makes, which the agent finds by `Started.pid` and adopts. "unknown": a start will show.
    cgroup: Literal["given", "own", "unknown"] = "given"

    @property
    def optional_calls(self) -> tuple[str, ...]:
        return tuple(name for name in ("signal", "exec", "statistics") if getattr(self, name))


@attrs.frozen(kw_only=True)
class Fingerprint:
    """A driver's health, and its attributes for the node."""

    healthy: bool = attrs.field(validator=_FLAG)
    reason: str = attrs.field(default="", validator=_TEXT)  # Why not, and the fix.
    detected: bool = attrs.field(default=True, validator=_FLAG)
    cause: Literal["needs_root", "no_access", "not_running"] | None = None  # For the doctor.
    # Shown under `driver.NAME.`.
    attributes: Mapping[str, str] = attrs.field(factory=dict, validator=deep_mapping(_TEXT, _TEXT))


@attrs.frozen(kw_only=True)
class TaskDirs:
    """A task's directories on the host. The task can write in all of them, links included.

    Only the agent's user and the task's `user` can reach them by these paths.
    """

    root: Path  # Holds `local`, `secrets` and `tmp`. Its parent is the allocation's directory.
    alloc: Path  # Shared by the allocation's tasks. Show them its `logs` read-only.
    local: Path
    secrets: Path


@attrs.frozen(kw_only=True)
class LogSpec:
    """Where output goes: `directory/PREFIX.stdout.N` and `directory/PREFIX.stderr.N`."""

    directory: Path  # Its parent is writable by tasks, so it is never opened through a link.
    prefix: str
    max_files: int
    max_file_bytes: int
    disabled: bool = False


@attrs.frozen(kw_only=True)
class NetworkNamespace:
    """The network that an allocation's tasks share. Its ports are mapped already."""

    path: Path  # For setns(2).
    address: str  # On the bridge or a CNI network, or else that of loopback.
    ipv6_address: str = ""  # If a CNI network gave it one.
    hostname: str = ""  # If the job names one.
    hosts: Path | None = None  # With `hostname`, a file for the task's /etc/hosts.


@attrs.frozen(kw_only=True)
class Mount:
    """A host volume for the driver to mount in the task."""

    source: Path  # On the host, and the operator's choice.
    target: str  # Absolute, in the task's root.
    read_only: bool = False
    propagation: str = "private"  # Or Nomad's "host-to-task" or "bidirectional".


@attrs.frozen(kw_only=True)
class TaskRun(Generic[TaskConfigT]):
    """All that a driver is told of one run."""

    id: str  # Unique on the host; letters, digits, `_` and `.` only.
    alloc_id: str
    namespace: str
    job_id: str
    job_name: str
    group_name: str
    task_name: str
    config: TaskConfigT  # With `${...}` filled in.
    env: Mapping[str, str]
    user: str
    dirs: TaskDirs
    logs: LogSpec
    ports: tuple[AllocatedPort, ...]
    limits: Limits  # Already set on `cgroup`.
    node_cpu_mhz: int  # With `node_cpu_count`, turns MHz into a fraction of a cpu.
    node_cpu_count: int
    # The task must be born inside it. It exists from `start` on, not during `prepare`.
    cgroup: TaskCgroup
    cpus: CpuSet  # What to pin the task to at `start`, unless it is born in `cgroup.path`.
    # An engine that puts the task in a child of `cgroup` has that child made through this first.
    create_child_cgroup: Callable[[str], Awaitable[None]]
    emit: Callable[[str], None]  # Adds a `Driver` event to the task.
    device_files: tuple[str, ...] = ()  # Of the devices that it owns. It must find them there too.
    network: NetworkNamespace | None = None  # The task must be born inside it.
    resolv_conf: Path | None = None  # A file for the task's /etc/resolv.conf.
    mounts: tuple[Mount, ...] = ()
    kill_signal: Signals | None = None  # The job's own, if it names one.
    handle: str = attrs.field(default="", repr=False)  # From `Started`, once `start` has returned.


def _check_address(_: object, __: object, address: str) -> None:
    if address:
        ipaddress.ip_address(address)


@attrs.frozen
class Started:
    """What `start` and `recover` say of a task that has begun."""

    # As the agent sees it. None if it has ended, or is not on this kernel.
    pid: int | None = attrs.field(validator=optional([_WHOLE, ge(0)]))
    # The task's own IP address, if it has one on a network of the driver's.
    address: str = attrs.field(default="", validator=[_TEXT, _check_address])
    # By label, the ports at `address` that differ from the job's `to`.
    ports: Mapping[str, int] = attrs.field(
        factory=dict, validator=deep_mapping(_TEXT, _WHOLE), hash=False
    )
    # Any text of the driver's. That of `start` is saved, and given back as `TaskRun.handle`.
    handle: str = attrs.field(default="", validator=_TEXT, repr=False)
    # Whether services use `address` unasked. If not, only with `address_mode = "driver"`.
    advertises: bool = attrs.field(default=True, validator=_FLAG)


@attrs.frozen(kw_only=True)
class ExitResult:
    """How a task ended."""

    # 128 + N after signal N. None if nobody can tell any more.
    exit_code: int | None = attrs.field(validator=optional(_WHOLE))
    signal: int = attrs.field(default=0, validator=_WHOLE)
    oom_killed: bool = attrs.field(default=False, validator=_FLAG)
    message: str = attrs.field(default="", validator=_TEXT)


class ExecSession(Protocol):
    """A further command running inside a task. With a terminal, `stderr` is empty."""

    @property
    def stdin(self) -> trio.abc.SendStream: ...

    @property
    def stdout(self) -> trio.abc.ReceiveStream: ...

    @property
    def stderr(self) -> trio.abc.ReceiveStream: ...

    async def resize(self, *, rows: int, columns: int) -> None: ...

    async def wait(self) -> int: ...


@attrs.frozen(kw_only=True)
class Sandbox:
    """Isolation for a program: the task's directory as root, and its own namespaces."""

    binds: Mapping[str, str]  # Host path to read-only path inside. Missing ones are left out.
    capabilities: frozenset[str] = frozenset()  # Lower case, without `cap_`.
    host_pid: bool = False
    host_ipc: bool = False
    shm_bytes: int = 0  # The size of its own /dev/shm. 0 for 64 MB.


@attrs.frozen(kw_only=True)
class Program:
    """What the keeper is to run. A bare `argv[0]` is looked up as Nomad does."""

    argv: tuple[str, ...]
    env: Mapping[str, str]
    cwd: str
    user: str = ""  # Empty for the agent's own.
    # Ranges, both ends included, that the user's id and groups must be outside of.
    denied_uids: tuple[tuple[int, int], ...] = ()
    denied_gids: tuple[tuple[int, int], ...] = ()
    oom_score_adj: int = 0
    # Soft and hard limits, by a name such as "nofile". -1 is no limit.
    ulimits: Mapping[str, tuple[int, int]] = attrs.field(factory=dict)
    sandbox: Sandbox | None = None


class Keeper(Protocol):
    """The process that outlives the agent: it holds tasks' output and their exit statuses."""

    async def launch(self, run: TaskRun[Any], program: Program) -> Started:
        """Start `program` inside the run's cgroup, with its output logged. Once per run."""

    async def capture(self, run: TaskRun[Any], stream_fd: int, *, framed: bool = True) -> None:
        """Log a socket to its end: in Docker's framing, or else all of it as stdout.

        The caller still closes `stream_fd`.
        """

    async def capture_fifo(
        self, run: TaskRun[Any], fifo_fd: int, holds: Literal["stdout", "stderr", "cri"]
    ) -> None:
        """Log a FIFO until `forget`. With "cri" it holds both streams, in the CRI's log format.

        Open it for reading and writing, and close it afterwards. It is safe to repeat.
        """

    def open_logs(self, run: TaskRun[Any]) -> AbstractAsyncContextManager[tuple[int, int]]:
        """Give sockets for the stdout and stderr of a process that is started in the block.

        What is written to copies of them is logged, also while no agent runs.
        """

    async def wait(self, run: TaskRun[Any]) -> ExitResult:
        """Wait for a launched program to end."""

    async def wait_logged(self, run: TaskRun[Any]) -> None:
        """Wait until the run's captured streams have ended and are in its logs."""

    async def signal(self, run: TaskRun[Any], signal: Signals) -> None: ...

    async def find(self, run: TaskRun[Any]) -> Started | None:
        """Find the launched program or open captured stream of this run, if there is one."""

    async def forget(self, run: TaskRun[Any]) -> None:
        """Kill the program, log what output is left, and drop the run. Safe to repeat."""

    def exec(
        self, run: TaskRun[Any], program: Program, *, tty: bool
    ) -> AbstractAsyncContextManager[ExecSession]:
        """Run a further program in a launched run's cgroup and namespaces."""


@attrs.frozen
class NoConfig:
    """The configuration of a driver that takes no settings."""


@attrs.frozen(kw_only=True)
class Host:
    """What the agent provides to a driver."""

    agent_id: str  # The same after a restart. Marks what is this agent's on a shared host.
    keeper: Keeper
    chroot_env: Mapping[str, str] | None = None  # Host path to path in a task's root, if set.
    state_dir: Path | None = None  # A private folder for the driver, which outlives the agent.
    mhz_per_cpu: int = 1000
    # These are for a driver that runs a process of its own, beside its tasks.
    tasks_outlive_agent: bool = False  # If so, the process may too. Not under `corelet run`.
    launcher: tuple[str, ...] = ()  # A command to start it through, so that systemd spares it.
    helper_pids: set[int] = attrs.field(factory=set, eq=False)  # These are kept off reserved cpus.


class Driver(abc.ABC, Generic[TaskConfigT, PluginConfigT]):
    """The base class of every driver. docs/writing-a-driver.md has each call's contract."""

    interface_version: ClassVar[int]
    task_config: ClassVar[type[Any]]  # An attrs class, for a task's `config` block.
    plugin_config: ClassVar[type[Any]] = NoConfig  # Likewise, for the agent's `plugin` block.
    capabilities: ClassVar[Capabilities] = Capabilities()

    def __init__(self, config: PluginConfigT, host: Host) -> None:
        self.config = config
        self.host = host

    @classmethod
    def check(cls, config: TaskConfigT, plugin: PluginConfigT) -> Sequence[Problem]:
        """List what the operator has not allowed, with paths into `config`. It does no I/O."""
        return ()

    @classmethod
    def preferred_cpus(cls, config: TaskConfigT) -> CpuSet:
        """The cpus that a shared task wants to keep to, as far as they are in `share`."""
        return NO_CPUS

    @classmethod
    def memory_max_mb(cls, config: TaskConfigT, memory_mb: int) -> int:
        """The least hard limit that a task with this `memory` needs, if that is more."""
        return 0

    async def serve(self) -> None:
        """Do background work for as long as the agent runs. If it raises, it is called again."""

    @abc.abstractmethod
    async def fingerprint(self) -> Fingerprint: ...

    async def why_no_cgroup(self, cgroup: TaskCgroup) -> str:
        """Say why a task could not start in such a cgroup, if so. It then gets `pin` instead."""
        return ""

    async def prepare(self, run: TaskRun[TaskConfigT]) -> None:
        """Do slow work before `start`, such as a download. A stop cancels it."""

    @abc.abstractmethod
    async def start(self, run: TaskRun[TaskConfigT]) -> Started: ...

    @abc.abstractmethod
    async def wait(self, run: TaskRun[TaskConfigT]) -> ExitResult:
        """Return once the task has ended. The answer stays the same until `destroy`."""

    @abc.abstractmethod
    async def stop(self, run: TaskRun[TaskConfigT], signal: Signals) -> None:
        """Ask the task to end, without waiting. SIGKILL follows when its time is up."""

    @abc.abstractmethod
    async def destroy(self, run: TaskRun[TaskConfigT]) -> None:
        """End the task, see its last output logged, and remove all that was made for it.

        Safe to repeat, and for a run that failed to start or never did.
        """

    @abc.abstractmethod
    async def recover(self, run: TaskRun[TaskConfigT]) -> Started | None:
        """Adopt a run of an earlier agent, even one that has ended. None if it never started."""

    async def signal(self, run: TaskRun[TaskConfigT], signal: Signals) -> None:
        raise DriverError("cannot signal the task: its driver does not send signals")

    def exec(
        self, run: TaskRun[TaskConfigT], argv: Sequence[str], *, tty: bool
    ) -> AbstractAsyncContextManager[ExecSession]:
        """Run a command inside the task, on the task's cpus. Leaving the block ends it."""
        raise DriverError("cannot run a command in the task: its driver does not support exec")

    async def statistics(self, run: TaskRun[TaskConfigT]) -> Usage:
        """The task's counters, where the driver knows better than the task's cgroup."""
        raise DriverError("cannot measure the task: its driver keeps no statistics")

    async def pin(self, run: TaskRun[TaskConfigT], cpus: CpuSet) -> None:
        """Move a task that has no cgroup of ours, if the agent cannot set its affinity itself."""

    async def resize(self, run: TaskRun[TaskConfigT]) -> None:
        """Follow a change of `run.limits`, if the driver has set limits of its own.

        The agent has changed the task's cgroup already. It may ask again with the same limits.
        """

    async def reap(self, live_run_ids: Callable[[], frozenset[str]]) -> None:
        """Remove what this agent made for any run that is not live."""
