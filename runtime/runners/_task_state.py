"""The state machine of one task: every transition, with no I/O.

`TaskMachine.step` takes an input and the time, and gives at most one effect for `TaskRunner` to
carry out. An input that comes too late for its phase is ignored. A run's last event is added only
after `cleaning`, so whoever sees `Terminated` finds the logs complete and every process gone.
docs/architecture.md has the diagram.
"""

import math
from collections.abc import Mapping
from typing import Literal

import attrs

from corelet.model import EventType, Task, TaskEvent, TaskState, format_duration
from corelet.runtime.runners._restarts import RestartWindow, decide_restart
from corelet.store import Kind
from corelet.terminal import well_formed

KEPT_EVENTS = 10
EXIT_TIMEOUT_S = 30.0  # How long a driver has to report the end of a task that was killed.
START_TIMEOUT_S = 10.0  # How long it has to finish starting a task that is no longer wanted.

Phase = Literal[
    "waiting",
    "preparing",
    "starting",
    "running",
    "delaying",
    "stopping",
    "killing",
    "cleaning",
    "backoff",
    "dead",
]
Effect = Literal["prepare", "cancel", "launch", "signal", "kill", "clean"]
KillMode = Literal["graceful", "no-delay", "kill"]
StopPurpose = Literal["stop", "restart"]
# A "void" run never came to a start, and costs no attempt. A "fatal" one is not tried again.
Verdict = Literal["success", "failure", "fatal", "void"]

ALIVE: tuple[Phase, ...] = ("running", "delaying", "stopping", "killing")
MAY_BE_ALIVE: tuple[Phase, ...] = ("preparing", "starting", *ALIVE)


@attrs.frozen
class Now:
    wall_ns: int  # For events.
    steady_s: float  # For deadlines. Near the wall clock, but it never jumps.
    chance: float  # A random number from 0 to 1.


@attrs.frozen
class Start:
    """It is the task's turn to start."""


@attrs.frozen
class StopRequest:
    """Stop the task, for good or to start it again."""

    purpose: StopPurpose
    kill_mode: KillMode = "graceful"
    reason: str = "User requested restart"
    is_failure: bool = False  # Such a restart goes by the restart policy.
    is_by_sibling: bool = False  # A crash may forget such a stop, since nobody would ask again.


@attrs.frozen
class NewEvent:
    type: EventType
    message: str
    details: Mapping[str, str] = attrs.field(factory=dict)
    fails_task: bool = False

    @classmethod
    def of(cls, type_: EventType, message: str, key: str = "message") -> "NewEvent":
        """Make an event whose details repeat its message under `key`, as Nomad's do."""
        return cls(type_, message, {key: message})


@attrs.frozen
class Ended:
    verdict: Verdict
    event: NewEvent | None = None


@attrs.frozen
class Cleaned:
    error: str | None = None


@attrs.frozen
class Rebooted:
    """The host has restarted, so the run is lost."""

    purpose: StopPurpose


Input = (Start | StopRequest | NewEvent | Ended | Cleaned | Rebooted) | Literal[
    "prepared", "launched", "ready", "overdue"
]


@attrs.frozen(kw_only=True)
class TaskRecord:
    """The whole state of a task, which is saved at each change."""

    phase: Phase = "waiting"
    state: TaskState = TaskState()
    run_number: int = 0
    has_started: bool = False  # And its poststart hooks have returned.
    stop_request: StopRequest | None = None  # The request under which the current run is ending.
    deadline_s: float | None = None
    window: RestartWindow = RestartWindow()
    # How the run ended, held through `cleaning`.
    verdict: Verdict = "void"
    last_events: tuple[TaskEvent, ...] = ()


TASKS = Kind("task", TaskRecord)

Step = tuple[TaskRecord, Effect | None]


def unknown_exit(why: str) -> Ended:
    details = {"exit_code": "-1", "signal": "0", "oom_killed": "false", "exit_message": why}
    return Ended("failure", NewEvent(EventType.TERMINATED, f"Exit status unknown: {why}", details))


@attrs.frozen
class TaskMachine:
    """The transitions of one task, under its job's settings."""

    task: Task
    is_batch: bool

    def step(self, record: TaskRecord, input_: Input, now: Now) -> Step:
        match record.phase, input_:
            case _, NewEvent() as event:
                return _add_event(record, event, now), None
            case "waiting", Start():
                window = record.window if record.run_number else RestartWindow(now.steady_s)
                record = attrs.evolve(record, run_number=record.run_number + 1, window=window)
                return _enter(record, "preparing"), "prepare"
            case _, StopRequest() as request:
                return self._request_stop(record, request, now)
            case "preparing", "prepared" if record.stop_request is None:
                return _enter(record, "starting"), "launch"
            case "preparing", "prepared":
                return _end(record, Ended("void"), now)
            case "preparing" | "starting", "launched":
                return self._launched(record, now)
            case "stopping", "launched":
                # Adopted. The earlier agent may have gone before it could send the signal.
                return self._signal(record, now)
            case phase, "ready" if phase in ALIVE:
                return attrs.evolve(record, has_started=True), None
            case "backoff", "overdue":
                return _enter(record, "waiting"), None
            case "starting", "overdue":
                why = f"Gave up on the start, {START_TIMEOUT_S:.0f}s after the order to stop"
                event = NewEvent.of(EventType.DRIVER, why, "driver_message")
                return _enter(_add_event(record, event, now), "starting"), "cancel"
            case "delaying", "overdue":
                return self._signal(record, now)
            case ("stopping", "overdue") | ("killing", "launched"):
                return _kill(record, now)
            case "killing", "overdue":
                return _end(record, unknown_exit("the driver did not report the end"), now)
            case phase, Ended() as ended if phase in MAY_BE_ALIVE:
                return _end(record, ended, now)
            case phase, Rebooted(purpose) if phase in MAY_BE_ALIVE:
                ended = unknown_exit("the host restarted") if phase in ALIVE else Ended("void")
                return _end(attrs.evolve(record, stop_request=StopRequest(purpose)), ended, now)
            case "cleaning", Cleaned(error):
                return self._conclude(record, error, now), None
        return record, None

    def has_completed(self, record: TaskRecord) -> bool:
        """Whether the run has finished the task, so that losing the record would repeat it."""
        is_unwanted = record.stop_request and not record.stop_request.is_by_sibling
        return record.verdict == "success" and not is_unwanted and self._is_meant_to_finish()

    def _request_stop(self, record: TaskRecord, request: StopRequest, now: Now) -> Step:
        if record.phase in ("waiting", "backoff", "dead"):
            return _stop_idle(record, request, now), None
        earlier = record.stop_request
        if earlier and (earlier.purpose, request.purpose) != ("restart", "stop"):
            if earlier.kill_mode == "kill" or request.kill_mode != "kill":
                if request.purpose == "stop" and not request.is_by_sibling:
                    earlier = attrs.evolve(earlier, is_by_sibling=False)
                # A second request must not push the deadline back.
                return attrs.evolve(record, stop_request=earlier), None
        elif record.phase != "cleaning":
            record = _add_event(record, self._describe_request(request), now)
        record = attrs.evolve(record, stop_request=request)
        if record.phase == "preparing":
            return record, "cancel"
        if record.phase == "starting" and not earlier:
            return _enter(record, "starting", now.steady_s + START_TIMEOUT_S), None
        if record.phase == "running" or (request.kill_mode == "kill" and record.phase in ALIVE):
            return self._begin_to_stop(record, request, now)
        return record, None

    def _describe_request(self, request: StopRequest) -> NewEvent:
        if request.purpose == "restart":
            return NewEvent.of(EventType.RESTART_SIGNALED, request.reason, "restart_reason")
        timeout = format_duration(self.task.kill_timeout_ns)
        message = f"Sent interrupt. Waiting {timeout} before force killing"
        if request.kill_mode == "kill":
            message = "Killing at once"
        return NewEvent(EventType.KILLING, message, {"kill_timeout": timeout})

    def _launched(self, record: TaskRecord, now: Now) -> Step:
        state = attrs.evolve(record.state, state="running", started_at_ns=now.wall_ns)
        record = attrs.evolve(_enter(record, "running"), state=state)
        record = _add_event(record, NewEvent(EventType.STARTED, "Task started by client"), now)
        if record.stop_request:
            return self._begin_to_stop(record, record.stop_request, now)
        return record, None

    def _begin_to_stop(self, record: TaskRecord, request: StopRequest, now: Now) -> Step:
        if request.kill_mode == "kill":
            return _kill(record, now)
        delay_ns = self.task.shutdown_delay_ns
        if request.kill_mode == "no-delay" or not delay_ns:
            return self._signal(record, now)
        message = (
            f"Waiting for shutdown_delay of {format_duration(delay_ns)} before killing the task."
        )
        record = _add_event(record, NewEvent(EventType.SHUTDOWN_DELAY, message), now)
        return _enter(record, "delaying", now.steady_s + delay_ns / 1e9), None

    def _signal(self, record: TaskRecord, now: Now) -> Step:
        return _enter(record, "stopping", now.steady_s + self.task.kill_timeout_ns / 1e9), "signal"

    def _conclude(self, record: TaskRecord, error: str | None, now: Now) -> TaskRecord:
        request, verdict = record.stop_request, record.verdict
        record = _with_events(record, *record.last_events)
        record = attrs.evolve(record, stop_request=None, verdict="void", last_events=())
        if error:
            return _die(record, now, NewEvent(EventType.DRIVER_FAILURE, error, fails_task=True))
        if request and request.purpose == "stop":
            return _die(record, now)
        if request and request.is_failure:
            verdict = "failure"
        elif request:
            return _reset(record, now)
        if verdict == "void":
            return _enter(record, "waiting")
        if verdict == "success" and self._is_meant_to_finish():
            return _die(record, now)
        delay_s, reason = None, "Error was unrecoverable"
        if verdict != "fatal":
            decision = decide_restart(
                self.task.restart_policy, record.window, now_s=now.steady_s, chance=now.chance
            )
            record = attrs.evolve(record, window=decision.window)
            delay_s, reason = decision.delay_s, decision.reason
        if delay_s is None:
            event = NewEvent(EventType.NOT_RESTARTING, reason, {"restart_reason": reason}, True)
            return _die(record, now, event)
        return _enter(_restarting(record, delay_s, reason, now), "backoff", now.steady_s + delay_s)

    def _is_meant_to_finish(self) -> bool:
        lifecycle = self.task.lifecycle
        if lifecycle is None:
            return self.is_batch
        return not lifecycle.sidecar or lifecycle.hook == "poststop"


def _stop_idle(record: TaskRecord, request: StopRequest, now: Now) -> TaskRecord:
    if request.purpose == "stop":
        if record.phase == "dead":
            return record
        return _die(record, now, NewEvent(EventType.KILLING, "Stopped while not running"))
    if record.phase == "dead":
        return _reset(record, now)
    return attrs.evolve(_enter(record, "waiting"), has_started=False)


def _kill(record: TaskRecord, now: Now) -> Step:
    return _enter(record, "killing", now.steady_s + EXIT_TIMEOUT_S), "kill"


def _end(record: TaskRecord, ended: Ended, now: Now) -> Step:
    last = [ended.event] if ended.event else []
    if record.phase in ALIVE and record.stop_request and record.stop_request.purpose == "stop":
        last.append(NewEvent(EventType.KILLED, "Task successfully killed"))
    events = tuple(_stamp(event, now) for event in last)
    record = attrs.evolve(record, verdict=ended.verdict, last_events=events)
    return _enter(record, "cleaning"), "clean"


def _reset(record: TaskRecord, now: Now) -> TaskRecord:
    record = _restarting(record, 0, "Restart was requested", now)
    return attrs.evolve(_enter(record, "waiting"), has_started=False)


def _restarting(record: TaskRecord, delay_s: float, reason: str, now: Now) -> TaskRecord:
    state = attrs.evolve(
        record.state,
        state="pending",
        restarts=record.state.restarts + 1,
        last_restart_ns=now.wall_ns,
        finished_at_ns=0,
    )
    delay_ns = math.ceil(delay_s * 1e3) * 10**6
    details = {"restart_reason": reason, "start_delay": str(delay_ns)}
    event = NewEvent(
        EventType.RESTARTING, f"Task restarting in {format_duration(delay_ns)}", details
    )
    return _add_event(attrs.evolve(record, state=state), event, now)


def _die(record: TaskRecord, now: Now, event: NewEvent | None = None) -> TaskRecord:
    record = _add_event(record, event, now) if event else record
    state = attrs.evolve(record.state, state="dead", finished_at_ns=now.wall_ns)
    return attrs.evolve(_enter(record, "dead"), state=state)


def _enter(record: TaskRecord, phase: Phase, deadline_s: float | None = None) -> TaskRecord:
    return attrs.evolve(record, phase=phase, deadline_s=deadline_s)


def _stamp(event: NewEvent, now: Now) -> TaskEvent:
    return TaskEvent(
        type=event.type,
        time_ns=now.wall_ns,
        message=well_formed(event.message),
        details={key: well_formed(text) for key, text in event.details.items()},
        fails_task=event.fails_task,
    )


def _add_event(record: TaskRecord, event: NewEvent, now: Now) -> TaskRecord:
    return _with_events(record, _stamp(event, now))


def _with_events(record: TaskRecord, *events: TaskEvent) -> TaskRecord:
    state = attrs.evolve(
        record.state,
        events=(*record.state.events, *events)[-KEPT_EVENTS:],
        failed=record.state.failed or any(event.fails_task for event in events),
    )
    return attrs.evolve(record, state=state)
