"""What the runtime knows of a driver before it has made an instance of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from corelet.cgroupslib import CpuSet, Limits
from corelet.drivers import Capabilities, Driver, DriverError, Host, decode_config, preview_config
from corelet.model import InvalidError, Problem
from corelet.runtime.plugins._calls import contained, expect

AnyDriver = Driver[Any, Any]
# The `config` of each `plugin` block in the agent's configuration, by the driver's name.
PluginSettings = Mapping[str, Mapping[str, Any]]


@attrs.frozen(kw_only=True)
class DriverSpec:
    """Describes a driver: its name, schemas, capabilities, checks and factory.

    The methods raise `InvalidError` for the user's mistakes, and `DriverError` for the driver's.
    """

    name: str
    capabilities: Capabilities
    may_refuse_cgroups: bool  # Whether it has a `why_no_cgroup` to ask.
    _task_schema: type[Any]
    _plugin_schema: type[Any]
    _check: Callable[[Any, Any], Sequence[Problem]]
    _preferred_cpus: Callable[[Any], CpuSet]
    _factory: Callable[[Any, Host], AnyDriver]
    _memory_max_mb: Callable[[Any, int], int] = Driver.memory_max_mb

    @classmethod
    def of(cls, name: str, driver_class: type[AnyDriver]) -> "DriverSpec":
        return cls(
            name=name,
            capabilities=driver_class.capabilities,
            may_refuse_cgroups=driver_class.why_no_cgroup is not Driver.why_no_cgroup,
            task_schema=driver_class.task_config,
            plugin_schema=driver_class.plugin_config,
            check=driver_class.check,
            preferred_cpus=driver_class.preferred_cpus,
            factory=driver_class,
            memory_max_mb=driver_class.memory_max_mb,
        )

    def decode_task_config(self, data: Mapping[str, Any], *, preview: bool = False) -> Any:
        """Read a task's `config` block. With `preview`, do it as `preview_config` does."""
        with contained(self.name, "task_config", InvalidError):
            return (preview_config if preview else decode_config)(self._task_schema, data)

    def decode_plugin_config(self, data: Mapping[str, Any]) -> Any:
        with contained(self.name, "plugin_config", InvalidError):
            return decode_config(self._plugin_schema, data)

    def plugin_config_in(self, settings: PluginSettings) -> Any:
        """Read the driver's own settings. A mistake in them makes the driver unusable."""
        try:
            return self.decode_plugin_config(settings.get(self.name, {}))
        except InvalidError as error:
            raise DriverError(
                f'cannot use driver "{self.name}": {error}. See its block in the agent\'s '
                f'configuration, plugin "{self.name}" {{ config {{ }} }}'
            ) from None

    def refusals(self, task_config: Any, plugin_config: Any) -> tuple[Problem, ...]:
        """List what the task asks for that the operator has not allowed."""
        with contained(self.name, "check"):
            problems = tuple(self._check(task_config, plugin_config))
            for problem in problems:
                expect(problem, Problem, "check")
                expect(problem.path, tuple, "check")
                expect(problem.message, str, "check")
        return problems

    def preferred_cpus(self, task_config: Any) -> CpuSet:
        with contained(self.name, "preferred_cpus"):
            cpus = self._preferred_cpus(task_config)
        expect(cpus, CpuSet, "preferred_cpus")
        return cpus

    def limits(self, task_config: Any, limits: Limits) -> Limits:
        """Give the limits of the task's cgroup: the job's, with any hard limit of the driver's."""
        with contained(self.name, "memory_max_mb"):
            needed_mb = self._memory_max_mb(task_config, limits.memory_mb)
        expect(needed_mb, int, "memory_max_mb")
        if limits.memory_max_mb < 0 or needed_mb <= max(limits.memory_mb, limits.memory_max_mb):
            return limits
        return attrs.evolve(limits, memory_max_mb=needed_mb)

    def create(self, plugin_config: Any, host: Host) -> AnyDriver:
        with contained(self.name, "constructor"):
            instance = self._factory(plugin_config, host)
            if not hasattr(instance, "config"):
                raise DriverError("the driver's __init__ must call super().__init__")
        return instance
