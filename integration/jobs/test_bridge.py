"""Bridge networks. The tests, the agent and the Docker Engine are all in a namespace of their own.

Its one card, 192.0.2.1, leads to a second namespace that stands for the world, at 192.0.2.2.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from integration.support.agent import ApiError, open_agent, wait_until
from integration.support.engine import open_engine
from integration.support.running import IDLE, Run, job, pids_of, task
from tests.support import require

HOST, WORLD, PRIVATE, GATEWAY = "192.0.2.1", "192.0.2.2", "198.51.100.1", "172.26.64.1"
DRIVERS = ("raw_exec", "exec", "docker")
CONFIG = """client {
  network_interface           = "card"
  bridge_network_hairpin_mode = true
}"""
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def sh(script):
    env = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    return subprocess.check_output(["sh", "-ec", script], text=True, env=env)


@contextlib.contextmanager
def entered(namespace=None):
    """This thread, and what it starts, in that network namespace or in a new one."""
    with open("/proc/thread-self/ns/net") as own:
        if namespace is None:
            assert _libc.unshare(_CLONE_NEWNET) == 0
        else:
            with open(namespace) as other:
                assert _libc.setns(other.fileno(), _CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert _libc.setns(own.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture(scope="module")
def world():
    """The path of the world's namespace."""
    require(os.geteuid() == 0, "only root can make a network namespace")
    for program in ("nft", "iptables", "ip"):
        path = os.environ["PATH"] + ":/usr/sbin:/sbin"
        require(shutil.which(program, path=path), f"no {program}: see scripts/install-test-tools")
    with entered(), open("/proc/thread-self/ns/net") as outer, entered():
        path = f"/proc/{os.getpid()}/fd/{outer.fileno()}"
        sh(f"""
            ip link set lo up
            ip link add card type veth peer name card netns {path}
            ip address add {HOST}/24 dev card; ip link set card up
            ip address add {PRIVATE}/32 dev lo
            echo 0 > /proc/sys/net/ipv4/ip_forward
            iptables --policy FORWARD DROP  # As Docker leaves it.
        """)
        with entered(path):
            sh(f"ip address add {WORLD}/24 dev card; ip link set card up")
            sh(f"ip route add 172.26.64.0/20 via {HOST}")
        yield path


@pytest.fixture(scope="module")
def engine(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CORELET_TEST_DOCKER_HOST", raising=False)  # That one is outside.
        with open_engine() as opened:
            yield opened


@pytest.fixture(scope="module")
def shared_agent(engine):
    with open_agent(config=CONFIG, docker_host=engine.host) as running:
        running.wait_driver("docker")
        yield running


@pytest.fixture
def agent(shared_agent, engine):
    yield shared_agent
    shared_agent.purge()
    assert_nothing_left(engine, shared_agent.home)


def assert_nothing_left(engine, home):
    assert "corelet" not in sh("ip link; nft list ruleset; iptables --list-rules")
    assert str(home) not in Path("/proc/mounts").read_text()
    assert engine.client.containers(all=True) == []


def bridged(name, *tasks, network="", mode="bridge", **options):
    group = f'network {{\n mode = "{mode}"\n {network}\n }}'
    text = job(f"{name}-{uuid.uuid4().hex[:8]}", *tasks, group=group, **options)
    return text.replace('network_mode = "host"', "")


def greeter(name, driver="raw_exec"):
    """Says its name to whoever connects to the port of that name."""
    script = f"exec /bin/busybox nc -ll -p $NOMAD_PORT_{name} -e /bin/busybox echo {name}"
    return task(name, script, driver=driver, body='kill_signal = "SIGKILL"')


def greeting(address, port, timeout_s=2):
    with contextlib.suppress(OSError), socket.create_connection((address, port), timeout_s) as peer:
        return peer.recv(100).decode().strip()


def ports_of(alloc):
    return {port["Label"]: port["Value"] for port in alloc["AllocatedResources"]["Shared"]["Ports"]}


def wait_started(agent, text):
    job_id = agent.submit(text)
    alloc = agent.wait_alloc(job_id)

    def is_up():
        states = agent.allocs(job_id)[0]["TaskStates"].values()
        assert not any(state["Failed"] for state in states), states
        return all(state["State"] == "running" for state in states)

    wait_until(is_up, "every task to run")
    return agent.get(f"/v1/allocation/{alloc['ID']}")


def namespace_of(alloc, name):
    return f"/proc/{pids_of(alloc['JobID'], name)[0]}/ns/net"


def failure_of(agent, text):
    [state] = agent.run(text, "failed")["TaskStates"].values()
    return " ".join(event["DisplayMessage"] for event in state["Events"])


def test_every_driver_shares_one_namespace_which_outlives_the_agent(agent, engine, world):
    network = """
        hostname = "box-${NOMAD_ALLOC_INDEX}"
        dns {
          servers  = ["${attr.unique.network.ip-address}"]
          searches = ["example.test"]
        }
    """
    network += "".join(f'port "{one}" {{ to = {80 + i} }}\n' for i, one in enumerate(DRIVERS))
    tasks = [greeter(driver, driver) for driver in DRIVERS]
    alloc = wait_started(agent, bridged("mix", *tasks, network=network, type="service"))
    ports, address = ports_of(alloc), alloc["NetworkStatus"]["Address"]

    def check():
        for driver in DRIVERS:
            wait_until(lambda d=driver: greeting(HOST, ports[d]) == d, f"{driver} to answer")
            assert greeting("127.0.0.1", ports[driver]) == driver
            with entered(world):
                assert greeting(HOST, ports[driver]) == driver
            pid = pids_of(alloc["JobID"], driver)[0]
            assert os.path.samefile(f"/proc/{pid}/ns/net", namespace_of(alloc, "exec"))
            seen = sh(f"nsenter -t {pid} -m -u -r /bin/busybox cat /etc/resolv.conf /etc/hosts")
            assert f"nameserver {HOST}\nsearch example.test\n" in seen
            assert [address, "box-0"] in [line.split() for line in seen.splitlines()]
            assert sh(f"nsenter -t {pid} -u uname -n") == "box-0\n"
            assert f"_ADDR_exec={address}:81\0" in Path(f"/proc/{pid}/environ").read_text()
        with entered(namespace_of(alloc, "exec")):
            assert [greeting("127.0.0.1", 80 + i) for i in range(3)] == list(DRIVERS)
            assert greeting(HOST, ports["docker"]) == "docker"
        # No process but the tasks' is in the namespace.
        wait_until(lambda: len(engine.client.containers()) == 1, "the usher to be gone")
        both = [engine.client.inspect_container(one) for one in engine.client.containers(all=True)]
        usher, own = sorted(both, key=lambda one: one["State"]["Running"])
        assert usher["HostConfig"]["CgroupParent"] == own["HostConfig"]["CgroupParent"] != ""

    check()
    assert not os.path.samefile(namespace_of(alloc, "exec"), "/proc/thread-self/ns/net")
    agent.kill()
    assert greeting(HOST, ports["docker"]) == "docker"
    sh("nft delete table ip corelet_corelet")  # As a firewall's reload would.
    agent.start()
    before = pids_of(alloc["JobID"], "docker")[0]
    agent.call("PUT", f"/v1/client/allocation/{alloc['ID']}/restart", {"TaskName": "docker"})
    wait_until(lambda: pids_of(alloc["JobID"], "docker")[:1] not in ([], [before]), "the restart")
    check()


def test_what_an_allocation_reaches_and_what_it_does_not(agent, world):
    first, second = (
        wait_started(agent, bridged(name, greeter(name), network=f'port "{name}" {{ to = 80 }}'))
        for name in ("a", "b")
    )
    address, port = second["NetworkStatus"]["Address"], ports_of(second)["b"]
    wait_until(lambda: greeting(address, 80) == "b")
    with entered(world):
        server = socket.create_server((WORLD, 0))
        assert greeting(address, 80, timeout_s=0.5) is None  # Only through a mapped port.
    with server, entered(namespace_of(first, "a")):
        assert greeting(address, 80) == greeting(HOST, port) == greeting(GATEWAY, port) == "b"
        with socket.create_connection(server.getsockname(), 5):
            assert server.accept()[1][0] == HOST

    # The host's loopback stays closed, even to a namespace that routes 127.0.0.1 over the bridge.
    with socket.create_server(("127.0.0.1", 0)) as private, entered(namespace_of(first, "a")):
        sh(f"""
                echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet
                ip address flush dev lo; ip route add 127.0.0.1 via {GATEWAY}
            """)
        with pytest.raises(TimeoutError):
            socket.create_connection(private.getsockname(), 0.5)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((GATEWAY, agent.port), 5)
        sh(f"nsenter -t {agent.process.pid} -n nft flush chain ip corelet_corelet guard")
        socket.create_connection(private.getsockname(), 5).close()  # So it was the guard.
        with pytest.raises(ApiError, match="cannot tell who is calling"):
            agent.get("/v1/jobs")

    agent.call("DELETE", f"/v1/job/{first['JobID']}")
    agent.wait_alloc(first["JobID"], "complete")
    assert greeting(HOST, ports_of(first)["a"]) is None
    assert greeting(HOST, port) == "b"


def test_a_udp_sender_reaches_a_port_that_is_mapped_later(agent):
    keeps_the_bridge = wait_started(agent, bridged("idle", task("t", IDLE)))
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"early", (HOST, 5353))
        network = 'port "p" {\n static = 5353\n to = 53\n }'
        alloc = wait_started(agent, bridged("udp", task("t", IDLE), network=network))
        with entered(namespace_of(alloc, "t")), socket.socket(type=socket.SOCK_DGRAM) as receiver:
            receiver.bind(("", 53))
            receiver.settimeout(5)
            sender.sendto(b"late", (HOST, 5353))
            assert receiver.recv(10) == b"late"
    assert alloc["NetworkStatus"]["Address"] != keeps_the_bridge["NetworkStatus"]["Address"]


def test_a_port_is_never_taken_from_the_api_or_a_program(agent):
    with socket.create_server((HOST, 0)) as server:
        holders = {agent.port: "the agent's API", server.getsockname()[1]: "a program on the host"}
        for port, holder in holders.items():
            text = bridged("thief", task("t", "true"), network=f'port "p" {{ static = {port} }}')
            assert f"cannot map port {port}: {holder} has it" in failure_of(agent, text)


def test_mode_none_has_only_loopback(agent):
    text = bridged("none", task("t", "/bin/busybox ip -o link", driver="exec"), mode="none")
    [link] = agent.logs(agent.run(text, "complete")["ID"], "t").splitlines()
    assert "lo: <LOOPBACK,UP" in link


@pytest.mark.parametrize("driver", ["exec", "docker"])
def test_a_task_that_is_not_root_binds_a_low_port_and_may_ping(agent, driver):
    script = "exec /bin/busybox nc -ll -p 80 -e /bin/busybox echo low"
    body = 'user = "65534"\nkill_signal = "SIGKILL"'
    text = bridged(
        "low", task("t", script, driver=driver, body=body), network='port "p" { to = 80 }'
    )
    alloc = wait_started(agent, text)
    wait_until(lambda: greeting(HOST, ports_of(alloc)["p"]) == "low")
    assert os.stat(f"/proc/{pids_of(alloc['JobID'], 't')[0]}").st_uid == 65534
    # Even root gets such a socket only if its group is in the namespace's range.
    with (
        entered(namespace_of(alloc, "t")),
        socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP) as ping,
    ):
        ping.settimeout(5)
        ping.sendto(b"\x08" + bytes(7), (GATEWAY, 0))
        assert ping.recvfrom(100)[1][0] == GATEWAY
        assert sh("cat /proc/sys/net/ipv4/ping_group_range").split() == ["0", "2147483647"]


def test_what_cannot_share_the_namespace_is_refused_by_name(agent):
    own = task("t", "true", driver="docker", config='mac_address = "02:00:00:00:00:01"')
    assert "cannot use mac_address: the task shares" in failure_of(agent, bridged("own", own))
    with pytest.raises(ApiError, match="overlay"):
        agent.submit(bridged("other", task("t", "true"), mode="overlay"))


def test_corelet_run_maps_a_host_network_and_cleans_up_after_a_killed_run(engine, world):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        home = Path(name)
        home.chmod(0o711)
        (home / "agent.hcl").write_text(
            f'client {{\n host_network "private" {{ cidr = "{PRIVATE}/32" }}\n }}'
        )
        network = (
            'port "a" { static = 8001 }\nport "b" {\nstatic = 8002\nhost_network = "private"\n}'
        )
        (home / "web.hcl").write_text(
            bridged("run", greeter("a", "docker"), greeter("b"), network=network, type="service")
        )
        env = os.environ | {"TMPDIR": name, "DOCKER_HOST": engine.host}
        env["CORELET_RUNTIME_DIR"] = f"{name}/run"
        for number in (signal.SIGKILL, signal.SIGINT):
            arguments = [f"-config={home}/agent.hcl", home / "web.hcl"]
            with contextlib.closing(Run(arguments, env=env)) as run:
                run.wait_for(r"(?s)Started.*Started")
                wait_until(lambda: greeting("127.0.0.1", 8001) == "a")
                wait_until(lambda: greeting(PRIVATE, 8002) == "b")
                assert greeting(HOST, 8001) is greeting("127.0.0.1", 8002) is None
                run.process.send_signal(number)
                assert run.finish() == (0 if number == signal.SIGINT else -number)
        assert "cleaning up after a run that was killed" in run.text
        assert_nothing_left(engine, home)
