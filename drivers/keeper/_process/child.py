"""Takes a forked child from the keeper to the task's first instruction.

All that can be slow happens here, in the child, so the keeper goes on logging. The child talks to
it over the *status* socket: it is told to go, may answer with an `error` or an exec session's
descriptors, and closes the socket by exec. In a sandbox a second child, the *holder*, is pid 1.
"""

import contextlib
import errno
import fcntl
import os
import select
import signal
import socket
import stat
import struct
import sys
import termios
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from . import (
    access,
    faults,
    identity,
    init_program,
    journal,
    limits,
    linux,
    mounts,
    network,
    protocol,
    sandbox,
)
from .identity import User
from .logs import STREAMS
from .protocol import KeeperError, Message
from .sandbox import attempting

_SETUP_FAILED = 127
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_IDS = struct.Struct("II")  # A uid and a gid.
_EVERY_CPU = b"\xff" * 1024
# By Python, or by whatever started the agent. Unlike a handler, this would last across exec.
_IGNORED_SIGNALS = [
    number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN
]
_EXEC_HINTS = {
    errno.ENOENT: "The file is there, so its interpreter or loader is missing",
    errno.ENOEXEC: "It must be a binary for this machine, or a script that starts with #!",
    errno.E2BIG: "Linux allows 128 kB for each argument or variable, and usually 2 MB for all",
}


class LaunchSpec(NamedTuple):
    """What a forked child needs to become a task or an exec session."""

    run_id: str
    token: str
    program: Message
    file_limit: tuple[int, int]  # The keeper's, before it raised it.
    is_session: bool


class Forked(NamedTuple):
    """The children of one launch, and the keeper's end of their status socket."""

    task: int
    holder: int | None
    status: socket.socket


def fork(spec: LaunchSpec, *, inside: int | None = None) -> Forked:
    """Start the children, which wait to be told to go. `inside` is a pidfd of a sandbox to join."""
    box = spec.program["sandbox"]
    ours, status = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    holder = None
    has_own_pids = box and not box["host_pid"]
    pids = _pid_namespace(inside) if has_own_pids else contextlib.nullcontext()
    with status, pids, contextlib.ExitStack() as stack:
        to_holder = None
        if has_own_pids and inside is None:
            to_holder, to_task = (end.detach() for end in socket.socketpair())
            stack.callback(protocol.close_all, (to_holder, to_task))
            holder = _fork(lambda: _run_init(spec, to_task), spec, status, to_task)
            inside = linux.pidfd_open(holder)
            stack.callback(os.close, inside)
        task = _fork(lambda: _run(spec, status, inside, to_holder), spec, status, inside, to_holder)
    return Forked(task, holder, ours)


@contextlib.contextmanager
def _pid_namespace(inside: int | None) -> Iterator[None]:
    """Children forked meanwhile are born in that process's pid namespace, or in a new one."""
    with linux.closing(linux.pidfd_open(os.getpid())) as own:
        with attempting("make the task's namespaces", "The agent must run as root"):
            if inside is None:
                linux.call("unshare", linux.CLONE_NEWPID)
            else:
                linux.call("setns", inside, linux.CLONE_NEWPID)
        try:
            yield
        finally:
            linux.call("setns", own, linux.CLONE_NEWPID)


def _fork(
    body: Callable[[], NoReturn], spec: LaunchSpec, status: socket.socket, *keep: int | None
) -> int:
    if pid := os.fork():
        return pid
    saved = None
    try:
        signal.set_wakeup_fd(-1)
        _close_all_but(status.fileno(), *(fd for fd in keep if fd is not None))
        os.setsid()
        _wait_journaled(spec, status)
        if not spec.is_session:
            saved = journal.open_setup_error(spec.run_id)
        body()
    except BaseException as error:
        text = str(error) if isinstance(error, KeeperError) else f"cannot start: {error!r}"
        with contextlib.suppress(OSError):
            protocol.send(status, {"error": text[:2000]})
        if saved is not None:  # For the next keeper, if this one is dead.
            os.write(saved, f"{text[:2000]}\n".encode(errors="replace"))
    finally:
        os._exit(_SETUP_FAILED)


def _close_all_but(*keep: int) -> None:
    first = 3
    for fd in [*sorted(keep), linux.descriptor_table_size()]:
        os.closerange(first, fd)
        first = fd + 1


def _wait_journaled(spec: LaunchSpec, status: socket.socket) -> None:
    poll = select.poll()  # A blocked `recv` would wake only one of the holder and the task.
    poll.register(status, select.POLLIN)
    poll.poll()
    if not status.recv(1, socket.MSG_PEEK):  # The keeper is dead: go on only if the next knows us.
        record = journal.load(spec.run_id)
        if record is None or record.token != spec.token:
            os._exit(_SETUP_FAILED)


def _enter_task(spec: LaunchSpec) -> None:
    """Move to the task's cgroup and cpus."""
    for path in spec.program["join_files"]:
        with attempting(f"join the task's cgroup through {path}"):
            _write(path, "0")
    with attempting("set the task's cpus"):
        if spec.program["cpus"] is None:  # Or it would keep to the keeper's cpus in its cpuset.
            linux.call("sched_setaffinity", 0, len(_EVERY_CPU), _EVERY_CPU)
        elif spec.program["cpus"]:
            os.sched_setaffinity(0, spec.program["cpus"])
    sys.meta_path.clear()  # In the task's root, an import would run the task's code as root.


def _write(path: str, text: str) -> None:
    with linux.closing(os.open(path, os.O_WRONLY)) as fd:
        os.write(fd, text.encode())


def _run_init(spec: LaunchSpec, to_task: int) -> NoReturn:
    """Be pid 1 of the sandbox, so that the task is not: it gets signals, and orphans are reaped."""
    _enter_task(spec)
    network.join(spec.program)
    sandbox.build(spec.program["sandbox"], journal.path(spec.run_id))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _set_stdio(*[os.open("/dev/null", os.O_RDWR)] * 3)
    if not (ids := os.read(to_task, _IDS.size)):
        raise KeeperError("cannot start the task: it was killed as it started")
    uid, gid = _IDS.unpack(ids)
    identity.confine(User(f"uid {uid}", uid, gid, [], {}), ())
    os.write(to_task, b"!")
    with contextlib.suppress(OSError):  # A stack at a random place often takes a second page.
        linux.call("personality", linux.ADDR_NO_RANDOMIZE)
    forever = str(2**31 - 1)
    for argv in ([init_program.PATH], ["/bin/sleep", forever], ["/usr/bin/sleep", forever]):
        with contextlib.suppress(OSError):  # Each is far smaller than this interpreter.
            os.execve(argv[0], argv, {})
    _close_all_but()
    while True:
        signal.pause()


def _run(
    spec: LaunchSpec, status: socket.socket, inside: int | None, to_holder: int | None
) -> NoReturn:
    program, box = spec.program, spec.program["sandbox"]
    _enter_task(spec)
    user = identity.look_up(program)  # First, as a user database may be on the network.
    network.join(program)
    _set_oom_score_adj(program["oom_score_adj"])
    if not spec.is_session:
        _admit_user(program, user)
        fifos = [os.open(journal.path(spec.run_id, name), os.O_RDWR) for name in STREAMS]
        _chown_streams(fifos, user)
        _set_stdio(0, *fifos)
    if to_holder is not None:
        _wait_built(to_holder, user)
    if box and inside is None:
        sandbox.build(box, journal.path(spec.run_id))
    elif box:
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        with attempting("enter the task's namespaces"):
            linux.call("setns", inside, sandbox.namespaces(box))
    if spec.is_session:
        _open_session(status, user, tty=program["tty"])
    elif box:
        _set_stdio(os.open("/dev/null", os.O_RDONLY), 1, 2)

    limits.raise_hard_limits(program["ulimits"])
    policy, priority = program["realtime"]
    if policy and not spec.is_session:
        limits.become_realtime(policy, priority)
    if box:
        identity.confine(user, box["capabilities"])
    else:
        identity.become(user)
    with attempting(f"use {program['cwd']} as the working directory"):
        os.chdir(program["cwd"])
    path = _find_program(program)
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    env = user.env | program["env"]
    limits.set_limits({"nofile": spec.file_limit, **program["ulimits"]})
    try:
        os.execve(path, program["argv"], env)
    except (OSError, ValueError) as error:
        with attempting(f"run {path}", _EXEC_HINTS.get(getattr(error, "errno", 0), "")):
            raise


def _wait_built(to_holder: int, user: User) -> None:
    """Tell the holder whom to become, and wait until it has made the root and done so."""
    with contextlib.suppress(ConnectionError):
        os.write(to_holder, _IDS.pack(user.uid, user.gid))
        if os.read(to_holder, 1):
            return
    raise KeeperError("cannot make the task's root: its first process was killed")


def _admit_user(program: Message, user: User) -> None:
    with attempting(f"let {user.name} into the task's directory"):
        lock = os.open(faults.LOG_NAME, os.O_RDONLY | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)  # A sibling may be changing the same lists.
        (access.keep_own if program["sandbox"] else access.admit)(program["task_dir"], user.uid)
        os.close(lock)


def _set_oom_score_adj(score: int) -> None:
    # A task must not inherit the agent's protection, but without root it cannot go lower.
    with attempting("set oom_score_adj"):
        try:
            _write("/proc/self/oom_score_adj", str(score))
        except PermissionError:
            if score:
                raise


def _set_stdio(*fds: int) -> None:
    for number, fd in enumerate(fds):
        os.dup2(fd, number)


def _chown_streams(fds: list[int], user: User) -> None:
    """Give the streams to `user`, since only their owner can open them again as /dev/stdout."""
    if os.geteuid() == 0:
        for fd in fds:
            os.fchown(fd, user.uid, user.gid)


def _open_session(status: socket.socket, user: User, *, tty: bool) -> None:
    """Make an exec session's streams, here so that a terminal is one of the sandbox's own."""
    if tty:
        master, terminal = linux.open_terminal()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        agents, own = [master], [terminal] * 3
    else:
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        agents, own = [stdin[1], stdout[0], stderr[0]], [stdin[0], stdout[1], stderr[1]]
    _chown_streams(own, user)
    _set_stdio(*own)
    protocol.send(status, {}, agents)


def _is_own(real_path: str, program: Message) -> bool:
    if box := program["sandbox"]:
        others = ["/alloc", *(target for target, _, _ in box["mounts"])]
        return not mounts.is_below(f"{real_path}/", map(os.path.realpath, others))
    return mounts.is_below(real_path, map(os.path.realpath, program["own_dirs"]))


def _find_program(program: Message) -> str:
    """Look in the task's directories, then on its PATH. An absolute path goes before both."""
    name: str = program["argv"][0]
    own_dirs = program["own_dirs"]
    paths = [name] if name.startswith("/") else []
    paths += [os.path.join(folder, name.lstrip("/")) for folder in (*own_dirs, program["cwd"])]
    if "/" not in name:
        folders = f"{program['env'].get('PATH', '')}:{_DEFAULT_PATH}".split(":")
        found = (os.path.join(folder, name) for folder in folders if folder)
        paths += [path for path in found if os.access(path, os.X_OK, effective_ids=True)]
    for path in filter(os.path.isfile, paths):
        # A download or a template has no execute bit. A link may not lend one to another file.
        if _is_own(os.path.realpath(path), program):
            mode = stat.S_IMODE(os.stat(path).st_mode)
            if not mode & 0o111:
                with contextlib.suppress(OSError):
                    os.chmod(path, mode | 0o111)
        return path
    where = "the task's root (see chroot_env)" if program["sandbox"] else "the host"
    raise KeeperError(
        f"cannot run {name!r}: no such program is in the task's directory or in reach on {where}. "
        "Check `command`; its arguments belong in `args`"
    )
