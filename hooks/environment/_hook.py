"""A task's environment, as Nomad builds it, and its config with `${...}` filled in."""

from collections.abc import Mapping

import attrs

from corelet.hooks._interface import TaskHook, TaskSetup
from corelet.hooks.environment._interpolation import Interpolator
from corelet.hooks.environment._unresolved import report_unresolved
from corelet.hooks.environment._variables import run_variables

# The agent's own credentials, which no task inherits unless `env.denylist` replaces the list.
DENIED_VARIABLES = frozenset(
    {
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "CONSUL_HTTP_AUTH",
        "CONSUL_HTTP_TOKEN",
        "CONSUL_TOKEN",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "NOTIFY_SOCKET",
        "VAULT_TOKEN",
    }
)

# All that a task in a root of its own inherits. Any other variable may be a secret.
ISOLATED_VARIABLES = frozenset(
    {"PATH", "TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES"}
    | {"LC_MONETARY", "LC_NUMERIC", "LC_TIME"}
)


@attrs.frozen
class Environment(TaskHook):
    """Builds the environment of a run, from the job, the node and the agent's own."""

    host_env: Mapping[str, str]
    cgroup_parent: str
    denied: frozenset[str] = DENIED_VARIABLES

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        variables = run_variables(setup, self.cgroup_parent, self._inherited(setup))
        setup = attrs.evolve(setup, env=variables.env, unexported=variables.unexported)
        report_unresolved(setup, variables.unresolved)
        return setup

    def _inherited(self, setup: TaskSetup) -> dict[str, str]:
        filesystem, left_out = setup.capabilities.filesystem, self.denied
        if filesystem == "image":  # An image sets its own `PATH` and locale.
            return {}
        if filesystem != "none":
            kept = ISOLATED_VARIABLES - left_out
            return {name: value for name, value in self.host_env.items() if name in kept}
        if setup.task.user:
            left_out |= {"HOME", "USER", "LOGNAME"}
        # The agent's NOMAD_* hold its token and its job variables, and would pass for the task's.
        return {
            name: value
            for name, value in self.host_env.items()
            if name not in left_out and not name.startswith("NOMAD_")
        }


class FillConfig(TaskHook):
    """Fills in `${...}` in a task's config and user. Any hook that adds variables comes first."""

    comes_after = (Environment,)

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        fill, task = Interpolator(), setup.task
        config = fill.strictly(task.config, setup.variables, task.literals)
        return attrs.evolve(setup, config=config, user=fill.leniently(task.user, setup.variables))
