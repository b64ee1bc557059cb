"""The jobs that are churned, and the verdict on each.

A task writes every line twice: to its output, and straight into a file, its *witness*. The witness
says what really ran, and corelet's events and logs have to agree with it.
"""

from typing import Literal

import attrs

from integration.chaos.observer import CORES, MARK
from integration.counter import NO_RESCHEDULING
from integration.running import job, parse_cpus, task
from integration.stories.overlap import print_mask

DRIVERS = ("raw_exec", "exec", "docker")
_FOR_EVER = 10**9
# What a process had read and not yet written dies with it. This is how far back that may reach.
_IN_FLIGHT_S = 1.0

_SCRIPT = """
    {first}
    say() {{
        read up idle < /proc/uptime
        echo "$up $1" >> $NOMAD_ALLOC_DIR/witness
        echo "$up $1"
    }}
    trap 'last=0' INT TERM
    i=0 last={ticks}
    say begin
    while [ $((i += 1)) -le $last ]; do say $i; usleep {tick_us}; done
    say end
    {first}
    exit {exit_code}
"""


@attrs.frozen(kw_only=True)
class Plan:
    name: str
    driver: str
    cores: int
    ending: Literal["exits", "restarts once", "is stopped"]
    ticks: int
    exit_code: int
    # Shared tasks, whose masks this one reads as its first act and its last. No sampling could
    # be sure to catch those two moments.
    neighbours: tuple[int, ...] = ()

    @classmethod
    def draw(cls, rng, name, *, cores, neighbours):
        driver = rng.choice(DRIVERS)
        ending = rng.choice(["exits", "exits", "restarts once", "is stopped"])
        sees_host = rng.random() < 0.5 or driver == "raw_exec"
        return cls(
            name=name,
            driver=driver,
            cores=cores,
            ending=ending,
            ticks=rng.choice([0, 2, 10, 30]),
            exit_code=rng.choice([0, rng.randint(1, 100)]) if ending == "exits" else 7,
            neighbours=neighbours if cores and sees_host else (),
        )

    @property
    def runs(self):
        return 2 if self.ending == "restarts once" else 1

    def hcl(self, mark, tick_s):
        looks = [print_mask("theirs", pid) for pid in self.neighbours]
        looks.append(print_mask("mine", "self"))
        script = _SCRIPT.format(
            first=f"{{ {'; '.join(looks)}; }} >> $NOMAD_ALLOC_DIR/edges",
            ticks=_FOR_EVER if self.ending == "is stopped" else self.ticks,
            tick_us=int(tick_s * 1e6),
            exit_code=self.exit_code,
        )
        body = f"""
            env {{\n{MARK} = "{mark}"\n{CORES} = "{self.cores}"\n}}
            resources {{\n{f"cores = {self.cores}" if self.cores else "cpu = 20"}\nmemory = 32\n}}
            restart {{\nattempts = {self.runs - 1}\ndelay = "200ms"\nmode = "fail"\n}}
            kill_timeout = "10m"
        """
        config = 'pid_mode = "host"' if self.neighbours and self.driver != "raw_exec" else ""
        main = task("main", script, driver=self.driver, body=body, config=config)
        return job(self.name, main, group=NO_RESCHEDULING)


@attrs.frozen(kw_only=True)
class Outcome:
    allocations: int
    events: list
    log: list
    witness: list
    edges: list


@attrs.frozen
class Kill:
    victim: str
    at_s: float  # Since the boot, as a task's lines are stamped.
    back_at_s: float

    def covers(self, moment_s):
        return self.at_s - _IN_FLIGHT_S <= moment_s <= self.back_at_s


def judge(plan, outcome, kills):
    """The findings, and the losses that the docs allow. Each begins with its kind."""
    findings, excused = [], []
    words = [line.split()[1] for line in outcome.witness]
    begun, ended = words.count("begin"), words.count("end")
    codes = [event["ExitCode"] for event in outcome.events if event["Type"] == "Terminated"]
    if outcome.allocations > 1 or begun > plan.runs:
        findings.append(f"doubled task: {begun} runs in {outcome.allocations} allocations")
    elif ended < plan.runs:
        findings.append(f"lost task: {begun} of {plan.runs} runs began, and {ended} ended")
    elif codes != [plan.exit_code] * plan.runs:
        findings.append(f"lost exit code: {codes} for {plan.exit_code}")

    logged = set(outcome.log)
    if outcome.log != [line for line in outcome.witness if line in logged]:
        findings.append("garbled log: lines are repeated, broken or out of order")
    for line in outcome.witness:
        if line not in logged:
            if why := _excuse_line(plan, float(line.split()[0]), outcome, kills):
                excused.append(why)
            else:
                findings.append(f"lost line: {line}")

    masks = {"mine": set(), "theirs": set()}
    for word, cpus in map(str.split, outcome.edges):
        masks[word] |= parse_cpus(cpus)
        if word == "mine":
            if shared := masks["mine"] & masks["theirs"]:
                findings.append(f"overlap: a neighbour had {sorted(shared)} at the start or end")
            masks = {"mine": set(), "theirs": set()}
    return findings, excused


def _excuse_line(plan, written_s, outcome, kills):
    victims = {kill.victim for kill in kills if kill.covers(written_s)}
    if plan.driver == "docker":
        return "line written while the engine was away" if "engine" in victims else ""
    ends = [float(line.split()[0]) for line in outcome.witness if line.endswith(" end")]
    is_last = any(0 <= end_s - written_s <= _IN_FLIGHT_S for end_s in ends)
    if is_last and {"agent", "keeper"} <= victims:
        return "last line of a task that ended as the agent and the keeper died"
    return ""
