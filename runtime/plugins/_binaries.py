"""The programs in `plugin_dir` that the agent's configuration names as plugins."""

import threading
import time
from pathlib import Path

import attrs

from corelet.concurrency import Backoff
from corelet.drivers import DriverError
from corelet.runtime.plugins._spec import DriverSpec

ASK_AGAIN = Backoff(first_s=1, most_s=300)


@attrs.define(eq=False)
class DriverBinary:
    """A driver that is written for Nomad. It is used as a `DriverEntryPoint` is."""

    path: Path
    args: tuple[str, ...] = ()
    name: str = attrs.field(init=False)  # Its own, or until it has given that, one from its file.
    version: str = attrs.field(init=False, default="")
    refusal: str = attrs.field(init=False, default="")  # Why it may not have the name.
    spec: DriverSpec | None = attrs.field(init=False, default=None)
    _failures: int = attrs.field(init=False, default=0)
    _why: str = attrs.field(init=False, default="")
    _ask_at: float = attrs.field(init=False, default=0)
    _lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)

    @name.default
    def _name_from_file(self) -> str:
        return self.path.name.removesuffix(".exe").removeprefix("nomad-driver-")

    @property
    def package(self) -> str:
        return self.path.name

    def load_spec(self) -> DriverSpec:
        """Run the program to describe it, which blocks. After a failure, with back-off."""
        with self._lock:
            if self.spec is None and not self.refusal and time.monotonic() >= self._ask_at:
                self._describe()
        if self.spec is None or self.refusal:
            why = self.refusal or self._why
            raise DriverError(f'cannot use driver "{self.name}" from {self.path}: {why}')
        return self.spec

    def _describe(self) -> None:
        from corelet.runtime.plugins.nomad import describe_binary

        try:
            found = describe_binary([str(self.path), *self.args])
        except DriverError as error:
            self._failures, self._why = self._failures + 1, str(error)
            self._ask_at = time.monotonic() + ASK_AGAIN.delay_s(self._failures)
            return
        if self._failures and found.name != self.name:  # The agent has it under the other name.
            self.refusal = f'it answers now, as "{found.name}". Restart corelet'
        else:
            self.name, self.version = found.name, found.version
            self.spec = DriverSpec.of(found.name, found.driver)
