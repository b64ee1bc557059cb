"""From submitting a job to its tasks' first instructions."""

import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from fractions import Fraction

from benchmarks._agents import Subject, open_corelet, open_docker, under_both
from benchmarks._figures import Figure
from benchmarks._floor import commit_ms, sandbox_ms
from benchmarks._jobs import quiet_task, running, shell_task, stamp, until
from benchmarks._processes import BUSYBOX, process_table, task_shells
from benchmarks._sizes import Sizes
from integration.support.engine import IMAGE, Engine
from integration.support.podman import open_podman

_START_RATIO = Fraction(1, 12)
_DOCKER_ALLOWANCE_MS = 20


def starts(sizes: Sizes) -> Iterator[Figure]:
    def measure(agent: Subject) -> list[float]:
        return [
            _median(lambda: first_instruction_ms(agent.address, "exec"), sizes.runs),
            _median(lambda: _chain_ms(agent.address), sizes.runs),
        ]

    theirs, ours = under_both(measure)
    yield Figure("Submit to first instruction, exec, ms", ours[0], theirs[0]).within(_START_RATIO)
    yield Figure("  its floor: the keeper alone, ms", sandbox_ms(sizes.runs), ours[0], "all")
    yield Figure("  and one durable commit, ms", commit_ms(sizes.runs), ours[0], "all")
    yield Figure("Submit to poststart, exec, ms", ours[1], theirs[1]).within(_START_RATIO)


def docker(sizes: Sizes) -> Iterator[Figure]:
    def measure(agent: Subject) -> tuple[float, float]:
        """The engine's own start takes turns with the agent's, so that both meet the same noise.

        Nobody polls during the engine's start, so nobody does during the agent's.
        """
        pairs = [
            (first_instruction_ms(agent.address, "docker", quiet_s=1), _engine_ms(engine))
            for _ in range(sizes.runs)
        ]
        with_agent, alone = map(statistics.median, zip(*pairs, strict=True))
        return with_agent, with_agent - alone

    with open_docker() as engine:
        theirs, ours = under_both(measure, engine.host)
    yield Figure("Submit to first instruction, docker, ms", ours[0], theirs[0])
    over = Figure("  of which over the engine's create and start, ms", ours[1], theirs[1])
    yield over.under(_DOCKER_ALLOWANCE_MS)


def overlap(sizes: Sizes) -> Iterator[Figure]:
    drivers, samples = ("raw_exec", "exec", "docker"), max(sizes.runs // 2, 1)
    with open_docker() as engine:
        results = under_both(
            lambda agent: [max(_overlaps_ms(agent.address, driver, samples)) for driver in drivers],
            engine.host,
        )
    for driver, theirs, ours in zip(drivers, *results, strict=True):
        yield Figure(f"core_overlap_ms, {driver}, worst of {samples}", ours, theirs).under(0)


def podman(sizes: Sizes) -> Iterator[Figure]:
    """Only corelet is measured, since it is the agent that moves a container, not the plugin."""
    samples = max(sizes.runs // 2, 1)
    with open_podman() as service, open_corelet(config=service.config()) as agent:
        agent.wait_driver("podman")
        worst = max(_overlaps_ms(agent.address, "podman", samples))
        agent.purge()
    yield Figure(f"core_overlap_ms, podman, worst of {samples}", worst).under(0)


def first_instruction_ms(address: str, driver: str, *, quiet_s: float = 0) -> float:
    with running(address, [quiet_task(driver)]) as job:
        time.sleep(quiet_s)
        job.wait("Running")
        return 1000 * (job.stamped_at("main") - job.submitted_at)


def _chain_ms(address: str) -> float:
    before = shell_task("exec", "pre", stamp("pre"), hook="prestart")
    after = shell_task("exec", "post", stamp("post"), hook="poststart")
    with running(address, [before, quiet_task("exec"), after]) as job:
        job.wait("Running")
        return 1000 * (job.stamped_at("post") - job.submitted_at)


def _engine_ms(engine: Engine) -> float:
    client = engine.client
    assert client
    host = client.create_host_config(network_mode="host")
    time.sleep(random.uniform(0.3, 0.6))
    began = time.time()
    container = client.create_container(
        IMAGE, [BUSYBOX, "sh", "-c", "echo $EPOCHREALTIME"], host_config=host
    )
    try:
        client.start(container)
        client.wait(container)
        return 1000 * (float(client.logs(container)) - began)
    finally:
        client.remove_container(container, force=True)


def _overlaps_ms(address: str, driver: str, samples: int) -> Iterator[float]:
    """How long a shared task could still run on a core after its new owner had started.

    Below zero, it had been moved off in time. The mask is polled, so errors count against agents.
    """
    with running(address, [quiet_task(driver)]) as shared:
        shared.wait("Running")
        shared.stamped_at("main")
        pid = min(task_shells(process_table()))
        every_core = os.sched_getaffinity(pid)
        for _ in range(samples):
            if driver == "docker":
                time.sleep(random.uniform(0, 3))  # Nomad moves containers on a timer of 3 s.
            with running(address, [quiet_task(driver, cores=1)]) as owner:
                until(lambda: os.sched_getaffinity(pid) != every_core, 0.002)
                moved_at = time.time()
                owner.wait("Running")
                yield 1000 * (moved_at - owner.stamped_at("main"))
            until(lambda: os.sched_getaffinity(pid) == every_core)


def _median(sample: Callable[[], float], runs: int) -> float:
    return statistics.median(sample() for _ in range(runs))
