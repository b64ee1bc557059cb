"""The real scheduler, runtime and routes, over a pretend machine whose loads are made up."""

import contextlib
import functools
import math
import queue
import threading
import time
from types import SimpleNamespace
from unittest import mock

import attrs
import trio

from corelet.api import (
    ApiSettings,
    Exclusions,
    client_routes,
    core_routes,
    page_routes,
    serve_api,
)
from corelet.api.cores import _routes
from corelet.api.server import server_routes
from corelet.api.ui.overview import overview_routes
from corelet.cgroupslib import NO_CPUS, RunQueueTimes, Usage
from corelet.hooks import CheckResults
from corelet.model import DriverInfo
from corelet.runtime import open_watcher
from corelet.runtime.noise._meter import TaskWaits
from corelet.runtime.operations import CpuTime, Operations
from corelet.scheduler import Scheduler, SchedulerSettings
from integration.support.agent import Api, wait_until
from tests.model.jobs import group, job
from tests.placement.machines import node_of
from tests.runtime.harness import FakeHost, MemoryStore

HEALTHY = DriverInfo(detected=True, healthy=True, description="Healthy")


def scripted(name="t", *, cores=0, memory=128, fields=None, **script):
    resources = {"MemoryMB": memory, **({"Cores": cores} if cores else {"CPU": 10})}
    task = {"Name": name, "Driver": "scripted", "Config": script, "Resources": resources}
    return task | (fields or {})


class Simulated(Api):
    """`percents` is each reserved cpu's time, and `noisy` each noisy cpu's causes."""

    def __init__(self, directory, shape, drivers):
        super().__init__()
        self.directory, self.percents, self.noisy = directory, {}, {}
        self.node = node_of(shape, name="simulated", drivers={"scripted": HEALTHY, **drivers})

    def start_job(self, name, *tasks, count=1, group_name="g", **in_group):
        fields = {"Name": group_name, "Count": count, "Update": {"MinHealthyTime": 1}, **in_group}
        self.call("PUT", "/v1/jobs", {"Job": job(group(*tasks, **fields), ID=name)})

    def wait_running(self, name, count=1):
        def counts():
            groups = self.get(f"/v1/job/{name}/summary")["Summary"].values()
            return sum(one["Running"] for one in groups)

        wait_until(lambda: counts() == count, f"{name} to run")
        return [stub["ID"] for stub in self.allocs(name)]

    def write_log(self, alloc_id, task, stream, text):
        logs = self.directory / alloc_id / "alloc/logs"
        logs.mkdir(parents=True, exist_ok=True)
        (logs / f"{task}.{stream}.0").write_text(text)

    async def serve(self, on_ready):
        async def no_problems(_job):
            return []

        host = FakeHost(str(self.node.cpus))
        scheduler = Scheduler(
            store=MemoryStore(), node=self.node, settings=SchedulerSettings(), check_job=no_problems
        )
        host.next_desired, host.update_status = scheduler.next_desired, scheduler.update_status
        host.allocs_dir, host.kernel.usage = self.directory, _usage
        async with trio.open_nursery() as nursery:
            await nursery.start(scheduler.serve)
            async with host.agent(), open_watcher() as watcher:
                checks = CheckResults(host.store)
                context = attrs.evolve(host.context, node=lambda: self.node)
                operations = Operations(host.client, context, watcher, checks)
                self._make_up_loads(operations)
                routes = [
                    *page_routes(),
                    *client_routes(operations),
                    *core_routes(operations, Exclusions(), scheduler),
                    *overview_routes(operations, scheduler, checks),
                    *server_routes(scheduler),
                ]
                await nursery.start(serve_api, routes, ApiSettings(port=self.port))
                token = trio.lowlevel.current_trio_token()
                on_ready(functools.partial(token.run_sync_soon, nursery.cancel_scope.cancel))
                await trio.sleep_forever()

    def _make_up_loads(self, operations):
        async def measure(run_ids):
            waits = TaskWaits(times=RunQueueTimes(), wait_percent=2 + math.sin(time.time() / 3))
            reserve = operations.cores.statistics().split.reserve
            busy = {cpu: CpuTime(owner=92 - cpu * 37 % 50) for cpu in reserve}
            return busy | self.percents, dict.fromkeys(run_ids, waits)

        async def host_usage():
            idle = {f"cpu{cpu}": SimpleNamespace(idle=95 - cpu * 37 % 40) for cpu in self.node.cpus}
            memory = {"MemTotal": 128 << 30, "MemAvailable": 81 << 30}
            return SimpleNamespace(cpu_percents=idle, memory=memory)

        operations.host_usage, operations.noise.measure = host_usage, measure
        operations.noise.intrusions = SimpleNamespace(noisy=self.noisy)


def _usage(_cgroup):
    now = time.monotonic()
    busy_s = 0.4 * now + 0.5 * math.sin(now / 3) + 0.1 * math.sin(now * 1.3)
    return Usage(user_ns=int(busy_s * 1e9), memory_bytes=int((70 + 9 * math.sin(now / 9)) * 2**20))


@contextlib.contextmanager
def open_simulated(directory, shape, *, offline=NO_CPUS, drivers=None):
    """`shape` is of the cpus that are online."""
    site, stops = Simulated(directory, shape, drivers or {}), queue.Queue()
    (present := directory / "present").write_text(str(shape.cpus | offline))
    thread = threading.Thread(target=trio.run, args=(site.serve, stops.put), daemon=True)
    with mock.patch.object(_routes, "_PRESENT", present):
        thread.start()
        stop = stops.get(timeout=60)
        try:
            yield site
        finally:
            stop()
            thread.join()
