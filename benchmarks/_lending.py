"""What lending costs and gives: real Redis under a paced load, beside a batch job.

Times and cpu use are read by this process, from its own clock and from the kernel.
"""

import contextlib
import os
import re
import shutil
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from benchmarks._agents import open_corelet, open_nomad
from benchmarks._figures import Figure
from benchmarks._jobs import fetch, running, shell_task, stamp, until
from benchmarks._plot import plot_lending
from benchmarks._processes import process_table, task_shells
from benchmarks._sizes import Sizes
from integration.support.engine import free_port

PICTURE = Path("build/lending.png")
REDIS = "redis-check-rdb"  # It is the server's own binary, which goes by the name that it is given.

_NOMAD_SHARED, _NOMAD = "Nomad, no cores", "Nomad, cores = 1"
_KEPT, _LENT = "corelet, cores = 1", "corelet, cores = 1, lent"
_PER_S, _WINDOW_S = 2000, 5
_NOMAD_MOVES_NEIGHBOURS_S = 3
_REQUEST = b"INCR counter\r\n"
_BATCH = f"{stamp('main')}; trap 'exit 0' INT TERM; while :; do :; done"


@attrs.define
class _Totals:
    times_ms: list[float] = attrs.Factory(list)
    wall_s: float = 0
    redis_s: float = 0
    batch_s: float = 0
    steal_s: float = 0  # Of the cpus that Redis may use.

    @property
    def p99_ms(self) -> float:
        return statistics.quantiles(self.times_ms, n=100)[-1]

    @property
    def batch_cpus(self) -> float:
        return self.batch_s / self.wall_s


def lending(sizes: Sizes) -> Iterator[Figure]:
    found: dict[str, _Totals] = defaultdict(_Totals)
    with _redis_server() as server:
        with open_nomad() as nomad:
            for setting, cores in (_NOMAD_SHARED, 0), (_NOMAD, 1):
                with _beside_batch(nomad.address, server, cores=cores, lends=False) as port:
                    time.sleep(_NOMAD_MOVES_NEIGHBOURS_S)
                    _load(port, sizes.rounds * _WINDOW_S, found[setting])
        with open_corelet() as agent:
            # In turn, so that all meet the same host.
            for setting in (_KEPT, _LENT) * sizes.rounds:
                with _beside_batch(agent.address, server, cores=1, lends=setting == _LENT) as port:
                    _load(port, _WINDOW_S, found[setting])
            metrics = fetch(f"{agent.address}/v1/metrics?format=prometheus").decode()

    plot_lending({name: (one.times_ms, one.batch_cpus) for name, one in found.items()}, PICTURE)
    kept, lent = found[_KEPT], found[_LENT]
    yield Figure("Redis's p99, with no cores under Nomad, ms", found[_NOMAD_SHARED].p99_ms)
    yield Figure("Redis's p99, on a core, ms", kept.p99_ms, found[_NOMAD].p99_ms)
    yield Figure("Redis's p99, on a lent core, ms", lent.p99_ms, kept.p99_ms, "not lent").within(
        1.1
    )
    medians = (statistics.median(one.times_ms) for one in (lent, kept))
    yield Figure("Redis's median, on a lent core, ms", next(medians), next(medians), "not lent")
    yield Figure("batch job, with no cores under Nomad, cpus", found[_NOMAD_SHARED].batch_cpus)
    yield Figure("batch job, beside a core, cpus", kept.batch_cpus, found[_NOMAD].batch_cpus)
    yield Figure(
        "batch job, beside a lent core, cpus", lent.batch_cpus, kept.batch_cpus, "not lent"
    )
    steals = (100 * one.steal_s / one.wall_s for one in (lent, kept))
    yield Figure(
        "the hypervisor's steal from a lent core, %", next(steals), next(steals), "not lent"
    )
    gained = (lent.batch_cpus - kept.batch_cpus) / (1 - lent.redis_s / lent.wall_s)
    yield Figure("the core's idle time that it did not get, %", 100 * (1 - gained)).under(20)
    [reclaims] = re.findall(r"^corelet_cpu_reclaims_total (\S+)", metrics, re.MULTILINE)
    yield Figure("times that Redis took its core back", float(reclaims)).under(1)


@contextlib.contextmanager
def _redis_server() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        (server := Path(directory, "redis-server")).symlink_to(shutil.which(REDIS) or REDIS)
        yield server


@contextlib.contextmanager
def _beside_batch(address: str, server: Path, *, cores: int, lends: bool) -> Iterator[int]:
    """Run Redis, and a busy process for each cpu. Gives Redis's port."""
    port = free_port()
    arguments = ["--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    redis = {
        **shell_task("raw_exec", "redis", "", cores=cores),
        "Config": {"command": str(server), "args": arguments},
        "Resources": {"MemoryMB": 128, **({"Cores": cores} if cores else {"CPU": 500})},
        "Meta": {"corelet_lend": "idle"} if lends else None,
    }
    batch = {
        **shell_task("raw_exec", "batch", _BATCH),
        "Resources": {"MemoryMB": 32, "CPU": 500},
        "Meta": {"corelet_borrow": "idle"} if lends else None,
    }
    with running(address, [batch], count=len(os.sched_getaffinity(0))) as batch_job:
        batch_job.wait("Running")
        batch_job.stamped_at("main")
        with running(address, [redis]) as redis_job:
            redis_job.wait("Running")
            yield port


def _load(port: int, length_s: float, totals: _Totals) -> None:
    with until(lambda: _connect(port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.sendall(b"INFO server\r\n")
        [redis] = map(int, re.findall(rb"process_id:(\d+)", connection.recv(1 << 16)))
        batch = task_shells(process_table())
        cpus = os.sched_getaffinity(redis)
        with _as_a_distant_client(cpus):
            steal_s = _steal_s(cpus)
            redis_s, batch_s, began_s = _cpu_s([redis]), _cpu_s(batch), time.perf_counter()
            totals.times_ms += _paced_times_ms(connection, int(length_s * _PER_S))
            totals.wall_s += time.perf_counter() - began_s
            totals.redis_s += _cpu_s([redis]) - redis_s
            totals.batch_s += _cpu_s(batch) - batch_s
            totals.steal_s += _steal_s(cpus) - steal_s


def _connect(port: int) -> socket.socket | None:
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(("127.0.0.1", port))
    return None


@contextlib.contextmanager
def _as_a_distant_client(redis_cpus: set[int]) -> Iterator[None]:
    """Keep off the core, and never wait behind the batch job: that would not be Redis's time."""
    mine = os.sched_getaffinity(0)
    os.sched_setaffinity(0, mine - redis_cpus or mine)
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        os.sched_setaffinity(0, mine)


def _paced_times_ms(connection: socket.socket, count: int) -> list[float]:
    """A request that a slow reply has held up is timed from when it was due."""
    times_ms, began_s = [], time.perf_counter()
    for number in range(count):
        from_s = began_s + number / _PER_S
        if (early_s := from_s - time.perf_counter()) > 0:
            time.sleep(early_s)
            from_s = time.perf_counter()
        connection.sendall(_REQUEST)
        if not (reply := connection.recv(64)).startswith(b":"):
            raise RuntimeError(f"Redis answered {reply!r}")
        times_ms.append(1000 * (time.perf_counter() - from_s))
    return times_ms


def _steal_s(cpus: set[int]) -> float:
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    names = {f"cpu{cpu}" for cpu in cpus}
    return sum(int(row[8]) for row in rows if row[0] in names) / os.sysconf("SC_CLK_TCK")


def _cpu_s(pids: Iterable[int]) -> float:
    """Read each process's own clock, as clock_getcpuclockid(3) names it."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
