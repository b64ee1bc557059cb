"""A corelet node under real Nomad servers."""

import base64
import contextlib
import itertools
import json
import os
import signal
import subprocess

import attrs
import pytest
import trio

from corelet.cgroupslib import CpuSet
from corelet.cluster.allocs._job import read_job
from corelet.cluster.rpc import RpcClient, RpcSettings
from corelet.model import InvalidError, job_from_wire, unsupported
from integration.cluster.harness import open_cluster
from integration.support.agent import ApiError, has_ended, wait_until
from integration.support.engine import free_port
from tests.support import REFERENCE_DIR, require

IDLE = "echo $$ > $NOMAD_TASK_DIR/pid; exec sleep 3600"
QUICK_UPDATE = 'update { min_healthy_time = "1s" }'
NO_RESCHEDULE = "reschedule {\nattempts = 0\nunlimited = false\n}"
FREE_CORES = "unique.corelet.free_aligned_cores"
VERSIONS = [None, *(pytest.param(one, marks=pytest.mark.full) for one in ("1.9.7", "1.7.7"))]
OFFERS = """client {
  host_network "near" { cidr = "127.0.0.0/8" }
  host_volume "docs" {
    path      = "/usr/share"
    read_only = true
  }
}
corelet {
  device "acme/gpu/x1" {
    instance "one" {
      attributes { memory = "80 GiB" }
    }
  }
}"""


def job(name, script=IDLE, *, type="service", top="", group="", task=""):
    return f"""
    job "{name}" {{
      type = "{type}"
      {top}
      group "g" {{
        {group}
        task "t" {{
          driver = "raw_exec"
          config {{
            command = "/bin/sh"
            args    = ["-c", <<-END
              {script}
            END
            ]
          }}
          {task}
        }}
      }}
    }}"""


def template(text, *, mode="noop"):
    return f"""template {{
      destination = "local/out"
      change_mode = "{mode}"
      splay       = "0s"
      wait {{ min = "0s" }}
      data        = {json.dumps(text)}
    }}"""


def text_of(node, alloc, path):
    file = node.data_dir / "alloc" / alloc["ID"] / "t" / path
    return file.read_text().strip() if file.exists() else ""


def pid_of(node, alloc):
    return int(wait_until(lambda: text_of(node, alloc, "local/pid"), "the task's pid"))


def fresh(api, alloc):
    return api.get(f"/v1/allocation/{alloc['ID']}")


def events(api, alloc):
    state = (fresh(api, alloc).get("TaskStates") or {}).get("t", {})
    return [event["DisplayMessage"] for event in state.get("Events", ())]


def wait_event(api, alloc, text):
    return wait_until(lambda: [one for one in events(api, alloc) if text in one], repr(text))[0]


def wait_deployed(api, job_id, version, status="successful"):
    def is_done():
        found = api.get(f"/v1/job/{job_id}/deployment")
        return found and (found["JobVersion"], found["Status"]) == (version, status)

    wait_until(is_done, f"version {version} of {job_id} to be {status}")


def put_variable(api, path, **items):
    api.call("PUT", f"/v1/var/{path}", {"Items": items})


def services(api, name):
    return api.get(f"/v1/service/{name}")


@pytest.fixture(scope="module", params=VERSIONS)
def _shared(request):
    with open_cluster(version=request.param, acl=True) as cluster:
        cluster.add_node(config=OFFERS)
        cluster.api.wait_driver("raw_exec")
        yield cluster


@pytest.fixture
def shared(_shared):
    yield _shared
    _shared.purge()


def test_a_dispatched_batch_gets_its_payload(shared):
    payload = base64.b64encode(b"again " * 100).decode()
    script, task = "cat local/in > local/out", 'dispatch_payload { file = "in" }'
    shared.api.submit(job("p", script, type="batch", top="parameterized {}", task=task))
    child = shared.api.call("POST", "/v1/job/p/dispatch", {"Payload": payload})["DispatchedJobID"]
    alloc = shared.api.wait_alloc(child, "complete")
    assert text_of(shared.nodes[0], alloc, "local/out") == ("again " * 100).strip()


def test_a_rolling_update_waits_for_the_cores_and_the_port_that_it_is_given_twice(shared):
    require(len(os.sched_getaffinity(0)) > 1, "one cpu must be left for shared tasks")
    api, (node,) = shared.api, shared.nodes
    cores = len(api.node()["NodeResources"]["Cpu"]["ReservableCpuCores"])
    assert cores == len(os.sched_getaffinity(0)) - 1
    group = f"""{QUICK_UPDATE}
        network {{
          port "p" {{ static = {free_port()} }}
        }}"""
    slow_to_stop = f'resources {{ cores = {cores} }}\nshutdown_delay = "2s"'
    old = api.run(job("r", group=group, task=slow_to_stop))
    old_pid = pid_of(node, old)
    wait_deployed(api, "r", 0)
    wait_until(lambda: api.node()["Meta"][FREE_CORES] == "0", "the meta")

    api.submit(
        job("r", f"[ -e /proc/{old_pid} ] && exit 1; {IDLE}", group=group, task=slow_to_stop)
    )
    wait_deployed(api, "r", 1)
    _, new = api.allocs("r")
    assert wait_event(api, new, "Waiting for port")
    cpus = CpuSet.of(os.sched_getaffinity(pid_of(node, new)))
    assert len(cpus) == cores
    assert f"Reserved cpus {cpus} on this node" in events(api, new)
    assert new["TaskStates"]["t"]["Restarts"] == 0

    sharer = api.run(job("s"))
    assert not os.sched_getaffinity(pid_of(node, sharer)) & set(cpus)


def test_templates_follow_services_and_variables(shared):
    api, (node,) = shared.api, shared.nodes
    text = (
        '{{ with nomadVar "nomad/jobs/reader" }}{{ .word }}{{ end }}'
        '{{ range nomadService "web" }} {{ .Port }}{{ end }}'
        "{{ range nomadServices }} {{ .Name }}{{ end }}"
        '{{ range nomadVarList "nomad" }} {{ .Path }}{{ end }}'
    )
    reader = api.run(job("reader", task=template(text)), "pending")
    wait_event(api, reader, "Missing: the variable nomad/jobs/reader")
    put_variable(api, "nomad/jobs/reader", word="hi")
    wait_until(lambda: text_of(node, reader, "local/out") == "hi nomad/jobs/reader")

    def web(tag):
        service = f'service {{\nname = "web"\nport = "p"\nprovider = "nomad"\ntags = ["{tag}"]\n}}'
        return job("web", group=f'{QUICK_UPDATE}\nnetwork {{\nport "p" {{}}\n}}\n{service}')

    alloc = api.run(web("old"))
    pid, port = pid_of(node, alloc), alloc["AllocatedResources"]["Shared"]["Ports"][0]["Value"]
    wait_until(lambda: text_of(node, reader, "local/out") == f"hi {port} web nomad/jobs/reader")

    api.submit(web("new"))
    wait_deployed(api, "web", 1)
    assert [one["Tags"] for one in services(api, "web")] == [["new"]]
    assert len(api.allocs("web")) == 1
    assert not has_ended(pid)

    api.call("DELETE", "/v1/job/web")
    wait_until(lambda: text_of(node, reader, "local/out") == "hi nomad/jobs/reader")


@pytest.mark.full
def test_a_variable_of_another_path_needs_a_policy(shared):
    api, (node,) = shared.api, shared.nodes
    put_variable(api, "team/db", word="secret")
    text = '{{ with nomadVar "team/db" }}{{ .word }}{{ end }}'
    alloc = api.run(job("reader", task=template(text)), "pending")
    wait_event(api, alloc, "which this task may not read")
    rules = 'namespace "default" {\nvariables {\npath "team/*" { capabilities = ["read"] }\n}\n}'
    shared.new_policy(rules, JobACL={"Namespace": "default", "JobID": "reader"})
    wait_until(lambda: text_of(node, alloc, "local/out") == "secret")


@pytest.mark.full
def test_identities_are_given_and_renewed(shared):
    api, (node,) = shared.api, shared.nodes
    task = """identity {
        env  = true
        file = true
      }
      identity {
        name          = "other"
        aud           = ["elsewhere"]
        ttl           = "4s"
        file          = true
        change_mode   = "signal"
        change_signal = "SIGUSR1"
      }"""
    script = "trap 'echo yes > local/told' USR1; echo $NOMAD_TOKEN > local/token; "
    alloc = api.run(job("i", f"{script}while :; do sleep 0.2; done", task=task))
    token = wait_until(lambda: text_of(node, alloc, "local/token"))
    assert token == text_of(node, alloc, "secrets/nomad_token")
    put_variable(api, "nomad/jobs/i", word="hi")
    assert api.call("GET", "/v1/var/nomad/jobs/i", headers={"X-Nomad-Token": token})["Items"]

    first = text_of(node, alloc, "secrets/nomad_other.jwt")
    assert "elsewhere" in json.loads(base64.urlsafe_b64decode(first.split(".")[1] + "=="))["aud"]
    wait_until(lambda: text_of(node, alloc, "secrets/nomad_other.jwt") != first, "a renewal")
    wait_until(lambda: text_of(node, alloc, "local/told"), "the signal")


def test_what_the_node_cannot_run_fails_alone_and_says_why(shared):
    api = shared.api
    refused = {
        "comand": job("a", group=NO_RESCHEDULE).replace("command =", "comand ="),
        "sideways": job("b", group=NO_RESCHEDULE, task='meta { corelet_numa = "sideways" }'),
    }
    ids = {word: api.submit(hcl) for word, hcl in refused.items()}
    api.run(job("fine"))
    for word, job_id in ids.items():
        assert wait_event(api, api.wait_alloc(job_id, "failed"), word)
        wait_deployed(api, job_id, 0, "failed")


@pytest.mark.full
def test_the_servers_can_place_by_what_the_node_advertises(shared):
    api, (node,) = shared.api, shared.nodes

    def asking(name, memory):
        rule = f'attribute = "${{device.attr.memory}}"\noperator = ">="\nvalue = "{memory}"'
        device = f'device "gpu" {{\nconstraint {{\n{rule}\n}}\n}}'
        own_port = 'network {\nport "p" {}\n}'
        script = f"echo $CORELET_DEVICES $NOMAD_PORT_p > local/out; {IDLE}"
        return job(name, script, task=f"resources {{\n{device}\n{own_port}\n}}")

    api.submit(asking("greedy", "1 TiB"))
    alloc = api.run(asking("modest", "1000 MiB"))
    port = alloc["AllocatedResources"]["Tasks"]["t"]["Networks"][0]["DynamicPorts"][0]["Value"]
    assert wait_until(lambda: text_of(node, alloc, "local/out")) == f"one {port}"
    assert api.allocs("greedy") == []

    rule = f'attribute = "${{meta.{FREE_CORES}}}"\noperator = ">="\nvalue = "1"'
    picky = f"constraint {{\n{rule}\n}}"
    cores = len(os.sched_getaffinity(0)) - 1
    api.run(job("owner", task=f"resources {{ cores = {cores} }}"))
    wait_until(lambda: api.node()["Meta"][FREE_CORES] == "0", "the meta")
    api.submit(job("picky", top=picky))
    wait_until(lambda: "blocked" in [e["Status"] for e in api.get("/v1/job/picky/evaluations")])
    api.call("DELETE", "/v1/job/owner")
    api.wait_alloc("picky")
    assert shared.nomad("node", "status", "-verbose", api.node()["ID"]).returncode == 0


@pytest.mark.full
def test_the_servers_know_the_nodes_networks_and_volumes(shared):
    def plan(group):
        parsed = shared.api.call("POST", "/v1/jobs/parse", {"JobHCL": job("n", group=group)})
        return shared.api.call("POST", "/v1/job/n/plan", {"Job": parsed})["FailedTGAllocs"]

    def using(network, volume, mode):
        port = f'port "p" {{ host_network = "{network}" }}'
        source = f'type = "host"\nsource = "{volume}"\nread_only = true'
        return f'network {{\nmode = "{mode}"\n{port}\n}}\nvolume "v" {{\n{source}\n}}'

    assert not plan(using("near", "docs", "host"))
    assert not plan(using("near", "docs", "bridge"))
    assert plan(using("far", "docs", "host"))
    assert plan(using("near", "other", "host"))


@pytest.mark.full
def test_sighup_loads_the_rpc_certificates():
    with open_cluster(tls=True) as cluster:
        node, key = cluster.add_node(), cluster.certificates.key("client")
        whole = key.read_bytes()
        key.write_text("broken")
        node.process.send_signal(signal.SIGHUP)
        node.wait_log("the old certificates stay in use")
        cluster.api.run(job("j"))
        key.write_bytes(whole)
        node.process.send_signal(signal.SIGHUP)
        node.wait_log("reloaded the log level and the certificates")


@pytest.mark.full
def test_an_allocation_outside_any_deployment_is_judged_for_drains(shared):
    group = 'update { max_parallel = 0 }\nmigrate { min_healthy_time = "1s" }'
    alloc = shared.api.run(job("m", group=group))
    assert not alloc.get("DeploymentID")
    assert wait_until(lambda: fresh(shared.api, alloc).get("DeploymentStatus"))["Healthy"]


@pytest.mark.full
def test_a_sticky_disk_is_handed_on(shared):
    api, (node,) = shared.api, shared.nodes
    group = f"{QUICK_UPDATE}\nephemeral_disk {{ sticky = true }}"
    pid_of(node, api.run(job("d", f"echo kept > local/out; {IDLE}", group=group)))
    api.submit(job("d", group=group))
    wait_deployed(api, "d", 1)
    assert text_of(node, api.allocs("d")[1], "local/out") == "kept"


@pytest.mark.full
def test_refusals_come_ever_more_slowly():
    # Five seconds is the least delay that Nomad allows.
    eager = 'reschedule {\ndelay = "5s"\ndelay_function = "constant"\nunlimited = true\n}'
    group = f"{eager}\nupdate {{ max_parallel = 0 }}"
    with open_cluster() as cluster:
        node = cluster.add_node()
        api = cluster.api
        api.submit(job("unreadable", group=group).replace("command =", "comand ="))
        api.submit(
            job("no-user", group=f"{group}\nrestart {{ attempts = 0 }}", task='user = "no such"')
        )
        for job_id in ("unreadable", "no-user"):
            wait_until(lambda id_=job_id: len(api.allocs(id_)) >= 4, "four tries", 120)
            allocs = api.allocs(job_id)[:4]
            gaps = [
                (b["CreateTime"] - a["CreateTime"]) / 1e9 for a, b in itertools.pairwise(allocs)
            ]
            assert gaps[1] >= 10 and gaps[2] >= 20, gaps
            assert wait_event(api, allocs[3], "only after 40s")
            assert fresh(api, allocs[3])["ClientStatus"] == "pending"
        cluster.purge()  # A stop ends the hold.
        assert node.is_running


@pytest.mark.full
def test_tasks_and_a_new_agent_need_no_server():
    with open_cluster() as cluster:
        api, node = cluster.api, cluster.add_node()
        put_variable(api, "nomad/jobs/j", word="old")
        text = '{{ with nomadVar "nomad/jobs/j" }}{{ .word }}{{ end }}'
        task = template(text, mode="restart")
        alloc = api.run(job("j", group='restart { delay = "1s" }', task=task))
        pid = pid_of(node, alloc)
        api.kill()
        node.kill()
        node.start()
        node.headers = {"X-Nomad-Token": node.token}  # No server can say that ACLs are off.
        assert node.get(f"/v1/client/allocation/{alloc['ID']}/stats")["Tasks"]
        assert not has_ended(pid)

        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: pid_of(node, alloc) != pid, "a restart by policy")
        assert text_of(node, alloc, "local/out") == "old"

        api.start()
        cluster.wait_leader()
        wait_until(lambda: fresh(api, alloc)["TaskStates"]["t"]["Restarts"] == 1, "the report")
        put_variable(api, "nomad/jobs/j", word="new")
        wait_until(lambda: fresh(api, alloc)["TaskStates"]["t"]["Restarts"] == 2, "the template")
        assert text_of(node, alloc, "local/out") == "new"
        assert len(api.allocs("j")) == 1


@pytest.mark.full
@pytest.mark.parametrize("version", [None, "1.7.7"])
def test_a_node_that_was_cut_off_comes_back(version):
    patient, wary = 'disconnect { lost_after = "1h" }', 'disconnect { stop_on_client_after = "2s" }'
    if version:
        patient, wary = 'max_client_disconnect = "1h"', 'stop_after_client_disconnect = "2s"'
    service = 'service {\nname = "web"\nprovider = "nomad"\n}'
    with open_cluster(version=version, short_heartbeats=True, relay=True) as cluster:
        api, node = cluster.api, cluster.add_node()
        groups = {"patient": f"{patient}\n{service}", "wary": wary, "usual": ""}
        allocs = {name: api.run(job(name, group=group)) for name, group in groups.items()}
        pids = {name: pid_of(node, alloc) for name, alloc in allocs.items()}
        with cluster.cut_off(node):
            cluster.wait_node(node, "disconnected")
            api.wait_alloc("patient", "unknown")
            api.wait_alloc("usual", "lost")
            wait_until(lambda: has_ended(pids["wary"]), "stop_on_client_after")
            assert not has_ended(pids["usual"])
        cluster.wait_node(node)
        wait_event(api, allocs["patient"], "Client reconnected")
        wait_event(api, allocs["wary"], "stop_on_client_after")
        wait_until(lambda: has_ended(pids["usual"]), "the lost allocation to be stopped")

        def running(name):
            return [one["ID"] for one in api.allocs(name) if one["ClientStatus"] == "running"]

        for name in ("usual", "wary"):
            wait_until(lambda n=name: running(n) and allocs[n]["ID"] not in running(n), name)
        assert running("patient") == [allocs["patient"]["ID"]]
        assert not has_ended(pids["patient"])
        assert wait_until(lambda: services(api, "web"))[0]["AllocID"] == allocs["patient"]["ID"]


@pytest.mark.full
def test_an_introduction_token_admits_the_node_and_its_identity_is_renewed():
    strict = """server {
      client_introduction { enforcement = "strict" }
    }"""
    with open_cluster(acl=True, short_heartbeats=True, server_config=strict) as cluster:
        api, node = cluster.api, cluster.add_node(start=False)
        api.call("POST", "/v1/node/pool/brief", {"Name": "brief", "NodeIdentityTTL": "6s"})
        node.flags = ["-node-pool=brief"]
        node.start()
        node.wait_log("introduction token")
        token = api.call(
            "POST", "/v1/acl/identity/client-introduction-token", {"NodePool": "brief"}
        )
        (node.data_dir / "client").mkdir()
        (node.data_dir / "client/intro_token.jwt").write_text(f"{token['JWT']}\n")
        node_id = cluster.wait_node(node)["ID"]
        assert node.log.count("introduction token") == 1

        (node.data_dir / "client/intro_token.jwt").unlink()
        assert node.stop() == 0
        cluster.wait_node(node, "down")  # By now its identity has expired.
        node.start()
        assert cluster.wait_node(node)["ID"] == node_id
        api.run(job("j", "sleep 8", type="batch", top='node_pool = "brief"'), "complete")


@pytest.mark.full
def test_a_purged_node_registers_again():
    with open_cluster(short_heartbeats=True) as cluster:
        node = cluster.add_node()
        node_id = cluster.wait_node(node)["ID"]
        cluster.api.call("PUT", f"/v1/node/{node_id}/purge")
        assert cluster.wait_node(node)["ID"] == node_id
        cluster.api.run(job("j"))


@pytest.mark.full
def test_a_collected_allocation_never_runs_again():
    with open_cluster() as cluster:
        api, node = cluster.api, cluster.add_node(config="client { gc_max_allocs = 1 }")
        runs = node.home / "runs"
        api.submit(job("b", f"echo run >> {runs}", type="batch", group="count = 3"))
        wait_until(lambda: [one["ClientStatus"] for one in api.allocs("b")] == ["complete"] * 3)
        wait_until(lambda: len(list(node.data_dir.glob("alloc/*"))) == 1, "the collection")
        node.kill()
        node.start()
        api.run(job("after", "true", type="batch"), "complete")
        assert runs.read_text().split() == ["run"] * 3


@pytest.mark.full
def test_a_data_directory_changes_sides_only_when_it_has_no_tasks():
    def refusal():
        done = subprocess.run(
            node.command(), env=node.env, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 1
        return done.stderr

    leaving = 'leave_on_terminate = true\nclient {\ndrain_on_shutdown { deadline = "1s" }\n}'
    with open_cluster() as cluster:
        node = cluster.add_node(config=leaving)
        pid, joining = pid_of(node, cluster.api.run(job("theirs"))), node.joining
        assert node.stop(signal.SIGINT) == 0
        node.joining = ""
        assert "unfinished allocations from a cluster (theirs.g[0])" in refusal()
        assert not has_ended(pid)

        node.joining = joining
        node.start()
        assert node.stop(signal.SIGTERM) == 0
        assert has_ended(pid)
        assert cluster.api.allocs("theirs")[0]["ClientStatus"] == "complete"

        node.joining = ""
        node.start()
        pid = pid_of(node, node.run(job("ours")))
        assert node.stop() == 0
        node.joining = joining
        assert "jobs from when this host ran alone (ours)" in refusal()
        assert not has_ended(pid)

        node.joining = ""
        node.start()
        node.purge()
        assert node.stop() == 0
        node.joining = joining
        node.start()
        assert "damaged" not in node.log


@pytest.mark.full
@pytest.mark.timeout(600)
def test_a_burst_of_large_allocations_costs_no_heartbeat():
    with open_cluster(short_heartbeats=True) as cluster:
        api = cluster.api
        node = cluster.add_node(config="client { disk_total_mb = 100000 }")
        small = "resources {\ncpu = 1\nmemory = 10\n}"
        large = template("x" * 200_000)
        api.submit(job("many", group="count = 100", task=f"{small}\n{large}"))

        def running():
            return api.get("/v1/job/many/summary")["Summary"]["g"]["Running"]

        wait_until(lambda: running() == 100, "all to run", 400)
        assert len(api.allocs("many")) == 100
        assert not [one for one in api.node()["Events"] if "heartbeat" in one["Message"]]
        assert node.is_running


@pytest.mark.full
@pytest.mark.reference
@pytest.mark.parametrize(
    ("version", "newer_fields"),
    [
        (None, set()),
        ("1.9.7", {"sticky", "system update"}),
        ("1.7.7", {"sticky", "system update", "cni", "filepath"}),
    ],
)
def test_a_job_from_the_servers_equals_the_one_from_the_api(version, newer_fields):
    """Less the fields that an old server drops. The servers have no node, so nothing runs."""
    paths = sorted(REFERENCE_DIR.glob("jobs/*.json"))
    if not paths:
        pytest.skip("no jobs under $CORELET_REFERENCE_DIR")

    async def fetch_all(address, jobs):
        async def refuse(channel):
            pass

        link = RpcClient(RpcSettings(servers=(address,)))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(link.serve, refuse)
            found = [(await link.call("Job.GetJob", {"JobID": one.id}))["Job"] for one in jobs]
            nursery.cancel_scope.cancel()
        return found

    def differing(one, other, name=""):
        if attrs.has(type(one)) and type(one) is type(other):
            for field in attrs.fields_dict(type(one)):
                yield from differing(getattr(one, field), getattr(other, field), field)
        elif isinstance(one, tuple | dict) and len(one) == len(other):
            for key in one if isinstance(one, dict) else range(len(one)):
                yield from differing(one[key], other[key], name)
        elif one != other:
            yield name

    def what_runs(group):
        unplaced = {"constraints": (), "affinities": ()}
        tasks = tuple(attrs.evolve(task, **unplaced) for task in group.tasks)
        unplaced |= {"count": 1, "spreads": (), "scaling": None, "reschedule_policy": None}
        return attrs.evolve(group, tasks=tasks, consul=None, **unplaced)

    with open_cluster(version=version) as cluster:
        jobs = []
        for number, path in enumerate(paths):
            wire = json.loads(path.read_text())
            wire = wire.get("Job", wire) | {"ID": f"j{number}", "Namespace": "default"}
            with contextlib.suppress(InvalidError, ApiError):
                if not unsupported(job_from_wire(wire)):
                    cluster.api.call("PUT", "/v1/jobs", {"Job": wire})
                    jobs.append(job_from_wire(wire))
        assert len(jobs) > 50
        found = set()
        for ours, wire in zip(
            jobs, trio.run(fetch_all, cluster.api.rpc_address, jobs), strict=True
        ):
            for group in ours.task_groups:
                (theirs,) = read_job(wire, group.name, lambda job: ()).task_groups
                names = differing(what_runs(theirs), what_runs(group))
                found |= {f"{ours.type} {name}" if name == "update" else name for name in names}
        assert found == newer_fields | {"disk_mb"}  # Every server drops a task's own disk.
