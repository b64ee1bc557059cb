"""The jobs that are churned, and the verdict on each.

A task writes every line twice: to its output, and straight into a file, its *witness*. The witness
says what really ran, and corelet's events and logs have to agree with it.
"""

from typing import Literal

import attrs

from integration.chaos import plugin_losses
from integration.chaos.observer import CORES, LENDING, MARK
from integration.guest_scripts.overlap import print_mask
from integration.support.counter import NO_RESCHEDULING
from integration.support.podman import podman_task
from integration.support.running import job, parse_cpus, task

DRIVERS = ("raw_exec", "exec", "docker")
CHURNED_DRIVERS = (*DRIVERS, "podman")
_FOR_EVER = 10**9
_WAIT_FOR_ENGINE_S = 25  # The driver gives up a pause short of its 30 s.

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
    joins_lending: bool = False  # It lends if it has cores, and borrows otherwise.

    @classmethod
    def draw(cls, rng, name, *, cores, neighbours, borrowers=()):
        driver = rng.choice(CHURNED_DRIVERS)
        ending = rng.choice(["exits", "exits", "restarts once", "is stopped"])
        sees_host = rng.random() < 0.5 or driver == "raw_exec"
        joins_lending = rng.random() < 0.4 and driver != "podman"
        neighbours += () if joins_lending else borrowers
        return cls(
            name=name,
            driver=driver,
            cores=cores,
            ending=ending,
            ticks=rng.choice([0, 2, 10, 30]),
            exit_code=rng.choice([0, rng.randint(1, 100)]) if ending == "exits" else 7,
            neighbours=neighbours if cores and sees_host else (),
            joins_lending=joins_lending,
        )

    @property
    def runs(self):
        return 2 if self.ending == "restarts once" else 1

    def hcl(self, mark, tick_s):
        looks = [print_mask("theirs", pid) for pid in self.neighbours]
        if self.driver == "podman":  # Its plugin has no `pid_mode`.
            looks = [look.replace("/proc/", "/host/proc/") for look in looks]
        looks.append(print_mask("mine", "self"))
        script = _SCRIPT.format(
            first=f"{{ {'; '.join(looks)}; }} >> $NOMAD_ALLOC_DIR/edges",
            ticks=_FOR_EVER if self.ending == "is stopped" else self.ticks,
            tick_us=int(tick_s * 1e6),
            exit_code=self.exit_code,
        )
        key = ("corelet_lend" if self.cores else "corelet_borrow") * self.joins_lending
        body = f"""
            env {{\n{MARK} = "{mark}"\n{CORES} = "{self.cores}"\n{LENDING} = "{key}"\n}}
            meta {{ {key and f'{key} = "idle"'} }}
            resources {{\n{f"cores = {self.cores}" if self.cores else "cpu = 20"}\nmemory = 32\n}}
            restart {{\nattempts = {self.runs - 1}\ndelay = "200ms"\nmode = "fail"\n}}
            kill_timeout = "10m"
        """
        config = 'pid_mode = "host"' if self.neighbours and self.driver != "raw_exec" else ""
        main = task("main", script, driver=self.driver, body=body, config=config)
        if self.driver == "podman":
            config = 'network_mode = "host"\nvolumes = ["/proc:/host/proc:ro"]'
            main = podman_task("main", script, body=body, config=config)
        return job(self.name, main, group=NO_RESCHEDULING)


@attrs.frozen
class Event:
    type: str
    at_s: float  # Since the boot, like every time here.
    message: str = ""
    exit_code: int = 0

    @property
    def is_unknown(self):
        return self.message.startswith("Exit status unknown")


@attrs.frozen(kw_only=True)
class Outcome:
    allocations: int
    events: list
    log: list
    witness: list
    edges: list

    def moments(self, word):
        return [float(line.split()[0]) for line in self.witness if line.split()[1] == word]


@attrs.frozen
class Kill:
    victim: str
    at_s: float
    back_at_s: float
    # What a process had read and not yet written dies with it. This is how far back that reaches.
    reach_s: float = 1.0
    ready_at_s: float = 0.0  # When an agent next said that it was ready.

    def covers(self, moment_s):
        return self.at_s - self.reach_s <= moment_s <= self.back_at_s


def judge(plan, outcome, kills):
    """The findings, and the losses that docs/agent.md allows. Each begins with its kind."""
    verdicts = [
        *_judge_runs(plan, outcome, kills),
        *_judge_log(plan, outcome, kills),
        *_judge_edges(outcome.edges),
    ]
    excuses = [one for one in verdicts if isinstance(one, _Excuse)]
    return [one for one in verdicts if not isinstance(one, _Excuse)], excuses


class _Excuse(str):
    pass


def _judge_runs(plan, outcome, kills):
    begun, ends = len(outcome.moments("begin")), outcome.moments("end")
    cut_starts = _cut_starts(plan, outcome, kills)
    yield from [_Excuse("start that the engine or the plugin cut short")] * len(cut_starts)
    due = plan.runs - len(cut_starts)
    exits = [event for event in outcome.events if event.type == "Terminated"]
    if outcome.allocations > 1 or begun > plan.runs:
        yield f"doubled task: {begun} runs in {outcome.allocations} allocations"
    elif len(ends) < due:
        yield f"lost task: {begun} of {plan.runs} runs began, and {len(ends)} ended"
    elif len(exits) != due:
        yield f"lost exit code: {len(exits)} for {due} runs"
    for event in exits:
        if event.is_unknown or event.exit_code != plan.exit_code:
            end_s = max((end_s for end_s in ends if end_s <= event.at_s), default=0)
            is_in_doubt = event.is_unknown and "lost in a crash" in event.message
            if is_in_doubt and _was_forgotten(end_s, event, kills):
                yield _Excuse("exit status that is unknown since the engine died")
            elif (
                plan.driver == "podman"
                and event.is_unknown
                and plugin_losses.was_unwatched(end_s, event, outcome, kills)
            ):
                yield _Excuse("exit status that is unknown since the plugin died")
            else:
                yield f"lost exit code: {event.exit_code} for {plan.exit_code}"


def _was_forgotten(end_s, event, kills):
    """Whether the engine died at an exit, or after one that no agent can have seen."""
    victims = _victims(kills, end_s)
    deaths = [one.at_s for one in kills if one.victim == "engine" and end_s < one.at_s < event.at_s]
    if "engine" in victims or (deaths and "agent" in victims):
        return True
    return any(  # A new agent had been spawned, and had not yet adopted the task.
        death_s <= plugin_losses.when_adopted(kill, kills)
        for kill in kills
        if kill.victim == "agent" and kill.at_s < end_s
        for death_s in deaths
    )


def _cut_starts(plan, outcome, kills):
    """The span of each start that the engine died in the last call of, or kept waiting too long."""
    deaths = [kill for kill in kills if kill.victim == "engine" and plan.driver == "docker"]

    def is_cut_by(kill, before, event):
        if event.message.startswith("cannot start the container: the Docker Engine"):
            return before.at_s <= kill.at_s <= event.at_s
        has_waited = event.at_s - max(before.at_s, kill.at_s) > _WAIT_FOR_ENGINE_S
        return has_waited and event.at_s <= kill.back_at_s

    # A stop may be asked for in the middle. What began is killed before the next event.
    events = [event for event in outcome.events if event.type != "Killing"]
    return [
        (before.at_s, after.at_s)
        for before, event, after in zip(events, events[1:], events[2:] + events[-1:], strict=False)
        if event.type == "Driver Failure"
        and (
            any(is_cut_by(one, before, event) for one in deaths)
            or plugin_losses.is_start_cut(before, event, kills)
            or (plan.ticks == 0 and plugin_losses.is_lost_by_podman(event))
        )
    ]


def _judge_log(plan, outcome, kills):
    logged, ends = set(outcome.log), outcome.moments("end")
    if outcome.log != [line for line in outcome.witness if line in logged]:
        yield "garbled log: lines are repeated, broken or out of order"
    cut_starts = _cut_starts(plan, outcome, kills)
    for line in (line for line in outcome.witness if line not in logged):
        written_s = float(line.split()[0])
        victims = _victims(kills, written_s)
        is_last = any(0 <= end_s - written_s <= 1 for end_s in ends)
        if plan.driver == "docker" and "engine" in victims:
            yield _Excuse("line written while the engine was away")
        elif plan.driver == "podman" and plugin_losses.had_no_reader(written_s, kills):
            yield _Excuse("line of a plugin's task while the agent and the keeper were dead")
        elif any(first_s <= written_s <= last_s for first_s, last_s in cut_starts):
            yield _Excuse("line of a start that failed")
        elif plan.driver != "docker" and is_last and {"agent", "keeper"} <= victims:
            yield _Excuse("last line of a task that ended as the agent and the keeper died")
        else:
            yield f"lost line: {line}"


def _victims(kills, moment_s):
    return {kill.victim for kill in kills if kill.covers(moment_s)}


def _judge_edges(edges):
    theirs = set()
    for word, cpus in map(str.split, edges):
        if word == "theirs":
            theirs |= parse_cpus(cpus)
            continue
        if shared := theirs & parse_cpus(cpus):
            yield f"overlap: a neighbour had {sorted(shared)} at the start or the end"
        theirs = set()
