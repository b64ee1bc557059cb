"""How an agent reaches Consul, finds its servers there, and shares it with Nomad's client."""

import socket
import subprocess

import pytest

from corelet.hooks.consul._describe import check_id
from corelet.model import job_from_wire
from integration.cluster.harness import Certificates, open_cluster
from integration.consul.test_services import JOBS, PORT, SMALL, service, service_job
from integration.docker.test_under_agent import container
from integration.peer.test_scenarios import FINGERPRINTS
from integration.support.agent import CORELET, open_agent, wait_until
from integration.support.consul import open_consul
from integration.support.engine import free_port
from integration.support.running import IDLE, PATIENCE_S, Run, job


def corelet(*words):
    command = [*CORELET, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)


def names(consul):
    return sorted(one["Service"] for one in consul.services().values())


def test_validate_judges_by_the_configuration_and_dials_nothing(tmp_path):
    config, file = tmp_path / "agent.hcl", JOBS / "consul-script.nomad.hcl"
    config.write_text(raw_exec := 'plugin "raw_exec" { config { enabled = true } }\n')
    refused = corelet("validate", "-config", config, file)
    assert refused.returncode == 1 and "this agent has none" in refused.stderr
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config.write_text(
            f'{raw_exec}consul {{ address = "127.0.0.1:{listener.getsockname()[1]}" }}'
        )
        assert corelet("validate", "-config", config, file).returncode == 0
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.full
def test_tls_with_a_client_certificate_from_the_environment(tmp_path):
    tls, port = Certificates(tmp_path / "tls"), free_port()
    settings = {
        "ports": {"https": port},
        "verify_incoming_https": True,
        "ca_file": str(tls.ca),
        "cert_file": str(tls.cert("server")),
        "key_file": str(tls.key("server")),
    }
    authority = tmp_path / "ca.pem"
    authority.write_bytes(Certificates(tmp_path / "other").ca.read_bytes())
    with open_consul(acls=True, settings=settings) as consul:
        env = {
            "CONSUL_HTTP_ADDR": f"https://127.0.0.1:{port}",
            "CONSUL_HTTP_TOKEN": consul.agent_token,
            "CONSUL_CACERT": str(authority),
            "CONSUL_CLIENT_CERT": str(tls.cert("cli")),
            "CONSUL_CLIENT_KEY": str(tls.key("cli")),
        }
        with open_agent(env=env) as agent:
            alloc = agent.run(service_job("tls", service("tls"), script=f"env; echo end; {IDLE}"))
            agent.wait_log("TLS failed: unable to get local issuer certificate")
            assert names(consul) == []
            authority.write_bytes(tls.ca.read_bytes())
            wait_until(lambda: names(consul) == ["tls"], "the service")
            wait_until(lambda: "end" in agent.logs(alloc["ID"], "t").split())
            assert consul.agent_token not in agent.logs(alloc["ID"], "t") + agent.log


@pytest.mark.full
def test_the_agents_own_check_passes_with_acls_on():
    with open_consul() as consul:
        config = consul.block('auto_advertise = true\ntags = ["x"]') + "acl { enabled = true }"
        with open_agent(config=config):
            [own] = wait_until(lambda: consul.passing("nomad-client"), "the agent's check")
            assert own["Tags"] == ["http", "x"]


@pytest.mark.full
def test_run_registers_its_services_and_takes_them_away(tmp_path):
    with open_consul() as consul:
        (tmp_path / "agent.hcl").write_text(consul.block())
        (tmp_path / "job.hcl").write_text(service_job("once", service("once"), update=""))
        run = Run(["-config", tmp_path / "agent.hcl", tmp_path / "job.hcl"])
        try:
            wait_until(lambda: names(consul) == ["once"], "the service")
            run.interrupt()
            run.finish()
        finally:
            run.close()
        assert names(consul) == []


@pytest.mark.full
def test_a_container_on_the_default_bridge_is_reached_by_address_mode_driver(docker_engine):
    check = 'type = "http"\npath = "/up"\naddress_mode = "driver"'
    ours = 'provider = "nomad"\naddress_mode = "driver"'
    in_consul = service("direct", 'address_mode = "driver"', check).replace('"http"\n', "80\n", 1)
    in_own = service("own", ours, check).replace('"http"\n', "80\n", 1)
    script = "mkdir -p /local/w; echo > /local/w/up; exec /bin/busybox httpd -f -h /local/w"

    def docker_job(name, *services):
        body = "\n".join([SMALL, 'kill_timeout = "1s"', *services])
        member = container("t", script, mode="bridge", config='ports = ["http"]', body=body)
        return job(name, member, type="service", group=PORT)

    with (
        open_consul() as consul,
        open_agent(config=consul.block(), docker_host=docker_engine.host) as agent,
    ):
        agent.wait_driver("docker")
        agent.run(docker_job("consuls", in_consul, service("mapped")))
        [direct] = wait_until(lambda: consul.passing("direct"), "Consul's check")
        [found] = docker_engine.client.containers()
        address = found["NetworkSettings"]["Networks"]["bridge"]["IPAddress"]
        assert (direct["Address"], direct["Port"]) == (address, 80)
        assert wait_until(lambda: consul.passing("mapped"))[0]["Address"] == "127.0.0.1"

        alloc = agent.run(docker_job("ours", in_own))
        agent.kill()
        agent.start()
        path = f"/v1/client/allocation/{alloc['ID']}/checks"
        wait_until(lambda: [one["Status"] for one in agent.get(path).values()] == ["success"])
        [own] = agent.get("/v1/service/own")
        assert own["Address"].rpartition(".")[0] == address.rpartition(".")[0]
        assert consul.passing("direct") == [direct]


@pytest.mark.full
def test_a_node_finds_its_servers_and_the_doctor_finds_nomads_client(tmp_path):
    with (
        open_consul() as consul,
        open_cluster(
            server_config=(advertising := consul.block("auto_advertise = true"))
        ) as cluster,
    ):
        node = cluster.add_node(
            start=False, config=advertising + "consul { client_auto_join = true }"
        )
        node.joining = f'name = "{node.name}"'
        node.start()
        cluster.wait_node(node)
        wait_until(lambda: "nomad-client" in names(consul))
        (config := tmp_path / "agent.hcl").write_text(consul.block())
        said = corelet("doctor", "-config", config).stdout
        assert "Consul 1.8.7" in said and "has registered with this Consul agent" not in said

        cluster.add_stock_client(config=advertising + FINGERPRINTS)
        wait_until(lambda: names(consul).count("nomad-client") == 2)
        said = corelet("doctor", "-config", config).stdout
        assert "a Nomad client has registered with this Consul agent" in said


@pytest.mark.full
def test_checks_have_nomads_ids():
    checks = (
        'type = "http"\npath = "/a?b"\nmethod = "POST"\nbody = "x"\nprotocol = "https"\n'
        'tls_skip_verify = true\nheader {\nB = ["2", "3"]\nA = ["1"]\n}\nnotes = "n"',
        'type = "tcp"\nport = "http"\naddress_mode = "host"\nsuccess_before_passing = 2\n'
        "failures_before_critical = 3",
        'type = "grpc"\ngrpc_service = "s"\ngrpc_use_tls = true\non_update = "ignore"',
        'type = "script"\ncommand = "/bin/busybox"\nargs = ["echo", "a"]',
    )
    services = [service(f"s{number}", check=check) for number, check in enumerate(checks)]
    with open_consul() as consul, open_cluster(server_config=consul.block()) as cluster:
        cluster.add_stock_client(config=consul.block() + FINGERPRINTS)
        hcl = service_job("ids", in_task="\n".join(services))
        alloc = cluster.api.run(hcl)
        wait_until(lambda: len(consul.checks()) == len(checks), "Nomad's checks")
        wire = cluster.api.call("POST", "/v1/jobs/parse", {"JobHCL": hcl, "Canonicalize": True})
        ours = {
            check_id(f"_nomad-task-{alloc['ID']}-t-{one.name}-http", one.checks[0]): one.name
            for one in job_from_wire(wire).task_groups[0].tasks[0].services
        }
        assert ours == {id_: one["Name"] for id_, one in consul.checks().items()}
