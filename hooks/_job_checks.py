"""Finds, before a job runs, what its hooks would refuse. These functions block."""

from collections.abc import Callable, Iterator

import attrs

from corelet.drivers import Capabilities
from corelet.gotemplate import FunctionPolicy, RenderError
from corelet.hooks._prestop import check_prestop
from corelet.hooks._vault_checks import check_secrets, check_vault
from corelet.hooks.artifacts._hook import destination_of
from corelet.hooks.artifacts._settings import FetchError
from corelet.hooks.services._job_checks import ServiceChecks
from corelet.hooks.services._ready import check_ready
from corelet.hooks.storage._task_paths import PathError, resolve_destination, resolve_path
from corelet.hooks.templates._renderer import delimiters_of
from corelet.model import (
    HOOK_KEYS,
    PRESTOP_KEY,
    REALTIME_KEY,
    Job,
    Problem,
    Task,
    TaskGroup,
    Template,
    check_tuning,
    network_of,
    quote,
    redacted,
    under,
)


@attrs.frozen(kw_only=True)
class HookChecks:
    """Finds why this host would not run a job's services, templates and `corelet_*` meta."""

    capabilities_of: Callable[[str], Capabilities | None]  # By driver. None if there is none.
    registers_consul_services: bool
    has_consul: bool = False
    has_vault: bool = False
    functions: FunctionPolicy = attrs.Factory(FunctionPolicy)  # Those of templates.

    def refusals(self, job: Job) -> Iterator[Problem]:
        yield from _misplaced_meta(job)
        yield from ServiceChecks(
            capabilities_of=self.capabilities_of,
            has_consul=self.has_consul,
            registers_consul_services=self.registers_consul_services,
        ).refusals(job)
        for index, group in enumerate(job.task_groups):
            yield from under(self._of_group(group), "TaskGroups", index)

    def _of_group(self, group: TaskGroup) -> Iterator[Problem]:
        yield from _misplaced_meta(group)
        for index, task in enumerate(group.tasks):
            yield from under(self._of_task(task, group), "Tasks", index)

    def _of_task(self, task: Task, group: TaskGroup) -> Iterator[Problem]:
        yield from check_ready(task, group)
        yield from check_prestop(task)
        yield from check_tuning(task)
        yield from check_secrets(task)
        if not (task.templates or task.vault or PRESTOP_KEY in task.meta):
            return
        able = self.capabilities_of(task.driver) or Capabilities(signal=True, exec=True)
        yield from check_vault(task, able, has_vault=self.has_vault)
        unable = f"the driver {quote(task.driver)} cannot"
        if PRESTOP_KEY in task.meta and not able.exec:
            yield Problem(
                ("Meta", PRESTOP_KEY), f"cannot use {PRESTOP_KEY}: {unable} run one; remove it"
            )
        for index, template in enumerate(task.templates):
            yield from under(_of_template(template, task, able, self.functions), "Templates", index)
            if not {"signal": able.signal, "script": able.exec}.get(template.change_mode, True):
                why = f'{unable} do that; write "restart"'
                message = f"cannot use change_mode = {quote(template.change_mode)}: {why}"
                yield Problem(("Templates", index, "ChangeMode"), message)


def unmet_by_driver(group: TaskGroup, number: int, able: Capabilities) -> Iterator[Problem]:
    """Find what the group's task of that number needs and its driver lacks, by its path there."""
    task, network = group.tasks[number], network_of(group)

    def problem(what: str, *path: str | int) -> Problem:
        why = f"the driver {quote(task.driver)} of task {quote(task.name)} does not support it"
        return Problem(path, f"cannot use {what}: {why}. Remove it, or use another driver.")

    if network.is_isolated and not able.network:
        yield problem(f"mode = {quote(network.mode)}", "Networks", 0, "Mode")
    if network.dns and not able.resolv_conf:
        yield problem("dns", "Networks", 0, "DNS")
    if REALTIME_KEY in task.meta and not able.realtime:
        yield problem(REALTIME_KEY, "Tasks", number, "Meta", REALTIME_KEY)
    for index, mount in enumerate(task.volume_mounts):
        path = ("Tasks", number, "VolumeMounts", index)
        if not able.mounts:
            yield problem("volume_mount", *path)
        elif mount.propagation_mode not in ("", "private") and not able.mount_propagation:
            yield problem(f"propagation_mode = {quote(mount.propagation_mode)}", *path)
    for index, artifact in enumerate(task.artifacts):
        try:
            destination_of(artifact, task.name, {}, is_chroot=able.filesystem == "chroot")
        except FetchError as error:
            message = f"cannot fetch the artifact {redacted(artifact.getter_source)!r}: {error}"
            yield Problem(("Tasks", number, "Artifacts", index, "RelativeDest"), message)


def _of_template(
    template: Template, task: Task, able: Capabilities, functions: FunctionPolicy
) -> Iterator[Problem]:
    def problem(key: str, why: Exception) -> Problem:
        return Problem((key,), f"cannot render {quote(template.dest_path)}: {why}")

    is_chroot, delimiters = able.filesystem == "chroot", delimiters_of(template)
    try:
        resolve_destination(
            template.dest_path, task.name, {}, is_chroot=is_chroot, is_env=template.envvars
        )
    except PathError as error:
        yield problem("DestPath", error)
    try:
        resolve_path(template.source_path, task.name, {}, is_chroot=is_chroot)
    except PathError as error:
        yield problem("SourcePath", error)
    if delimiters[0] in template.embedded_tmpl:
        from corelet.gotemplate.engine import check_syntax  # It is slow to import.

        try:
            check_syntax(template.embedded_tmpl, delimiters, functions)
        except RenderError as error:
            yield problem("EmbeddedTmpl", error)


def _misplaced_meta(block: Job | TaskGroup) -> Iterator[Problem]:
    for key in HOOK_KEYS:
        if key in block.meta:
            yield Problem(("Meta", key), f"cannot use {key} here: move it to a task's meta")
