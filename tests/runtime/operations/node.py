"""Operations over the pretend host, with real files."""

import contextlib

import attrs
import trio
import trio.testing

from corelet.cgroupslib import Usage
from corelet.drivers import Capabilities, DriverError
from corelet.drivers.testing import ScriptedDriver
from corelet.hooks import CheckResults
from corelet.runtime import open_watcher
from corelet.runtime.operations import Operations
from tests.runtime.harness import FakeHost, alloc, task


class PretendSession:
    """The test plays the command, through `typed`, `out`, `err` and `exit`."""

    def __init__(self, argv=(), tty=False):
        self.argv, self.tty, self.sizes = argv, tty, []
        self.stdin, self.typed = trio.testing.memory_stream_one_way_pair()
        self.out, self.stdout = trio.testing.memory_stream_one_way_pair()
        self.err, self.stderr = trio.testing.memory_stream_one_way_pair()
        self.left, self._exited = trio.Event(), trio.Event()

    async def resize(self, *, rows, columns):
        self.sizes.append((rows, columns))

    async def wait(self):
        await self._exited.wait()
        return self._code

    def exit(self, code, *, closes_output=True):
        self._code = code
        self._exited.set()
        if closes_output:
            self.out.close()
            self.err.close()


class ExecDriver(ScriptedDriver):
    capabilities = Capabilities(signal=True, exec=True)

    @contextlib.asynccontextmanager
    async def exec(self, run, argv, *, tty):
        if argv[0] == "missing":
            raise DriverError("cannot find the program 'missing'")
        session = self.session = PretendSession(argv, tty)
        try:
            yield session
        finally:
            session.left.set()


@contextlib.asynccontextmanager
async def open_node(directory, hooks=()):
    """Allocation "a": `init` has finished, `web` and `side` run, and `after` has not started."""
    host = FakeHost()
    host.allocs_dir, host.driver = directory, ExecDriver(host.world)
    host.task_hooks += hooks
    host.root = directory / "a"
    host.logs = host.root / "alloc/logs"
    for folder in "alloc/logs", "web/local", "web/secrets", "web/private":
        (host.root / folder).mkdir(parents=True)
    host.usage = Usage(user_ns=3 * 10**9, memory_bytes=2048, rss_bytes=1024)
    host.kernel.usage = lambda cgroup: attrs.evolve(host.usage)
    async with host.agent(), open_watcher() as watcher:
        host.operations = Operations(host.client, host.context, watcher, CheckResults(host.store))
        others = task("init", "prestart", run_for=0), task("after", "poststop", run_for=0)
        await host.run(alloc(task("web", cores=1), task("side"), *others))
        yield host
