"""Many callers that follow one task's log, or that wait for its job to change."""

import contextlib
import json
import multiprocessing
import selectors
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import attrs
import h11
import msgspec

from benchmarks._agents import open_corelet, subject_of
from benchmarks._figures import Figure
from benchmarks._floor import plain_writer
from benchmarks._jobs import Job, fetch, running, shell_task, submit
from benchmarks._processes import agent_processes, cpu_seconds
from benchmarks._sizes import Sizes
from integration.support.agent import Agent

_READERS = 200
_BURSTS = 5
_SETTLE_S = 1
_PATIENCE_S = 60
_CHANGES = 10
_LINES_PER_S = 10
_MOST_WAIT_S = 0.3
_MOST_CPU_PERCENT = 10
# Each line has its number and the time. `read` waits on a pipe that stays empty, with no fork.
_WRITER = (
    "mkfifo local/idle; exec 3<>local/idle; "
    f"while true; do echo $((n += 1)) $EPOCHREALTIME; read -t {1 / _LINES_PER_S} <&3; done"
)


class _Frame(msgspec.Struct, rename="pascal"):
    data: bytes = b""


_FRAMES = msgspec.json.Decoder(_Frame)


@attrs.define(eq=False)
class _Follower:
    """Reads a log from its start, and raises unless it gets each line once and in order."""

    connection: socket.socket
    _arrivals: list[tuple[float, bytes]] = attrs.Factory(list)

    def receive(self) -> None:
        """Parsing is left for later, so as to take no cpu from the agent meanwhile."""
        if not (data := self.connection.recv(1 << 16)):
            raise RuntimeError("a follower's connection was closed")
        self._arrivals.append((time.time(), data))

    def wait_for_a_line(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not self.lines():
            if time.monotonic() > deadline:
                raise TimeoutError("a follower gets only heartbeats")
            self.receive()

    def lines(self) -> list[tuple[float, float]]:
        """When each line was written, and when it came."""
        http = h11.Connection(h11.CLIENT)
        http.send(h11.Request(method="GET", target="/", headers=[("Host", "localhost")]))
        found: list[tuple[float, float]] = []
        frame = text = b""
        for came_at, data in self._arrivals:
            http.receive_data(data)
            while (event := http.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Data):
                    *frames, frame = (frame + event.data).split(b"}")
                    text += b"".join(_FRAMES.decode(one + b"}").data for one in frames)
                elif not (isinstance(event, h11.Response) and event.status_code == 200):
                    raise RuntimeError(f"a follower got {event}")
            *lines, text = text.split(b"\n")
            for number, written_at in map(bytes.split, lines):
                if int(number) != len(found) + 1:
                    raise RuntimeError(f"a follower got line {int(number)} after {len(found)}")
                found.append((float(written_at), came_at))
        return found


def readers(sizes: Sizes) -> Iterator[Figure]:
    task = shell_task("raw_exec", "main", _WRITER)
    with open_corelet() as agent, running(agent.address, [task]) as job:
        job.wait("Running")
        [alloc] = json.loads(fetch(f"{agent.address}/v1/job/{job.id}/allocations"))
        follow = f"/v1/client/fs/logs/{alloc['ID']}?task=main&type=stdout&follow=true"
        # With an index that is never reached, it ends only when its caller leaves.
        block = f"/v1/job/{job.id}/allocations?index={1 << 40}"

        waits = [_worst_wait_s(agent, job, follow, block) for _ in range(_BURSTS)]
        name = f"Worst wait while {2 * _READERS} readers connect, s"
        yield Figure(name, statistics.median(waits)).under(_MOST_WAIT_S)
        yield Figure(f"  the worst of {_BURSTS} such bursts", max(waits))

        percent, delay_ms = _following(agent, follow, sizes.window_s)
        name = f"{_READERS} followers, {_LINES_PER_S} lines a second, % of a cpu"
        yield Figure(name, percent).under(_MOST_CPU_PERCENT)
        floor = _plain_writes_percent(sizes.window_s)
        yield Figure("  its floor: the writes to the sockets alone", floor, percent, "all")
        yield Figure("  from a line's writing to its last follower, ms", delay_ms)

        alone_ms = _short_job_cpu_ms(agent)
        with _open_requests(agent, [block] * _READERS) as blocked:
            time.sleep(_SETTLE_S)
            beside_ms = _short_job_cpu_ms(agent)
            _check_unanswered(blocked)
        name = f"A short job beside {_READERS} blocking reads, cpu, ms"
        yield Figure(name, beside_ms, alone_ms, "alone")


@contextlib.contextmanager
def _open_requests(agent: Agent, paths: Sequence[str]) -> Iterator[list[socket.socket]]:
    """Send each on a connection of its own, with no token, and wait for no reply."""
    with contextlib.ExitStack() as stack:
        sockets = []
        for path in paths:
            connection = socket.create_connection(("127.0.0.1", agent.port), _PATIENCE_S)
            sockets.append(stack.enter_context(connection))
            sockets[-1].sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        yield sockets


def _worst_wait_s(agent: Agent, job: Job, follow: str, block: str) -> float:
    time.sleep(_SETTLE_S)  # For the last burst's connections to close.
    with (
        _another_caller(f"{agent.address}/v1/job/{job.id}/summary") as stop_it,
        _open_requests(agent, [block, follow] * _READERS) as sockets,
    ):
        followers = [_Follower(one) for one in sockets[1::2]]
        time.sleep(_SETTLE_S)
        for follower in followers:
            follower.wait_for_a_line()
        _check_unanswered(sockets[::2])
        return stop_it()


@contextlib.contextmanager
def _another_caller(url: str) -> Iterator[Callable[[], float]]:
    """A process that asks again as soon as it is answered. Stopping it gives its longest wait."""
    ours, theirs = multiprocessing.Pipe()

    def keep_asking() -> None:
        fetch(url)
        theirs.send("ready")
        worst_s = 0.0
        while not theirs.poll():
            began = time.monotonic()
            fetch(url)
            worst_s = max(worst_s, time.monotonic() - began)
        theirs.send(worst_s)

    def stop() -> float:
        ours.send("stop")
        return float(ours.recv())

    process = multiprocessing.get_context("fork").Process(target=keep_asking)
    with ours:
        with theirs:
            process.start()
        try:
            ours.recv()
            yield stop
        finally:
            process.kill()
            process.join()


def _check_unanswered(sockets: Sequence[socket.socket]) -> None:
    for one in sockets:
        one.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            raise RuntimeError(f"a read did not block: {one.recv(1000)!r}")


def _following(agent: Agent, follow: str, window_s: float) -> tuple[float, float]:
    """The cpu in percent, and how long the median line took to reach every follower, in ms."""
    pids = agent_processes(subject_of(agent).pids)
    time.sleep(_SETTLE_S)  # The last burst's connections count until the agent sees them close.
    with _open_requests(agent, [follow] * _READERS) as sockets:
        followers = [_Follower(one) for one in sockets]
        for follower in followers:
            follower.wait_for_a_line()
        _receive(followers, _SETTLE_S)
        began, before_s = time.time(), sum(cpu_seconds(pids).values())
        _receive(followers, window_s)
        ended, used_s = time.time(), sum(cpu_seconds(pids).values()) - before_s
        _receive(followers, _SETTLE_S)
    delays = [
        [came_at - written_at for written_at, came_at in one.lines() if began < written_at < ended]
        for one in followers
    ]
    slowest = [max(of_line) for of_line in zip(*delays, strict=True)]
    if len(slowest) < 0.9 * _LINES_PER_S * window_s:
        raise RuntimeError(f"only {len(slowest)} lines came in {window_s} s")
    return 100 * used_s / (ended - began), 1000 * statistics.median(slowest)


def _plain_writes_percent(window_s: float) -> float:
    with plain_writer(_READERS, _LINES_PER_S) as (pid, sockets):
        before_s = cpu_seconds([pid])[pid]
        _receive([_Follower(one) for one in sockets], window_s)
        return 100 * (cpu_seconds([pid])[pid] - before_s) / window_s


def _receive(followers: Sequence[_Follower], duration_s: float) -> None:
    deadline = time.monotonic() + duration_s
    with selectors.DefaultSelector() as selector:
        for follower in followers:
            selector.register(follower.connection, selectors.EVENT_READ, follower)
        while (left_s := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left_s):
                key.data.receive()


def _short_job_cpu_ms(agent: Agent) -> float:
    """Of the agent, from the job's submission to its end."""
    pids, task = subject_of(agent).pids, shell_task("raw_exec", "main", "true")
    used = []
    for _ in range(_CHANGES):
        before_s = sum(cpu_seconds(pids).values())
        job = submit(agent.address, [task], kind="batch")
        time.sleep(0.3)  # Not to count more requests if it is slower.
        job.wait("Complete")
        used.append(sum(cpu_seconds(pids).values()) - before_s)
    return 1000 * statistics.median(used)
