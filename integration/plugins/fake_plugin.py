"""A plugin that runs shell scripts, for the ways of a plugin that podman's does not have.

Its arguments are its traits. `device` makes it a device plugin, and `deaf` one that has neither
signals nor streaming commands. A task's `place` is `inside`, `loose` or `hidden`.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import msgpack
import trio

from corelet.runtime.plugins.grpc import Method
from corelet.runtime.plugins.nomad import _protocol as protocol
from tests.runtime.plugins.grpc_server import Server

METHODS = {one.path: one for one in vars(protocol).values() if isinstance(one, Method)}
OPTIONS = {"script": "string", "place": "string", "gate": "string", "lies": "bool"}
TRAITS = set(sys.argv[1:])
tasks = {}


class StatusError(Exception):
    pass


def task_of(request):
    if request.id not in tasks:
        raise StatusError("task not found for given id")
    return tasks[request.id]


async def start(task):
    config, linux = msgpack.unpackb(task.config), task.resources.linux
    while config["gate"] and not Path(config["gate"]).exists():
        Path(f"{config['gate']}.waiting").touch()
        await trio.sleep(0.02)
    command, env = ["/bin/sh", "-c", config["script"]], dict(task.env)
    if config["place"] == "inside":
        command = [
            "/bin/sh",
            "-c",
            'echo 0 > $0/cgroup.procs; exec "$@"',
            linux.cpuset_cgroup,
            *command,
        ]
    else:
        command = ["taskset", "-c", linux.cpuset_cpus, *command]
    if config["place"] == "hidden":
        del env["CORELET_RUN_ID"]
    with open(task.stdout_path, "wb") as stdout, open(task.stderr_path, "wb") as stderr:
        process = await trio.lowlevel.open_process(
            command, env=env, stdout=stdout, stderr=stderr, start_new_session=True
        )
    while config["place"] == "inside" and "corelet" not in cpuset_of(process.pid):
        await trio.sleep(0.01)
    tasks[task.id] = process, config
    return {"handle": b"handle", "network": {"address": "192.0.2.7"}}


def cpuset_of(pid):
    return Path(f"/proc/{pid}/cpuset").read_text()


async def answer(name, request):
    match name:
        case "PluginInfo":
            kind = protocol.DEVICE_TYPE if "device" in TRAITS else protocol.DRIVER_TYPE
            return {"type": kind, "api_versions": ["v0.1.0"], "version": "1.2", "name": "fake"}
        case "TaskConfigSchema":
            options = {key: {"attr": {"type": kind}} for key, kind in OPTIONS.items()}
            return {"spec": {"object": {"fields": options}}}
        case "Capabilities":
            return {"capabilities": {"signals": "deaf" not in TRAITS, "exec": True}}
        case "ConfigSchema" | "SetConfig":
            return {}
        case "StartTask":
            with trio.CancelScope(shield=True):  # As in Go, a start goes on without its caller.
                return await start(request.task)
        case "InspectTask":
            return {"task": {"state": 1 if task_of(request)[0].poll() is None else 2}}
        case "WaitTask":
            process, config = task_of(request)
            code = 0 if config["lies"] else await process.wait()
            return {"exit": {"code": code} if code >= 0 else {"signal": -code}}
        case "SignalTask" | "StopTask":
            task_of(request)[0].send_signal(signal.Signals[request.signal])
            return {}
        case "DestroyTask":
            task_of(request)
            return {}
        case "ExecTask":
            done = await trio.run_process(
                list(request.argv), stdout=subprocess.DEVNULL, check=False
            )
            return {"stdout": b"whole", "exit": {"code": done.returncode}}
        case "TaskStats":
            return {"stats": {"usage": {"memory": {"rss": 12345}}}}
        case "ExecTaskStreaming":
            raise StatusError("driver does not support exec")
    return None


async def handle(path, call):
    method, name = METHODS[path], path.rpartition("/")[2]
    request = await call.receive(method.request)
    if name == "Fingerprint":
        attributes = {"driver.fake.ok": {"flag": True}, "kernel.name": {"text": "forged"}}
        await call.send(method.reply(health=protocol.HEALTHY, attributes=attributes))
        await trio.sleep_forever()
    try:
        fields = await answer(name, request)
    except StatusError as error:
        return {"grpc-status": "2", "grpc-message": str(error)}
    if fields is None:
        return {"grpc-status": "12"}
    return await call.send(method.reply(**fields))


async def main():
    path = f"{os.environ['TMPDIR']}/socket"
    listener = trio.socket.socket(trio.socket.AF_UNIX)
    await listener.bind(path)
    listener.listen()
    print(f"1|2|unix|{path}|grpc|", flush=True)
    listeners = [trio.SocketListener(listener)]
    await trio.serve_listeners(lambda stream: Server(stream, handle).serve(), listeners)


if __name__ == "__main__":
    trio.run(main)
