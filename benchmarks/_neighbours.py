"""What reserving a core is for: a latency-sensitive task beside cpu hogs.

The task repeats a fixed piece of work from its first instruction on, and reads the clock between
repeats. All run in containers.
"""

import contextlib
import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks._agents import open_corelet, open_docker, open_nomad
from benchmarks._figures import Figure
from benchmarks._jobs import running, shell_task, stamp
from benchmarks._plot import plot_tails
from benchmarks._sizes import Sizes

PICTURE = Path("build/neighbours.png")

_ALONE, _UNPINNED = "alone", "unpinned"
_NOMAD, _CORELET = "cores under Nomad", "cores under corelet"
_FIRST, _STEADY = "first three seconds", "steady state"
_FIRST_S, _STEADY_FROM_S, _LENGTH_S = 3, 4, 8
_HOGS_PER_CPU = 2
_NEAR_ALONE = 1.1

# The readings go to the secrets folder, which is in memory, so that the disk adds nothing.
_WORK = f"""
end=$((EPOCHSECONDS + {_LENGTH_S} + 1))
while [ $EPOCHSECONDS -lt $end ]; do
    echo $EPOCHREALTIME
    i=0; while [ $i -lt 300 ]; do i=$((i + 1)); done
done > $NOMAD_SECRETS_DIR/clocks
cp $NOMAD_SECRETS_DIR/clocks $NOMAD_ALLOC_DIR/part; mv $NOMAD_ALLOC_DIR/part $NOMAD_ALLOC_DIR/clocks
"""
_HOG = f"{stamp('main')}; trap 'exit 0' INT TERM; while :; do :; done"


def neighbours(sizes: Sizes) -> Iterator[Figure]:
    times_ms: dict[str, dict[str, list[float]]] = {
        period: defaultdict(list) for period in (_FIRST, _STEADY)
    }

    def run(setting: str, address: str, *, cores: int) -> None:
        clocks = _read_clocks(address, cores)
        times_ms[_FIRST][setting] += _gaps_ms(clocks, 0, _FIRST_S)
        times_ms[_STEADY][setting] += _gaps_ms(clocks, _STEADY_FROM_S, _LENGTH_S)

    with open_docker() as engine:
        with open_corelet(engine.host) as agent:
            for _ in range(sizes.rounds):
                run(_ALONE, agent.address, cores=0)
                with _hogs(agent.address):
                    run(_CORELET, agent.address, cores=1)
                    run(_UNPINNED, agent.address, cores=0)
        with open_nomad(engine.host) as nomad, _hogs(nomad.address):
            for _ in range(sizes.rounds):
                time.sleep(_FIRST_S)  # For Nomad to give the hogs their core back.
                run(_NOMAD, nomad.address, cores=1)

    plot_tails(times_ms, PICTURE)
    for period, by_setting in times_ms.items():
        alone = _p99(by_setting[_ALONE])
        for setting in (_UNPINNED, _NOMAD, _CORELET):
            p99 = Figure(f"p99, {period}, {setting}, ms", _p99(by_setting[setting]), alone, _ALONE)
            yield p99.within(_NEAR_ALONE) if setting == _CORELET else p99


@contextlib.contextmanager
def _hogs(address: str) -> Iterator[None]:
    count = _HOGS_PER_CPU * len(os.sched_getaffinity(0))
    with running(address, [shell_task("docker", "hog", _HOG)], count=count) as job:
        job.wait("Running")
        job.stamped_at("main")
        yield


def _read_clocks(address: str, cores: int) -> list[float]:
    task = shell_task("docker", "main", _WORK, cores=cores)
    with running(address, [task], kind="batch") as job:
        time.sleep(_LENGTH_S + 2)  # Polling meanwhile would make one more neighbour.
        job.wait("Complete")
        return job.clocks("clocks")[0]


def _gaps_ms(clocks: Sequence[float], from_s: float, to_s: float) -> list[float]:
    pairs = itertools.pairwise(clocks)
    return [1000 * (end - start) for start, end in pairs if from_s <= start - clocks[0] < to_s]


def _p99(samples: Sequence[float]) -> float:
    return statistics.quantiles(samples, n=100)[-1]
