"""Runs for a real keeper, and the kernel's view of their processes."""

import contextlib
import os
import pickle
import select
import signal
import struct
import subprocess
import sys
import uuid
from pathlib import Path

import attrs
import trio

from corelet.cgroupslib import NO_CPUS, Limits, TaskCgroup
from corelet.drivers import LogSpec, Program, TaskDirs, TaskRun
from corelet.drivers.keeper._process import linux

ENV = {"PATH": "/usr/bin:/bin"}
AGENT = """
import pickle, sys, trio
from corelet.drivers.keeper import open_keeper

async def main(directory, outlive, launches):
    async with open_keeper(directory, outlive=outlive) as keeper:
        pids = [(await keeper.launch(*launch)).pid for launch in launches]
        print(keeper.pid, keeper.reaper_pid, *pids, flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)

trio.run(main, *pickle.load(sys.stdin.buffer))
"""


def make_run(base, name="task", *, max_files=10, max_file_bytes=10_000_000, **changes):
    dirs = TaskDirs(
        root=base / name,
        alloc=base / "alloc",
        local=base / name / "local",
        secrets=base / name / "secrets",
    )
    logs = dirs.alloc / "logs"
    for folder in (dirs.alloc, dirs.local, dirs.secrets, dirs.root / "tmp", dirs.root, logs):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
    run_id = f"{name}.{uuid.uuid4().hex[:12]}"
    run = TaskRun(
        id=run_id,
        alloc_id="alloc",
        namespace="default",
        job_id="job",
        job_name="job",
        group_name="group",
        task_name=name,
        config=None,
        env=ENV,
        user="",
        dirs=dirs,
        logs=LogSpec(
            directory=logs, prefix=name, max_files=max_files, max_file_bytes=max_file_bytes
        ),
        ports=(),
        limits=Limits(cpu_mhz=100, memory_mb=128),
        node_cpu_mhz=2000,
        node_cpu_count=2,
        cgroup=TaskCgroup(name=run_id),
        cpus=NO_CPUS,
        create_child_cgroup=None,
        emit=print,
    )
    return attrs.evolve(run, **changes)


def shell(run, script, **changes):
    program = Program(argv=("sh", "-c", script), env=ENV, cwd=str(run.dirs.local))
    return attrs.evolve(program, **changes)


def log_files(run, stream="stdout"):
    paths = run.logs.directory.glob(f"{run.logs.prefix}.{stream}.*")
    return sorted(paths, key=lambda path: int(path.suffix[1:]))


def logged(run, stream="stdout"):
    return "".join(path.read_text() for path in log_files(run, stream))


def numbers(last):
    return "".join(f"{number}\n" for number in range(1, last + 1))


def frame(stream, payload):
    return struct.pack(">B3xI", stream, len(payload)) + payload


class Gate:
    """A FIFO in `local`, at which `read _ < gate` waits until the test lets it through."""

    def __init__(self, run):
        self.path = run.dirs.local / "gate"
        self._renew()

    async def open(self):
        await trio.to_thread.run_sync(self._let_through, abandon_on_cancel=True)

    def _let_through(self):
        with self.path.open("w") as fifo:
            self._renew()  # Or a quick second `read` would take our close for its turn.
            fifo.write("\n")

    def _renew(self):
        os.mkfifo(draft := self.path.with_suffix(".new"))
        draft.chmod(0o666)
        draft.replace(self.path)


async def until(condition):
    """For what the kernel gives no event for, such as a file's growth."""
    with trio.fail_after(60):
        while not (result := condition()):
            await trio.sleep(0.005)
    return result


async def read_all(stream):
    return b"".join([chunk async for chunk in stream]).decode()


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}


def has_ended(pid, *, timeout_s=30):
    try:
        pidfd = linux.pidfd_open(pid)
    except ProcessLookupError:
        return True
    try:
        return bool(select.select([pidfd], [], [], timeout_s)[0])
    finally:
        os.close(pidfd)


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        assert has_ended(pid)


@contextlib.contextmanager
def other_agent(directory, *launches, outlive=True):
    """A process that launches programs and is killed when the block ends. Gives all the pids."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", AGENT], **pipes) as agent:
        try:
            pickle.dump((directory, outlive, launches), agent.stdin)
            agent.stdin.flush()
            yield [int(pid) for pid in agent.stdout.readline().split()]
        finally:
            agent.kill()
