"""What takes the agent and the engine together."""

import json

import pytest

from integration.support.agent import open_agent, wait_until
from integration.support.engine import IMAGE
from integration.support.running import IDLE, LOOP, cgroup_of, job, pids_of


@pytest.fixture(scope="module")
def agent(docker_engine):
    with open_agent(docker_host=docker_engine.host) as running:
        running.wait_driver("docker")
        yield running


@pytest.fixture
def network(docker_engine, agent):
    """With a subnet beside the engine's own, which no other test's engine has."""
    [own] = docker_engine.client.inspect_network("bridge")["IPAM"]["Config"]
    subnet = own["Subnet"].replace("198.18.", "198.19.")
    created = docker_engine.client.create_network("own", ipam={"Config": [{"Subnet": subnet}]})
    yield "own"
    agent.purge_jobs()
    wait_until(lambda: not docker_engine.client.containers(all=True, filters={"network": "own"}))
    docker_engine.client.remove_network(created["Id"])


def container(name, script, *, image=IMAGE, mode="none", config="", body=""):
    return f"""
    task "{name}" {{
      driver = "docker"
      config {{
        image = "{image}"
        network_mode = "{mode}"
        command = "/bin/busybox"
        args = ["sh", "-c", {json.dumps(script)}]
        {config}
      }}
      {body}
    }}"""


def service(name, rest):
    return f'service {{\nname = "{name}"\nprovider = "nomad"\n{rest}\n}}\n'


def test_services_on_a_network_of_ones_own_have_the_containers_address(
    agent, docker_engine, network
):
    """As under Nomad, except that it registers port 0 for `plain`."""
    services = {
        "to": 'port = "a"',
        "plain": 'port = "b"',
        "mapped": 'port = "c"',
        "portless": "",
        "host": 'port = "a"\naddress_mode = "host"',
        "chosen": 'port = "a"\naddress = "192.0.2.1"',
    }
    body = "".join(service(*entry) for entry in services.items())
    body += 'resources {\nnetwork {\nport "c" {}\n}\n}\n'
    own = container("own", IDLE, mode=network, config="port_map { c = 81 }", body=body)
    usual = container("usual", IDLE, mode="bridge", body=service("usual", 'port = "a"'))
    group = 'network {\nport "a" { to = 80 }\nport "b" {}\n}'
    alloc = agent.run(job("addresses", own, usual, type="service", group=group))

    def registered():
        found = agent.get(f"/v1/allocation/{alloc['ID']}/services")
        return {entry["ServiceName"]: (entry["Address"], entry["Port"]) for entry in found}

    wait_until(lambda: len(registered()) == 7)
    [attached] = docker_engine.client.inspect_network(network)["Containers"].values()
    address = attached["IPv4Address"].partition("/")[0]
    ports = agent.get(f"/v1/allocation/{alloc['ID']}")["AllocatedResources"]["Shared"]["Ports"]
    outer = {port["Label"]: port["Value"] for port in ports}
    expected = {
        "to": (address, 80),
        "plain": (address, outer["b"]),
        "mapped": (address, 81),
        "portless": (address, 0),
        "host": ("127.0.0.1", outer["a"]),
        "chosen": ("192.0.2.1", outer["a"]),
        "usual": ("127.0.0.1", outer["a"]),
    }
    assert registered() == expected

    agent.kill()
    agent.start()
    body += service("added", 'port = "a"')
    own = container("own", IDLE, mode=network, config="port_map { c = 81 }", body=body)
    agent.submit(job("addresses", own, usual, type="service", group=group))
    wait_until(lambda: "added" in registered())
    assert registered() == expected | {"added": (address, 80)}


def test_an_images_own_user_has_its_folders_and_its_own_stop_signal(image_with, agent):
    image = image_with(User="4242", StopSignal="SIGQUIT")
    script = f"""
    trap 'echo quit; exit' QUIT
    touch /secrets/a /local/a /alloc/a /alloc/data/a && ls /alloc/logs >/dev/null &&
        echo $(id -u) $(cat /secrets/key)
    {LOOP}"""
    body = 'template {\ndata = "hunter2"\ndestination = "secrets/key"\n}'
    alloc = agent.run(job("user", container("t", script, image=image, body=body), type="service"))
    wait_until(lambda: agent.logs(alloc["ID"], "t"))
    agent.kill()
    agent.start()
    agent.call("DELETE", "/v1/job/user")
    agent.wait_alloc("user", "complete")
    assert agent.logs(alloc["ID"], "t") == "4242 hunter2\nquit\n"


def test_a_batch_task_whose_child_ran_out_of_memory_fails(agent):
    script = "sleep 0.5; dd if=/dev/zero of=/dev/null bs=200M count=1; exit 0"
    task = container("t", script, body="resources { memory = 32 }")
    alloc = agent.run(job("oom", task, group="reschedule { attempts = 0 }"), "failed")
    events = agent.get(f"/v1/allocation/{alloc['ID']}")["TaskStates"]["t"]["Events"]
    [ended] = [event["Details"] for event in events if event["Type"] == "Terminated"]
    assert (ended["exit_code"], ended["oom_killed"]) == ("0", "true")


def test_memory_hard_limit_is_the_limit_of_the_container_and_of_its_task(agent):
    fill = "dd if=/dev/zero of=/dev/null bs=48M count=1 && echo filled"
    body = "resources { memory = 16 }"
    big = container("t", f"{fill}; {IDLE}", config="memory_hard_limit = 96", body=body)
    alloc = agent.run(job("hard-limit", big))
    wait_until(lambda: "filled" in agent.logs(alloc["ID"], "t"), "the task to use the memory")
    agent.kill()
    agent.start()
    agent.wait_alloc("hard-limit")
    own = cgroup_of(pids_of("hard-limit")[0], "memory")
    for cgroup in (own, own.parent):
        [limit] = [*cgroup.glob("memory.limit_in_bytes"), *cgroup.glob("memory.max")]
        assert int(limit.read_text()) == 96 << 20
    agent.purge()
