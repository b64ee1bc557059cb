"""Every command by its name. A command's module is imported only when it is used."""

import importlib
from collections.abc import Sequence

from corelet.cli._flags import Command

GROUPS = {
    "": "Run Nomad jobs on cores that are really reserved.",
    "acl": "Say who may do what through the API.",
    "acl policy": "Keep the policies that grant rights.",
    "acl role": "Keep lists of policies that tokens share.",
    "acl token": "Make and delete tokens.",
    "alloc": "Look at and into a job's allocations.",
    "config": "Check an agent's configuration.",
    "deployment": "Follow, promote and fail the updates of jobs.",
    "job periodic": "Launch periodic jobs.",
    "job": "Run, watch and stop jobs on an agent.",
    "job tag": "Name versions of a job, and so keep them.",
    "node": "Look at the hosts that run jobs, and drain them.",
    "node meta": "Read and change a node's meta.",
    "node pool": "Keep node pools.",
    "operator": "Look after a lone host.",
    "operator snapshot": "Back up a lone host, and restore it.",
    "scaling": "Look at what an autoscaler reads.",
    "scaling policy": "Look at the jobs' scaling policies.",
    "service": "Look at the services that jobs offer.",
    "var": "Keep variables for jobs' templates.",
}
# Each command's module, and its name there.
COMMANDS = {
    "acl bootstrap": ("_acl", "bootstrap"),
    "acl policy apply": ("_acl", "apply_policy"),
    "acl policy delete": ("_acl", "delete_policy"),
    "acl policy info": ("_acl", "policy_info"),
    "acl policy list": ("_acl", "list_policies"),
    "acl policy self": ("_acl", "own_policies"),
    "acl role create": ("_acl", "create_role"),
    "acl role delete": ("_acl", "delete_role"),
    "acl role info": ("_acl", "role_info"),
    "acl role list": ("_acl", "list_roles"),
    "acl role update": ("_acl", "update_role"),
    "acl token create": ("_acl", "create_token"),
    "acl token delete": ("_acl", "delete_token"),
    "acl token info": ("_acl", "token_info"),
    "acl token list": ("_acl", "list_tokens"),
    "acl token self": ("_acl", "own_token"),
    "acl token update": ("_acl", "update_token"),
    "agent": ("_host", "agent"),
    "alloc checks": ("_services", "checks"),
    "alloc exec": ("_alloc_control", "execute"),
    "alloc fs": ("_alloc_files", "fs"),
    "alloc logs": ("_alloc_files", "logs"),
    "alloc restart": ("_alloc_control", "restart"),
    "alloc signal": ("_alloc_control", "signal"),
    "alloc status": ("_alloc_status", "status"),
    "alloc stop": ("_alloc_control", "stop"),
    "config validate": ("_validate", "validate_config"),
    "cores": ("_cores", "cores"),
    "deployment fail": ("_deployment", "fail"),
    "deployment list": ("_deployment", "list_all"),
    "deployment promote": ("_deployment", "promote"),
    "deployment status": ("_deployment", "status"),
    "doctor": ("_host", "doctor"),
    "job action": ("_alloc_control", "action"),
    "job dispatch": ("_job_run", "dispatch"),
    "job history": ("_job_status", "history"),
    "job init": ("_job_init", "init"),
    "job inspect": ("_job_status", "inspect"),
    "job periodic force": ("_job_run", "force"),
    "job plan": ("_job_run", "plan"),
    "job promote": ("_deployment", "promote_job"),
    "job restart": ("_job_control", "restart"),
    "job revert": ("_job_control", "revert"),
    "job run": ("_job_run", "run"),
    "job scale": ("_job_control", "scale"),
    "job status": ("_job_status", "status"),
    "job stop": ("_job_control", "stop"),
    "job tag apply": ("_job_tags", "apply"),
    "job tag unset": ("_job_tags", "unset"),
    "monitor": ("_monitor", "monitor"),
    "node drain": ("_node_control", "drain"),
    "node eligibility": ("_node_control", "eligibility"),
    "node meta apply": ("_node_control", "apply_meta"),
    "node meta read": ("_node_control", "read_meta"),
    "node pool apply": ("_node_pools", "apply"),
    "node pool delete": ("_node_pools", "delete"),
    "node pool info": ("_node_pools", "info"),
    "node pool jobs": ("_node_pools", "jobs"),
    "node pool list": ("_node_pools", "list_"),
    "node pool nodes": ("_node_pools", "nodes"),
    "node status": ("_node_status", "status"),
    "operator snapshot inspect": ("_snapshots", "inspect"),
    "operator snapshot restore": ("_snapshots", "restore"),
    "operator snapshot save": ("_snapshots", "save"),
    "parse": ("_local", "parse"),
    "plugins": ("_host", "plugins"),
    "plan": ("_local", "plan"),
    "run": ("_local", "run"),
    "scaling policy info": ("_scaling", "info"),
    "scaling policy list": ("_scaling", "list_"),
    "service delete": ("_services", "delete"),
    "service info": ("_services", "info"),
    "service list": ("_services", "list_"),
    "validate": ("_validate", "validate"),
    "var get": ("_variables", "get"),
    "var list": ("_variables", "list_"),
    "var lock": ("_variable_lock", "lock"),
    "var purge": ("_variables", "purge"),
    "var put": ("_variables", "put"),
}


def split_name(words: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Splits words into the name of the command or group that they begin with, and the rest."""
    name = ""
    while words and name in GROUPS and words[0] in members_of(name):
        name, words = f"{name} {words[0]}".strip(), words[1:]
    return name, words


def members_of(group: str) -> list[str]:
    prefix = f"{group} ".lstrip()
    inside = (name.removeprefix(prefix) for name in COMMANDS if name.startswith(prefix))
    return sorted({name.split()[0] for name in inside})


def load_command(name: str) -> Command:
    module, attribute = COMMANDS[name]
    command: Command = getattr(importlib.import_module(f"corelet.cli.commands.{module}"), attribute)
    return command
