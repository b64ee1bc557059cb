"""Feeds seeded input to each parser, under a cap on memory and on each input's cpu time.

A target reads its input, and gives the message if it was refused. Anything else is a find.
"""

import argparse
import contextlib
import random
import resource
import signal
import sys
import tempfile
import traceback

from tests.fuzz import job_files as jobs
from tests.fuzz import small_formats as small

MEMORY_BYTES = 1 << 30
CPU_S_PER_INPUT = 10

# Each with how many inputs it gets in one round.
TARGETS = {
    "hcl-syntax": (jobs.draw_damaged_job, jobs.read_job_file, 300),
    "hcl-expressions": (jobs.draw_expression, jobs.evaluate, 1500),
    "hcl-jobs": (jobs.draw_hcl_job, jobs.read_job_file, 120),
    "json-jobs": (jobs.draw_json_job, jobs.read_job_file, 100),
    "submitted-jobs": (jobs.draw_submitted_job, jobs.read_submitted_job, 250),
    "agent-config": (jobs.draw_agent_config, jobs.read_agent_config, 400),
    "cpu-lists": (small.draw_cpu_list, small.read_cpu_list, 1000),
    "durations": (small.draw_duration, small.read_duration, 1000),
    "keeper-protocol": (small.draw_keeper_packet, small.read_keeper_packet, 1000),
    "keeper-journal": (small.draw_journal, small.read_journal, 400),
    "docker-frames": (small.draw_frames, small.read_frames, 200),
}


class HangError(BaseException):
    """Not an `Exception`, which a parser might take for a mistake in its input."""


def _hang(*_):
    raise HangError(f"over {CPU_S_PER_INPUT} s of cpu")


def fuzz(name, seeds):
    """Prints the first find at each place in the code, and gives their number."""
    draw, read, count = TARGETS[name]
    places, accepted = set(), 0
    for seed in seeds:
        rng = random.Random(f"{name} {seed}")
        for _ in range(count):
            given = draw(rng)
            signal.setitimer(signal.ITIMER_PROF, CPU_S_PER_INPUT)
            try:
                refusal = read(given)
                assert refusal is None or refusal.encode(), "a refusal with no message"
                accepted += refusal is None
            except (Exception, HangError) as error:
                frames = traceback.extract_tb(error.__traceback__)
                if (place := (type(error), frames[-1].filename, frames[-1].lineno)) not in places:
                    places.add(place)
                    print(f"{name} failed on {given!a:.1500}")
                    print(f"{''.join(traceback.format_list(frames[-3:]))}{error!a:.500}")
                    print(f"replay it with: python -m tests.fuzz {name} --first-seed {seed}\n")
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{name}: {count * len(seeds)} inputs, {accepted} accepted, {len(places)} finds")
    return len(places)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all of: {' '.join(TARGETS)}")
    parser.add_argument("--rounds", type=int, default=1, help="each has a seed of its own")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _hang)
    seeds = range(options.first_seed, options.first_seed + options.rounds)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return bool(sum(fuzz(name, seeds) for name in options.targets or TARGETS))


if __name__ == "__main__":
    sys.exit(main())
