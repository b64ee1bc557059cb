"""The mailbox of an actor of which there may be thousands."""

from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Mailbox(Generic[T]):
    """An unbounded queue with one reader. It takes a tenth of the memory of a trio channel."""

    __slots__ = ("_is_closed", "_messages", "_reader")

    def __init__(self) -> None:
        self._messages: list[T] = []
        self._reader: trio.lowlevel.Task | None = None
        self._is_closed = False

    @property
    def is_empty(self) -> bool:
        return not self._messages

    def send(self, message: T) -> bool:
        """Queue a message, and say whether it was taken. A closed mailbox takes none."""
        if not self._is_closed:
            self._messages.append(message)
            self._wake_reader()
        return not self._is_closed

    def close(self) -> None:
        self._is_closed = True
        self._wake_reader()

    async def receive(self) -> T | None:
        """Give the oldest message, or None once the mailbox is closed and empty.

        Other tasks run only if it has to wait, so messages that came together are handled together.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if not (self._messages or self._is_closed):
            self._reader = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        return self._messages.pop(0) if self._messages else None

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._reader = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _wake_reader(self) -> None:
        if reader := self._reader:
            self._reader = None
            trio.lowlevel.reschedule(reader)
