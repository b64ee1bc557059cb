"""The hooks for services and templates, on the runtime's pretend host."""

import contextlib
import json

import attrs
import trio

from corelet import hooks
from corelet.cgroupslib import NO_CPUS
from corelet.gotemplate import FunctionPolicy
from corelet.gotemplate.engine import render
from corelet.hooks.templates import TemplateSettings
from corelet.hooks.templates._renderer import delimiters_of
from corelet.model import AllocatedPort, Check, Node, Service
from corelet.registry import Catalogue, Variables
from tests.runtime.harness import SECOND, FakeHost, alloc

NODE = Node(id="n", name="n", cpus=NO_CPUS, cpu_mhz=1, memory_mb=1, disk_mb=1)


def service(*checks, name="web", **fields):
    return Service(name=name, provider="nomad", port_label="www", checks=checks, **fields)


def check(**fields):
    usual = {"name": "c", "type": "tcp", "interval_ns": 10 * SECOND, "timeout_ns": SECOND}
    return Check(**usual | fields)


def with_port(*tasks, port=2000, **fields):
    ports = (AllocatedPort(label="www", value=port, host_ip="127.0.0.1"),)
    return attrs.evolve(alloc(*tasks, **fields), ports=ports)


class Site(FakeHost):
    """It renders in this process, and its checks are answered by `is_healthy`."""

    def __init__(self, allocs_dir):
        super().__init__()
        self.allocs_dir = allocs_dir
        self.is_healthy, self.has_variables = True, True
        self.probes, self.renders = [], 0
        self.policy, self.template_settings = FunctionPolicy(), TemplateSettings()
        self.more_sources, self.more_alloc_hooks = {}, []

    @contextlib.asynccontextmanager
    async def agent(self):
        self.store.commit()
        self.catalogue, self.variables = Catalogue(self.store), Variables(self.store)
        self.results = hooks.CheckResults(self.store)
        variables = self.variables if self.has_variables else None
        sources = hooks.host_data_sources(self.catalogue, variables)
        templates = hooks.Templates(
            self, self.store, {**sources, **self.more_sources}, self.template_settings
        )
        services = hooks.ServiceRegistrar({"nomad": self.catalogue}, lambda: NODE)
        for saved in (self.catalogue, self.variables, self.results, templates):
            await saved.restore()
        self.early_alloc_hooks = [
            hooks.AllocDirectories(secrets_in_memory=False),
            *self.more_alloc_hooks,
            templates.for_allocs(),
            services,
            hooks.Checks(self.results, lambda: NODE, self.probe),
        ]
        self.task_hooks = [templates, services.for_tasks(), hooks.Ready(self.results)]
        async with super().agent():
            yield self

    async def probe(self, probe):
        self.probes.append((trio.current_time(), probe))
        if self.is_healthy:
            return hooks.CheckResult(status="success")
        return hooks.CheckResult(status="failure", output="connection refused")

    async def render(self, template, source, look_up, *, job, known):
        def value_of(query):
            return json.loads(look_up(query).json)

        self.renders += 1
        delimiters = delimiters_of(template)
        return render(source, delimiters, value_of, is_strict=False, policy=self.policy)

    async def put(self, seconds=0, path="nomad/jobs/job-a", **items):
        await self.variables.put("default", path, items)
        await self.pass_time(seconds)

    def offered(self):
        return sorted(one.name for one in self.catalogue)

    def messages(self, name):
        return "\n".join(event.message for event in self.state(name).events)
