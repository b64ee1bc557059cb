"""Notices an intrusion that lasts, and tells the cpu's owner once."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import structlog
import trio

from corelet.cgroupslib import CpuSet
from corelet.runtime.cores._reports import CpuEvent
from corelet.runtime.noise._meter import CpuMeter
from corelet.runtime.noise._shares import CpuTime, Sample, TaskKey, divide

READ_EVERY_S = 15.0
LOUD_READINGS = 4  # In a row, they make a cpu noisy.
QUIET_READINGS = 40  # In a row, they end an intrusion, so that the next gets an event.

# By field of `CpuTime`. The owner's own traffic causes interrupts, so those must take more.
LOUD_PERCENTS = {"others": 5.0, "steal": 10.0, "interrupts": 20.0}
_CULPRITS = {"others": "other processes", "steal": "the hypervisor", "interrupts": "interrupts"}

log = structlog.get_logger()


def causes_of(percents: CpuTime) -> list[str]:
    return [cause for cause, least in LOUD_PERCENTS.items() if getattr(percents, cause) >= least]


@attrs.frozen(kw_only=True)
class History:
    """What the readings of one owner's cpus have shown."""

    loud: Mapping[int, int] = attrs.field(factory=dict)  # Readings in a row, by cpu.
    causes: Mapping[int, Sequence[str]] = attrs.field(factory=dict)  # In the last of them.
    quiet: int = 0  # Readings in a row in which no cpu was loud.
    is_told: bool = False

    @property
    def noisy(self) -> CpuSet:
        return CpuSet.of(cpu for cpu, count in self.loud.items() if count >= LOUD_READINGS)


def step(history: History, percents: Mapping[int, CpuTime]) -> tuple[History, str | None]:
    """Take a reading of one owner's cpus. Gives the text of an event, if one is due."""
    causes = {cpu: found for cpu, time in percents.items() if (found := causes_of(time))}
    loud = {cpu: history.loud.get(cpu, 0) + 1 for cpu in causes}
    quiet = 0 if loud else history.quiet + 1
    is_told = history.is_told and quiet < QUIET_READINGS
    history = History(loud=loud, causes=causes, quiet=quiet, is_told=is_told)
    if history.is_told or not history.noisy:
        return history, None
    cpu = max(history.noisy, key=lambda cpu: sum(getattr(percents[cpu], c) for c in LOUD_PERCENTS))
    taken = " and ".join(
        f"{_CULPRITS[cause]} took {getattr(percents[cpu], cause):.0f}%" for cause in causes[cpu]
    )
    return attrs.evolve(history, is_told=True), (
        f"Reserved cpu {cpu} has been noisy for a minute: {taken} of it. "
        f"`corelet cores noise {cpu}` names the cause"
    )


class IntrusionWatch:
    def __init__(self, meter: CpuMeter, tell: Callable[[CpuEvent], None]) -> None:
        self._meter, self._tell = meter, tell
        self._histories: dict[TaskKey, History] = {}

    @property
    def noisy(self) -> dict[int, Sequence[str]]:
        """The causes, as fields of `CpuTime`, for each cpu that is noisy now."""
        return {
            cpu: history.causes[cpu]
            for key, (cpus, _) in self._meter.owners().items()
            if (history := self._histories.get(key))
            for cpu in history.noisy & cpus
        }

    async def serve(self) -> None:
        earlier: Sample | None = None
        while True:
            await trio.sleep(READ_EVERY_S)
            later = await self._meter.sample() if self._meter.owners() else None
            self._histories = self._judge(earlier, later) if earlier and later else {}
            earlier = later

    def _judge(self, earlier: Sample, later: Sample) -> dict[TaskKey, History]:
        percents, histories = divide(earlier, later).percents(), {}
        for key, owner in later.owners.items():
            own = {cpu: percents[cpu] for cpu in owner.cpus if owner.run_id and cpu in percents}
            histories[key], message = step(self._histories.get(key, History()), own)
            if message:
                log.warning(message, alloc_id=key[0], task=key[1])
                self._tell(CpuEvent(*key, message))
        return histories
