"""What the parts of a figure take with no agent: a sandbox, a commit, or writes to sockets."""

import contextlib
import multiprocessing
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import attrs
import trio

from benchmarks._jobs import quiet_task, until
from corelet.drivers import Host
from corelet.drivers.exec import ExecConfig, ExecDriver, ExecPluginConfig
from corelet.drivers.keeper import open_keeper
from corelet.store import Kind, open_store
from integration.support.keeper_bench import Bench, open_bench

_RECORD_BYTES = 4000  # About as much as the record of a run.
_FRAME_BYTES = 100  # About as much as the frame of one short line of a log.
_QUIET_S = 0.1  # Nothing looks for the stamp while the task starts.


@attrs.frozen
class _Record:
    text: str


_RECORDS = Kind("record", _Record)


def sandbox_ms(runs: int) -> float:
    """The median time from asking a keeper for an `exec` task to its first instruction.

    The task's directories and its cgroup are there already.
    """

    async def sample(driver: ExecDriver, bench: Bench, name: str) -> float:
        task = quiet_task("exec")["Config"]
        config = ExecConfig(command=task["command"], args=tuple(task["args"]))
        run = bench.run(name, config=config, env={"NOMAD_ALLOC_DIR": "/alloc"})
        stamp = run.dirs.alloc / "main"
        await _pause()
        began = time.time()
        await driver.start(run)
        await trio.sleep(_QUIET_S)
        text = await trio.to_thread.run_sync(until, lambda: stamp.exists() and stamp.read_text())
        await driver.destroy(run)
        stamp.unlink()
        return 1000 * (float(text) - began)

    async def measure(bench: Bench) -> list[float]:
        async with open_keeper(bench.base / "keeper", outlive=False) as keeper:
            driver = ExecDriver(ExecPluginConfig(), Host(agent_id="floor", keeper=keeper))
            return [await sample(driver, bench, f"task{index}") for index in range(runs)]

    with _folder() as folder, open_bench(Path(folder)) as bench:
        return statistics.median(trio.run(measure, bench))


def commit_ms(runs: int) -> float:
    """The median time from staging one record in the store until it is on the disk."""

    async def measure(path: Path) -> list[float]:
        samples = []
        async with open_store(path) as store:
            for index in range(runs):
                await _pause()
                began = time.perf_counter()
                store.stage(_RECORDS, str(index), _Record("x" * _RECORD_BYTES))
                await store.flush()
                samples.append(1000 * (time.perf_counter() - began))
        return samples

    with _folder() as folder:
        return statistics.median(trio.run(measure, Path(folder, "state.db")))


@contextlib.contextmanager
def plain_writer(readers: int, per_s: float) -> Iterator[tuple[int, list[socket.socket]]]:
    """Give a process that only writes to TCP connections in turn, and their other ends."""

    def keep_writing() -> None:
        frame = bytes(_FRAME_BYTES)
        while True:
            for connection in theirs:
                connection.sendall(frame)
            time.sleep(1 / per_s)

    with contextlib.ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        ours, theirs = [], []
        for _ in range(readers):
            ours.append(stack.enter_context(socket.create_connection(listener.getsockname())))
            theirs.append(stack.enter_context(listener.accept()[0]))
            theirs[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.get_context("fork").Process(target=keep_writing)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        assert process.pid
        yield process.pid, ours


def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="bench", dir="/tmp")  # Beside the agents' own.


async def _pause() -> None:
    """As before each job, so that the cpus and their caches are as cold."""
    await trio.sleep(random.uniform(0.3, 0.6))
