"""Plays seeds, and prints each difference between Nomad and corelet that has no excuse."""

import argparse
import sys
from collections import Counter

from integration.peer.differential.comparison import ACTIONS, play_all

parser = argparse.ArgumentParser(prog="python -m integration.peer.differential", usage=__doc__)
parser.add_argument("seed", type=int, help="the first")
parser.add_argument("--count", type=int, default=1, help="of seeds")
parser.add_argument("--actions", type=int, default=ACTIONS, help="of each seed")
options = parser.parse_args()

actions, excused, failed = Counter(), Counter(), []
for report in play_all(range(options.seed, options.seed + options.count), options.actions):
    actions += report.actions
    excused += report.excused
    failed += [report.seed] if report.differences else []
    if report.differences or options.count == 1:
        print(report, flush=True)
print(f"{actions.total()} actions: {dict(actions)}")
for name, count in excused.most_common():
    print(f"excused {count} times: {name}")
print(f"{len(failed)} of {options.count} seeds differ: {failed}")
sys.exit(bool(failed))
