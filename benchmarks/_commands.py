"""How long the command line takes, beside Nomad's own against the same agent."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks._agents import open_corelet
from benchmarks._figures import Figure
from benchmarks._jobs import quiet_task, running
from benchmarks._sizes import Sizes

_START_LIMIT_MS = 100
_JOB_FILE = str(Path(__file__).parents[1] / "examples/lifecycle.nomad.hcl")


def commands(sizes: Sizes) -> Iterator[Figure]:
    programs = str(Path(sys.executable).with_name("corelet")), os.environ.get("NOMAD", "nomad")
    with open_corelet() as agent, running(agent.address, [quiet_task("exec")]) as job:
        job.wait("Running")
        alloc_id = agent.allocs(job.id)[0]["ID"]

        def compare(name: str, *rest: str) -> Figure:
            lines = [[program, *name.split(), *rest] for program in programs]
            pairs = [[_wall_ms(line, agent.address) for line in lines] for _ in range(sizes.runs)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            return Figure(f"{name}, from start to exit (ms)", ours, theirs)

        yield compare("job status").under(_START_LIMIT_MS)
        yield compare("alloc status", alloc_id).under(_START_LIMIT_MS)
        yield compare("alloc logs", alloc_id).under(_START_LIMIT_MS)
        yield compare("job run -h").under(_START_LIMIT_MS)
        # These two go on to load a parser, and to start a process.
        yield compare("job run -output", _JOB_FILE)
        yield compare("alloc exec -i=false", alloc_id, "/bin/busybox", "true")


def _wall_ms(line: Sequence[str], address: str) -> float:
    env = {"PATH": os.environ["PATH"], "NOMAD_ADDR": address}
    began = time.perf_counter()
    subprocess.run(line, env=env, capture_output=True, check=True)
    return (time.perf_counter() - began) * 1000
