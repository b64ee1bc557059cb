"""Services and checks in a real Consul with ACLs, from a lone host and from a joined node."""

from pathlib import Path

import pytest

from integration.support.agent import has_ended, wait_until
from integration.support.running import IDLE, job, pids_of, task

JOBS = Path(__file__).with_name("jobs")
SMALL = "resources {\ncpu = 20\nmemory = 32\n}"
PORT = 'network {\nport "http" {}\n}'
QUICK = 'update {\nmin_healthy_time = "1s"\n}'
# It listens only once the file `go` is in its folder.
LATE = (
    "echo ok > local/index.html; until [ -e local/go ]; do sleep 0.1; done; "
    "exec /bin/busybox httpd -f -p $NOMAD_ADDR_http -h local"
)


def service(name, body="", check=None):
    timing = 'interval = "1s"\ntimeout = "1s"'
    block = "" if check is None else f'check {{\nname = "{name}"\n{timing}\n{check}\n}}'
    return f'service {{\nname = "{name}"\nport = "http"\n{body}\n{block}\n}}'


def service_job(name, *blocks, script=IDLE, in_task="", update=QUICK):
    member = task("t", script, body=f"{SMALL}\n{in_task}")
    return job(name, member, type="service", group="\n".join([PORT, update, *blocks]))


def test_the_node_and_the_agent_are_known(site):
    attributes = site.api.node()["Attributes"]
    assert attributes["consul.version"].startswith("1.8.7")
    assert (attributes["consul.datacenter"], attributes["unique.consul.name"]) == ("dc1", "c1")
    assert "consul.grpc" not in attributes
    [own] = wait_until(lambda: site.services("nomad-client")).values()
    assert (own["Tags"], own["Port"]) == (["http"], site.agent.port)


def test_consul_http(site):
    site.api.submit((JOBS / "consul-http.nomad.hcl").read_text())
    site.wait_deployed("consul-http")
    found = {one["ID"]: one for one in wait_until(lambda: site.consul.passing("web"))}
    for alloc in site.api.allocs("consul-http"):
        one = found.pop(f"_nomad-task-{alloc['ID']}-group-web-web-http")
        assert one["Tags"] == ["v1", f"index-{alloc['Name'][-2]}"]
        assert one["Meta"] == {"external-source": "nomad", "team": "shop"}
    assert found == {}
    assert len(site.consul.login_tokens()) == 2

    pids = pids_of("consul-http")
    site.api.call("DELETE", "/v1/job/consul-http")
    wait_until(lambda: not site.services("web"), "the services to leave")
    assert len(pids) == 2 and not any(map(has_ended, pids))
    wait_until(lambda: all(map(has_ended, pids)), "the tasks to end")


@pytest.mark.full
def test_consul_script(site):
    alloc = site.api.run((JOBS / "consul-script.nomad.hcl").read_text())
    code = site.folder(alloc, "worker") / "local/code"
    site.wait_deployed("consul-script")
    check = site.check("code")
    assert (check["Status"], check["Output"], check["Type"]) == ("passing", "code is 0\n", "ttl")

    code.write_text("1\n")
    wait_until(lambda: site.check("code")["Status"] == "warning")
    code.write_text("1 \n")
    site.agent.kill()
    site.agent.start()
    code.write_text("01\n")
    wait_until(lambda: site.check("code")["Output"] == "code is 01\n")
    assert site.restarts(alloc, "worker") == 0

    code.write_text("2\n")
    site.wait_event(alloc, "worker", "healthcheck: check .code. unhealthy: .* code 2")
    wait_until(lambda: site.restarts(alloc, "worker") == 1)
    wait_until(lambda: site.check("code").get("Status") == "passing")


@pytest.mark.full
def test_every_field_reaches_consul_and_an_update_in_place_follows(site):
    def version(tag, interval):
        fields = f"""
            tags = ["{tag}"]
            enable_tag_override = true
            tagged_addresses {{ wan = "127.0.0.9" }}
            weights {{
              passing = 5
              warning = 2
            }}
            check {{
              name = "rpc"
              type = "grpc"
              grpc_service = "a"
              initial_status = "warning"
              on_update = "ignore"
              interval = "{interval}"
              timeout = "1s"
              success_before_passing = 2
              failures_before_critical = 3
            }}"""
        numbered = 'service {\nname = "numbered"\nport = 4321\n}'
        return service_job("fields", service("all", fields), numbered)

    alloc = site.api.run(version("one", "1h"))
    [one] = wait_until(lambda: site.services("all")).values()
    assert one["Weights"] == {"Passing": 5, "Warning": 2} and one["EnableTagOverride"]
    assert one["TaggedAddresses"]["wan"] == {"Address": "127.0.0.9", "Port": one["Port"]}
    first = site.check("rpc")
    assert (first["Type"], first["Status"]) == ("grpc", "warning")
    [numbered] = wait_until(lambda: site.services("numbered")).values()
    assert (numbered["Address"], numbered["Port"]) == ("", 4321)
    site.wait_deployed("fields")

    pids = pids_of("fields")[:1]
    site.api.submit(version("two", "2h"))
    wait_until(lambda: site.services("all")[one["ID"]]["Tags"] == ["two"])
    ids = [id_ for id_, check in site.consul.checks().items() if check["Name"] == "rpc"]
    assert len(ids) == 1 and ids != [first["CheckID"]]
    assert pids_of("fields")[:1] == pids and site.restarts(alloc, "t") == 0


@pytest.mark.full
def test_a_canary_has_its_own_tags_and_meta_until_it_is_promoted(site):
    def version(number):
        body = 'tags = ["live"]\ncanary_tags = ["new"]\nmeta { a = "1" }\ncanary_meta { b = "2" }'
        update = 'update {\ncanary = 1\nmin_healthy_time = "1s"\n}'
        env = f"env {{ V = {number} }}"
        return service_job("canary", service("shop", body), in_task=env, update=update)

    def listed():
        return sorted((one["Tags"], sorted(one["Meta"])) for one in site.services("shop").values())

    live, new = (["live"], ["a", "external-source"]), (["new"], ["b", "external-source"])
    site.api.submit(version(0))
    site.wait_deployed("canary")
    site.api.submit(version(1))
    wait_until(lambda: listed() == [live, new])

    def deployment():
        return site.api.get("/v1/job/canary/deployment")

    wait_until(lambda: deployment()["TaskGroups"]["g"]["HealthyAllocs"])
    id_ = deployment()["ID"]
    site.api.call("POST", f"/v1/deployment/promote/{id_}", {"DeploymentID": id_, "All": True})
    wait_until(lambda: listed() == [live])


def test_a_refusal_is_an_event_and_holds_up_no_other_service(site):
    too_new = 'type = "tcp"\nfailures_before_warning = 1'  # Consul 1.8 does not know it.
    long_meta = f'meta {{ key = "{"hunter2" * 100}" }}'
    blocks = service("new", check=too_new), service("long", long_meta), service("fine")
    alloc = site.api.run(service_job("refused", *blocks))
    site.wait_event(alloc, "t", "Cannot register the service .new..* 400: .*FailuresBeforeWarning")
    assert "hunter2" not in site.wait_event(alloc, "t", "Cannot register the service .long..*key")
    wait_until(lambda: site.services("fine"))


@pytest.mark.full
@pytest.mark.parametrize("provider", ["consul", "nomad"])
def test_a_service_that_waits_for_its_checks(site, provider):
    def is_listed():
        return bool(site.services("late") or site.api.get("/v1/service/late"))

    def restart():
        site.api.call("POST", f"/v1/client/allocation/{alloc['ID']}/restart", {"TaskName": "t"})

    body = f'provider = "{provider}"\nmeta {{ corelet_register = "healthy" }}'
    held = service("late", body, check='type = "http"\npath = "/"')
    alloc = site.api.run(service_job(f"late-{provider}", held, script=LATE))
    go = site.folder(alloc, "t") / "local/go"
    site.wait_event(alloc, "t", "Check .late. is failing")
    assert not is_listed()

    go.touch()
    wait_until(is_listed)
    assert provider == "nomad" or site.check("late")["Status"] == "passing"
    site.wait_deployed(f"late-{provider}")

    path = "/v1/service/late" if provider == "nomad" else "/v1/catalog/service/late"
    source = site.api if provider == "nomad" else site.consul
    [before] = source.get(path)
    site.agent.kill()
    site.agent.start()
    go.unlink()
    checks = f"/v1/client/allocation/{alloc['ID']}/checks"
    [seen] = site.agent.get(checks).values()
    wait_until(lambda: site.agent.get(checks)[seen["ID"]]["Status"] == "success")
    assert source.get(path)[0]["CreateIndex"] == before["CreateIndex"]

    restart()
    wait_until(lambda: not is_listed(), "the service to wait again")
    go.touch()
    wait_until(is_listed)


@pytest.mark.full
def test_a_check_that_consul_runs_restarts_its_task(site):
    check = 'type = "tcp"\ncheck_restart {\nlimit = 2\ngrace = "1s"\n}'
    alloc = site.api.run(service_job("deaf", in_task=service("deaf", check=check)))
    site.wait_event(
        alloc, "t", "healthcheck: check .deaf. unhealthy: Consul reports it as critical"
    )


TOKEN_JOB = service_job(
    "outage",
    "consul {}",
    service(
        "steady", check='type = "http"\npath = "/"\ncheck_restart {\nlimit = 1\ngrace = "3s"\n}'
    ),
    script=f"echo $CONSUL_HTTP_TOKEN > local/env; touch local/go; {LATE}",
    in_task=service(
        "scripted",
        check='type = "script"\ncommand = "/bin/busybox"\nargs = ["true"]\n'
        "check_restart { limit = 1 }",
    ),
)


def test_consul_loses_everything_while_the_agent_is_killed(site):
    consul, agent = site.consul, site.agent
    alloc = site.api.run(TOKEN_JOB)
    site.wait_deployed("outage")
    file = site.folder(alloc, "t") / "secrets/consul_token"
    first = file.read_text()
    assert (site.folder(alloc, "t") / "local/env").read_text() == f"{first}\n"
    assert len(consul.login_tokens()) == 3
    pids = pids_of("outage")

    consul.stop()
    agent.wait_log("cannot read from Consul")
    agent.kill()
    consul.forget()
    agent.start()
    assert "consul.version" in site.api.node()["Attributes"]
    consul.start()
    foreign = {"ID": "_nomad-task-of-another-client", "Name": "foreign"}
    consul.call("PUT", "/v1/agent/service/register", foreign)

    wait_until(lambda: consul.passing("steady") and consul.passing("scripted"), "the services")
    wait_until(lambda: site.services("nomad-client"))
    site.wait_event(alloc, "t", "Consul: new token acquired")
    second = wait_until(lambda: file.read_text() != first and file.read_text())
    own = consul.call("GET", "/v1/acl/token/self", headers={"X-Consul-Token": second})
    assert "nomad_task_t" in own["Description"]
    assert pids_of("outage") == pids and site.restarts(alloc, "t") == 0

    written = agent.log + str(site.events(alloc, "t"))
    state = b"".join(path.read_bytes() for path in agent.data_dir.glob("corelet/*.db*"))
    for secret in (first, second, consul.agent_token):
        assert secret not in written and secret.encode() not in state

    site.api.purge_jobs()
    wait_until(lambda: not site.services("steady") and not consul.login_tokens())
    assert site.services("foreign")
    consul.call("PUT", f"/v1/agent/service/deregister/{foreign['ID']}")


@pytest.mark.full
def test_what_ends_during_an_outage_is_cleared_by_the_next_agent(site):
    consul, agent = site.consul, site.agent
    alloc = site.api.run(TOKEN_JOB)
    site.wait_deployed("outage")
    consul.stop()
    site.api.call("DELETE", "/v1/job/outage")
    site.api.wait_alloc("outage", "complete")
    agent.kill()
    consul.start()
    assert site.services("steady") and len(consul.login_tokens()) == 3
    agent.start()
    wait_until(lambda: not site.services("steady") and not consul.login_tokens())
    assert site.restarts(alloc, "t") == 0


@pytest.mark.full
def test_a_task_waits_for_its_token_and_a_service_does_not_hold_up_its_task(site):
    site.consul.stop()
    waiting = site.api.run(TOKEN_JOB, "pending")
    running = site.api.run(service_job("early", service("early")))
    site.wait_event(waiting, "t", "Waiting to log in to Consul.* connection refused")
    site.wait_event(running, "t", "Cannot register the service .early..* connection refused")
    site.consul.start()
    site.wait_event(running, "t", "Registered the service .early.")
    site.wait_deployed("outage")


@pytest.mark.full
def test_a_clean_exit_takes_only_the_agents_own_service(site):
    site.api.run(service_job("stays", service("stays")))
    wait_until(lambda: site.services("stays") and site.consul.passing("nomad-client"))
    assert site.agent.stop() == 0
    assert site.services("stays") and not site.services("nomad-client")


@pytest.mark.full
def test_as_many_services_as_a_group_may_have(site):
    """Each logs in, and Consul takes only 200 connections from one address."""
    blocks = [service(f"many-{number}", check='type = "tcp"') for number in range(200)]
    blocks = [block.replace('interval = "1s"', 'interval = "5s"') for block in blocks]
    alloc = site.api.run(service_job("many", *blocks, script=f"touch local/go; {LATE}"))
    site.wait_deployed("many")
    assert len(site.consul.login_tokens()) == 200
    assert not [text for text in site.events(alloc, "t") if "Cannot" in text]
