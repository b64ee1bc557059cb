"""The API's objects, with only what the commands read."""

ALLOC_ID = "abcd1234-0000-0000-0000-000000000000"


def job(*, tasks=("t",), count=1, **fields):
    group = {"Name": "g", "Count": count, "Tasks": [{"Name": t, "Driver": "exec"} for t in tasks]}
    return {
        "ID": "web",
        "Name": "web",
        "Namespace": "default",
        "Type": "service",
        "Priority": 50,
        "Status": "running",
        "Stop": False,
        "SubmitTime": 0,
        "Version": 0,
        "TaskGroups": [group],
    } | fields


def state(name="running", *, failed=False, events=()):
    return {"State": name, "Failed": failed, "Restarts": 0, "Events": list(events)}


def alloc(*, tasks=("t",), **fields):
    granted = {"Cpu": {"CpuShares": 9, "ReservedCores": [2, 3, 4, 7]}, "Memory": {"MemoryMB": 32}}
    return {
        "ID": ALLOC_ID,
        "Name": "web.g[0]",
        "Namespace": "default",
        "NodeID": "node",
        "JobID": "web",
        "JobVersion": 0,
        "Job": job(tasks=tasks),
        "TaskGroup": "g",
        "DesiredStatus": "run",
        "ClientStatus": "running",
        "CreateIndex": 10,
        "CreateTime": 0,
        "ModifyTime": 0,
        "TaskStates": {task: state() for task in tasks},
        "AllocatedResources": {"Shared": {}, "Tasks": dict.fromkeys(tasks, granted)},
    } | fields


def routes_of(one):
    return {"/v1/allocations": [one], f"/v1/allocation/{one['ID']}": one}
