"""Runs schedules, or replays one and prints all that happened in it."""

import argparse
import collections
import gc
import hashlib
import os
import sys
import time
import traceback

if os.environ.get("PYTHONHASHSEED") != "0":  # The order of a set of names must replay too.
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})

from tests.simulation.schedule import explore, run_schedule


def replay(name):
    result = run_schedule(name)
    for when, what in result.trace:
        print(f"{when:9.3f}  {what}")
    if result.violation:
        traceback.print_exception(result.violation, file=sys.stdout)
    return bool(result.violation)


def run_many(results):
    count, failures, struck, digest = 0, 0, collections.Counter(), hashlib.sha256()
    for result in results:
        count += 1
        struck.update(trouble for _, trouble in result.troubles.struck)
        digest.update(repr(result.trace).encode())
        if count % 500 == 0:
            print(f"{count} so far, in {time.process_time():.0f} s of cpu", file=sys.stderr)
        if result.violation:
            failures += 1
            print(f"schedule {result.name} {result.violation}")
            print(f"  replay it with: python -m tests.simulation {result.name}", flush=True)
    print(f"{count} schedules, {failures} failed, digest {digest.hexdigest()[:16]}")
    print(", ".join(f"{trouble}: {times}" for trouble, times in sorted(struck.items())))
    print(f"{time.process_time():.1f} s of cpu")
    return bool(failures)


parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
parser.add_argument("schedule", nargs="?", help="one to replay, such as 17:crash@42 or 17:storm")
parser.add_argument("--count", type=int, default=10_000)
parser.add_argument("--first-seed", type=int, default=0)
parser.add_argument("--stride", type=int, default=1, help="sweep only every Nth crossing")
options = parser.parse_args()
gc.freeze()
gc.set_threshold(200_000)  # Collections would take a fifth of the time.
if options.schedule:
    sys.exit(replay(options.schedule))
sys.exit(run_many(explore(options.count, first_seed=options.first_seed, stride=options.stride)))
