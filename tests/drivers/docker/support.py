"""Runs for the docker driver, from config written as a job's JSON holds it."""

import uuid

from corelet.cgroupslib import CpuSet, Limits, TaskCgroup
from corelet.drivers import LogSpec, TaskDirs, TaskRun
from corelet.drivers._config import decode_config
from corelet.drivers.docker import PluginConfig, TaskConfig


def task_config(**options):
    return decode_config(TaskConfig, {"image": "busybox:local", **options})


def plugin_config(**settings):
    return decode_config(PluginConfig, settings)


def make_run(directory, options, **fields):
    run_id = f"web.{uuid.uuid4().hex[:12]}"
    root, alloc = directory / run_id / "web", directory / run_id / "alloc"
    dirs = TaskDirs(root=root, alloc=alloc, local=root / "local", secrets=root / "secrets")
    for path in (dirs.local, dirs.secrets, alloc / "logs"):
        path.mkdir(parents=True)
    defaults = {
        "id": run_id,
        "alloc_id": "alloc-1",
        "namespace": "default",
        "job_id": "shop-id",
        "job_name": "shop",
        "group_name": "front",
        "task_name": "web",
        "config": task_config(**options),
        "env": {},
        "user": "",
        "dirs": dirs,
        "logs": LogSpec(directory=alloc / "logs", prefix="web", max_files=2, max_file_bytes=10**8),
        "ports": (),
        "limits": Limits(cpu_mhz=500, memory_mb=64),
        "node_cpu_mhz": 8000,
        "node_cpu_count": 4,
        "cgroup": TaskCgroup(name=run_id),
        "cpus": CpuSet.of([0]),
        "create_child_cgroup": None,
        "emit": lambda message: None,
    }
    return TaskRun(**defaults | fields)
