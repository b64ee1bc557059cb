"""Every call of python-nomad is made against a lone host, or is listed in docs/api.md."""

import base64
import functools
import inspect
import uuid
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import nomad
import pytest
from nomad.api.base import Requester

from integration.clients import jobs
from integration.support.agent import wait_until
from integration.support.running import PATIENCE_S

pytestmark = pytest.mark.full


def calls_of(holder, prefix=""):
    """Yields each call's dotted name, its object and its name there."""
    names = {*vars(holder), *dir(type(holder))} - {*dir(Requester)}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(holder, name)
        if type(member).__module__.startswith("nomad.api"):
            yield from calls_of(member, f"{prefix}{name}.")
        elif prefix and inspect.ismethod(member):
            yield prefix + name, holder, name


def open_files(pid):
    return [link.resolve() for link in Path(f"/proc/{pid}/fd").iterdir()]


def use_jobs(client, agent):
    web, cron, worker = (
        {"Job": client.jobs.parse(text, True)} for text in (jobs.web(), jobs.CRON, jobs.WORKER)
    )
    assert client.validate.validate_job(web).json()["Error"] == ""
    assert client.job.plan_job("web", web, diff=True)["Diff"]["Type"] == "Added"
    eval_id = client.jobs.register_job(web)["EvalID"]
    client.job.register_job("cron", cron)
    client.job.register_job("worker", worker)
    found = client.jobs.get_jobs(filter_='"we" in ID', meta=True, namespace="*")
    assert [job["ID"] for job in found] == ["web"]
    assert client.job.get_job("web")["Status"] in ("pending", "running")
    assert "g" in client.job.get_summary("web")["Summary"]
    assert client.job.evaluate_job("web")["EvalID"]
    assert eval_id in [one["ID"] for one in client.job.get_evaluations("web")]
    assert client.evaluations.get_evaluations(eval_id[:8])[0]["ID"] == eval_id
    assert client.evaluation.get_evaluation(eval_id)["JobID"] == "web"
    assert len(client.evaluation.get_allocations(eval_id)) == 1
    assert client.job.periodic_job("cron")["EvalID"]
    payload = base64.b64encode(b"work").decode()
    twice = [client.job.dispatch_job("worker", payload, idempotency_token="a") for _ in range(2)]
    assert twice[0]["DispatchedJobID"] == twice[1]["DispatchedJobID"]
    (policy,) = client.scaling.get_scaling_policies(job="web", type_="horizontal")
    assert client.scaling.get_scaling_policy(policy["ID"])["Max"] == 3
    assert client.search.search("we", "jobs")["Matches"]["jobs"] == ["web"]


def use_allocations(client, agent):
    alloc, node = wait_until(lambda: jobs.running_alloc(agent)), client.client
    assert client.job.get_allocations("web", all_=True)[0]["ID"] == alloc
    stubs = client.allocations.get_allocations(filter_="JobID == web", resources=True, reverse=True)
    assert stubs[0]["ID"] == client.allocation.get_allocation(alloc)["ID"]
    log = "alloc/logs/t.stdout.0"
    wait_until(lambda: node.cat.read_file(alloc, log) == "version 0\n", "its output")
    assert "t" in [entry["Name"] for entry in node.ls.list_files(alloc)]
    assert node.stat.stat_file(alloc, log)["Size"] == 10
    assert node.read_at.read_file_offset(alloc, 1, 2, log) == "er"
    assert node.stream_logs.stream(alloc, "t", "stdout", plain=True) == "version 0\n"
    # It returns only once the file that it follows is gone.
    (followed := agent.data_dir / f"alloc/{alloc}/t/local/file").write_text("hello")
    with ThreadPoolExecutor() as pool:
        frames = pool.submit(node.stream_file.stream, alloc, 0, "start", "t/local/file")
        wait_until(lambda: followed in open_files(agent.process.pid), "the agent to open it")
        followed.unlink()
        assert "file deleted" in frames.result()
    assert node.stats.read_stats()["Memory"]["Total"] > 0
    assert "t" in node.allocation.read_allocation_stats(alloc)["Tasks"]
    node.allocation.signal_allocation(alloc, "SIGUSR1")
    node.allocation.restart_allocation(alloc)
    assert client.allocation.stop_allocation(alloc)["EvalID"]
    wait_until(lambda: jobs.running_alloc(agent) and jobs.is_settled(agent), "its successor")


def use_deployments(client, agent):
    def update(version):
        agent.submit(jobs.web(version))
        return wait_until(lambda: jobs.awaiting_promotion(agent), "a canary")

    first = update(1)
    assert client.job.get_deployment("web")["ID"] == client.deployment.get_deployment(first)["ID"]
    assert len(client.job.get_deployments("web")) == len(client.deployments.get_deployments()) == 2
    (canary,) = client.deployment.get_deployment_allocations(first)
    client.deployment.deployment_allocation_health(first, [canary["ID"]], [])
    for is_paused in True, False:
        client.deployment.pause_deployment(first, is_paused)
    client.deployment.promote_deployment_all(first)
    wait_until(lambda: jobs.is_settled(agent), "the update")
    client.deployment.promote_deployment_groups(update(2), ["g"])
    wait_until(lambda: jobs.is_settled(agent), "the update")
    client.deployment.fail_deployment(update(3))
    client.job.stable_job("web", 0, True)
    client.job.revert_job("web", 0, 3)
    assert client.job.get_versions("web")["Versions"][0]["Version"] == 4
    client.job.deregister_job("web", purge=True)


def use_the_node(client, agent):
    (stub,) = client.nodes.get_nodes(filter_='Status == "ready"', resources=True, os=True)
    node = stub["ID"]
    assert isinstance(client.node.get_allocations(node), list)
    client.node.eligible_node(node, ineligible=True)
    assert client.node.get_node(node)["SchedulingEligibility"] == "ineligible"
    client.node.drain_node_with_spec(node, {"Deadline": -1})
    client.node.drain_node_with_spec(node, None, mark_eligible=True)
    assert client.node.get_node(node)["SchedulingEligibility"] == "eligible"
    assert client.agent.get_agent()["stats"]["client"]["node_id"] == node
    assert len(client.agent.get_members()["Members"]) == 1
    assert [client.status.leader.get_leader()] == client.status.peers.get_peers()
    assert client.regions.get_regions() == ["global"]
    assert client.metrics.get_metrics()["Gauges"]
    assert client.system.initiate_garbage_collection()


def use_records(client, agent):
    client.namespace.create_namespace({"Name": "team"})
    client.namespace.update_namespace("team", {"Name": "team", "Description": "Ours"})
    assert client.namespace.get_namespace("team") == client.namespaces.get_namespaces("te")[0]
    client.variable.create_variable("a/b", {"Items": {"k": "v"}}, namespace="team", cas=0)
    assert client.variable.get_variable("a/b", "team")["Items"] == {"k": "v"}
    assert client.variables.get_variables("a", "team")[0]["Path"] == "a/b"
    client.variable.delete_variable("a/b", "team")
    client.namespace.delete_namespace("team")

    acl = client.acl
    assert uuid.UUID(acl.generate_bootstrap()["SecretID"])
    acl.create_policy("p", {"Name": "p", "Rules": 'node { policy = "read" }'})
    acl.update_policy("p", acl.get_policy("p") | {"Description": "Nodes"})
    assert acl.get_policies()[0]["Description"] == "Nodes"
    accessor = acl.create_token({"Type": "client", "Policies": ["p"]})["AccessorID"]
    acl.update_token(accessor, acl.get_token(accessor) | {"Name": "ada"})
    assert acl.get_tokens()[-1]["Name"] == "ada"
    assert acl.get_self_token()["Type"] == "management"
    acl.delete_token(accessor)
    acl.delete_policy("p")


def test_each_call_works_or_is_listed(agent):
    client = nomad.Nomad(address=agent.address, token=agent.token, timeout=PATIENCE_S)
    calls, made = list(calls_of(client)), set()

    def record(name, call, *arguments, **options):
        made.add(name)
        return call(*arguments, **options)

    for name, holder, attribute in calls:
        setattr(holder, attribute, functools.partial(record, name, getattr(holder, attribute)))
    reader, stop, events = client.event.stream.get_stream(index=1, topic="Job:web")
    reader.daemon = True
    reader.start()
    try:
        use_jobs(client, agent)
        assert events.get(timeout=PATIENCE_S)["Events"][0]["Key"] == "web"
    finally:
        stop.set()
    for use in use_allocations, use_deployments, use_the_node, use_records:
        use(client, agent)
    reader.join(PATIENCE_S)
    patterns, names = jobs.listed_in_the_manual("python-nomad"), {name for name, *_ in calls}
    listed = {name for name in names if any(fnmatchcase(name, one) for one in patterns)}
    assert (sorted(names - made - listed), sorted(made & listed)) == ([], [])
