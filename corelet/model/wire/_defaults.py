"""The defaults that depend on a job's type or on an enclosing block.

This works on plain data that holds only what the job sets, since a merge must tell a value that
was left out from one that equals the default. Fixed defaults are on the fields themselves.
"""

import posixpath
from typing import Any

import attrs

from corelet.model._policies import HOUR, SECOND, UpdateStrategy
from corelet.model._services import DEFAULT_IDENTITY

Given = dict[str, Any]

_BATCH_RESTART = {"attempts": 3, "interval_ns": 24 * HOUR}
_BATCH_RESCHEDULE = {
    "attempts": 1,
    "interval_ns": 24 * HOUR,
    "delay_ns": 5 * SECOND,
    "delay_function": "constant",
    "max_delay_ns": 0,
    "unlimited": False,
}


def fill_defaults(job: Given) -> Given:
    """Complete `job` in place, and return it."""
    type_ = job.setdefault("type", "service")
    job.setdefault("name", job["id"])
    if job.get("priority") == 0:
        del job["priority"]

    update = job.pop("update", {} if type_ in ("service", "system") else None)
    if update is not None:
        update = attrs.asdict(UpdateStrategy()) | update
        if update["max_parallel"] > 0:
            job["update"] = {key: update[key] for key in ("stagger_ns", "max_parallel")}
        # A server prints a block of zeros for a job that has none.
        if not any(value for key, value in update.items() if key != "health_check"):
            update = None
    reschedule = job.pop("reschedule", None)
    migrate = job.pop("migrate", None)

    for group in job.get("task_groups", ()):
        group["update"] = _merge(update, group.get("update"))
        group["migrate"] = _merge({} if type_ == "service" else None, migrate, group.get("migrate"))
        group["reschedule_policy"] = _merge(
            {"service": {}, "batch": _BATCH_RESCHEDULE}.get(type_),
            reschedule,
            group.get("reschedule_policy"),
        )
        group["restart_policy"] = _merge(
            _BATCH_RESTART if type_ in ("batch", "sysbatch") else {}, group.get("restart_policy")
        )
        _fill_group(group, job["name"])
    return job


def _merge(*layers: Given | None) -> Given | None:
    """Merge the layers of one block, of which later ones win. With no layer there is no block."""
    present = [layer for layer in layers if layer is not None]
    return {key: value for layer in present for key, value in layer.items()} if present else None


def _fill_group(group: Given, job_name: str) -> None:
    if (scaling := group.get("scaling")) is not None:
        scaling.setdefault("min", group.setdefault("count", scaling.get("min", 1)))
        group.setdefault("count", scaling["min"])
    names = {"JOB": job_name, "TASKGROUP": group["name"]}
    for service in group.get("services", ()):
        _fill_service(service, names)
    for task in group.get("tasks", ()):
        task["restart_policy"] = _merge(group["restart_policy"], task.get("restart_policy"))
        _fill_task(task)
        for service in task.get("services", ()):
            service.setdefault("task_name", task["name"])
            _fill_service(service, names | {"TASK": task["name"]})


def _fill_task(task: Given) -> None:
    if task.get("kill_timeout_ns") == 0:
        del task["kill_timeout_ns"]
    logs = task.get("log_config", {})
    if not logs.pop("enabled", True):
        logs["disabled"] = True

    named = task.setdefault("identities", [])
    if unnamed := [given for given in named if given.get("name", "default") == "default"]:
        task["identity"] = named.pop(named.index(unnamed[0]))
    # As in Nomad, the default identity is good for this API alone, whatever its `aud` says.
    task.setdefault("identity", {})["audience"] = DEFAULT_IDENTITY.audience
    for block in (task["identity"], *named, task.get("vault", {})):
        if "change_signal" in block:
            block["change_signal"] = block["change_signal"].upper()
    for policy in task.get("scaling_policies", ()):
        policy.setdefault("max", -1)  # No bound.

    for template in task.get("templates", ()):
        implied = "SIGHUP" if template.get("change_mode") == "signal" else ""
        template["change_signal"] = template.get("change_signal", implied).upper()
    for artifact in task.get("artifacts", ()):
        if artifact.get("getter_mode") == "file":
            name = posixpath.basename(artifact.get("getter_source", ""))
            artifact.setdefault("relative_dest", f"local/{name}")


def _fill_service(service: Given, names: dict[str, str]) -> None:
    name = service.get("name", "${BASE}")
    for variable, value in (names | {"BASE": "-".join(names.values())}).items():
        name = name.replace(f"${{{variable}}}", value)
    service["name"] = name
    if (identity := service.get("identity")) is not None:
        parts = (*filter(None, [service.get("task_name")]), name, service.get("port_label", ""))
        identity |= {"name": f"consul-service_{'-'.join(parts)}", "service_name": name}
    restart = service.pop("check_restart", None)
    for check in service.get("checks", ()):
        check.setdefault("name", f'service: "{name}" check')
        check["check_restart"] = _merge(restart, check.get("check_restart"))
        for key in ("on_update", "task_name"):
            if key in service:
                check.setdefault(key, service[key])
