"""The `corelet` command. A command's module is imported only when it is used."""

import importlib

import click

_GROUPS = {
    "alloc": "Look at and into a job's allocations.",
    "deployment": "Follow, promote and fail the updates of jobs.",
    "job periodic": "Launch periodic jobs.",
    "job": "Run, watch and stop jobs on an agent.",
    "node": "Look at the hosts that run jobs.",
    "service": "Look at the services that jobs offer.",
    "var": "Keep variables for jobs' templates.",
}
# Each command's module, and its name there.
_COMMANDS = {
    "agent": ("_agent", "agent"),
    "alloc checks": ("_services", "checks"),
    "alloc exec": ("_alloc_exec", "execute"),
    "alloc fs": ("_alloc_files", "fs"),
    "alloc logs": ("_alloc_files", "logs"),
    "alloc restart": ("_alloc_control", "restart"),
    "alloc signal": ("_alloc_control", "signal"),
    "alloc status": ("_alloc_status", "status"),
    "alloc stop": ("_alloc_control", "stop"),
    "cores": ("_cores", "cores"),
    "deployment fail": ("_deployment", "fail"),
    "deployment list": ("_deployment", "list_all"),
    "deployment promote": ("_deployment", "promote"),
    "deployment status": ("_deployment", "status"),
    "doctor": ("_doctor", "doctor"),
    "job dispatch": ("_job_children", "dispatch"),
    "job history": ("_job_versions", "history"),
    "job inspect": ("_job_status", "inspect"),
    "job periodic force": ("_job_children", "force"),
    "job plan": ("_job_run", "plan"),
    "job promote": ("_deployment", "promote_job"),
    "job restart": ("_job_control", "restart"),
    "job revert": ("_job_versions", "revert"),
    "job run": ("_job_run", "run"),
    "job scale": ("_job_versions", "scale"),
    "job status": ("_job_status", "status"),
    "job stop": ("_job_control", "stop"),
    "node status": ("_node_status", "status"),
    "parse": ("_local", "parse"),
    "plugins": ("_plugins", "plugins"),
    "plan": ("_plan", "plan"),
    "run": ("_local", "run"),
    "service delete": ("_services", "delete"),
    "service info": ("_services", "info"),
    "service list": ("_services", "list_"),
    "validate": ("_local", "validate"),
    "var get": ("_variables", "get"),
    "var list": ("_variables", "list_"),
    "var purge": ("_variables", "purge"),
    "var put": ("_variables", "put"),
}


class _LazyGroup(click.Group):
    prefix = ""  # What its commands' keys begin with.

    def list_commands(self, ctx: click.Context) -> list[str]:
        keys = (key for key in _COMMANDS if key.startswith(self.prefix))
        return sorted({key.removeprefix(self.prefix).split()[0] for key in keys})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        key = self.prefix + cmd_name
        if key in _GROUPS:
            group = _LazyGroup(cmd_name, help=_GROUPS[key])
            group.prefix = f"{key} "
            return group
        if key not in _COMMANDS:
            return None
        module, name = _COMMANDS[key]
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "-help", "--help"]})
@click.version_option(None, "-version", "--version", package_name="corelet", prog_name="corelet")
def main() -> None:
    """Run Nomad jobs on cores that are really reserved."""
