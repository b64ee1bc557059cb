import os
import subprocess
import sys

import pytest

from corelet.agent import ConfigError

OFF = "consul {\nauto_advertise = false\nclient_auto_join = false\nserver_auto_join = false\n}"
CLIENT = "client { enabled = true }"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("CONSUL_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("", None),
        (OFF, None),
        ("consul {}", "http://127.0.0.1:8500"),
        ('consul { token = "t" }', "http://127.0.0.1:8500"),
        ('consul { address = "c.example:81" }', "http://c.example:81"),
        ('consul {\naddress = "http://[::1]:81"\nssl = true\n}', "https://[::1]:81"),
        ('consul { address = "unix:///run/c.sock" }', "unix:///run/c.sock"),
    ],
)
def test_consul_is_used_only_if_it_is_named(load, monkeypatch, text, address):
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", "alone, this names no Consul")
    consul = load(text).client.consul
    assert (consul and str(consul.address)) == address


def test_a_setting_wins_over_its_variable(load, monkeypatch, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    variables = {"HTTP_ADDR": "c:1", "HTTP_SSL": "1", "HTTP_SSL_VERIFY": "false", "CACERT": "/ca"}
    variables |= {"HTTP_TOKEN": "plain", "HTTP_TOKEN_FILE": str(tmp_path / "token")}
    for name, value in variables.items():
        monkeypatch.setenv(f"CONSUL_{name}", value)
    consul = load(OFF).client.consul
    assert (str(consul.address), consul.token) == ("https://c:1", "from-file")
    assert (consul.tls.verify, consul.tls.ca_file, consul.auto_advertise) == (False, "/ca", False)

    config = load('consul {\nssl = false\ntoken = "hunter2"\ntimeout = "2s"\n}')
    consul = config.client.consul
    assert (str(consul.address), consul.token, consul.timeout_s) == ("http://c:1", "hunter2", 2)
    assert "hunter2" not in repr(config)


def test_a_later_file_can_turn_a_switch_off(load):
    config = load('consul {\naddress = "c:1"\nauto_advertise = true\n}', OFF)
    assert not config.client.consul.auto_advertise


@pytest.mark.parametrize(
    ("texts", "is_joined"),
    [
        ([CLIENT, "consul {}"], True),
        (["consul {}"], False),
        ([CLIENT, "consul {}", "server { enabled = true }"], False),
        ([CLIENT, 'consul {\naddress = "c:1"\nclient_auto_join = false\n}'], False),
        ([CLIENT], False),
    ],
)
def test_a_client_with_no_servers_asks_consul_for_them(load, texts, is_joined):
    cluster = load(*texts).cluster
    assert (cluster is not None and cluster.rpc.consul is not None) == is_joined


def test_only_a_lone_host_signs_with_the_blocks_identities(load):
    block = 'consul {\nservice_identity {\naud = ["x"]\nttl = "2m"\n}\n}'
    consul = load(block).client.consul
    assert (consul.service_identity.audience, consul.service_identity.ttl_ns) == (("x",), 120e9)
    assert consul.task_identity is None
    joined = load(block, CLIENT)
    assert joined.client.consul.service_identity is None
    assert "consul.service_identity (the servers decide)" in joined.warnings[0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('address = "ftp://c"', "write it as HOST:PORT"),
        ('address = "http://me:hunter2@c"', "holds a user's name"),
        ('namespace = "team"', "Enterprise"),
        ('name = "second"', "Enterprise"),
        ('cert_file = "c.pem"', "Give both"),
        ('token = ["hunter2"]', "one line of text"),
        ("task_identity { env = true }", "consul_default"),
        ('adress = "c:1"', "address"),
    ],
)
def test_a_mistake_is_shown_once(load, line, words):
    with pytest.raises(ConfigError) as raised:
        load(f"consul {{\n{line}\n}}", "" if "identity" in line else CLIENT)
    assert str(raised.value).count(words) == 1
    assert ("0.hcl:2" in str(raised.value)) == ("hunter2" not in line)
    assert "hunter2" not in str(raised.value)


def test_a_bad_variable_is_named(load, monkeypatch):
    monkeypatch.setenv("CONSUL_HTTP_SSL", "maybe")
    with pytest.raises(ConfigError, match="CONSUL_HTTP_SSL"):
        load("consul {}")


def test_an_agent_with_no_consul_imports_none_of_it():
    script = (
        "import sys, corelet.agent, corelet.cluster; corelet.agent.load_config([]);"
        "print([name for name in sys.modules if name.startswith(('corelet.consul', "
        "'corelet.hooks.consul', 'httpcore'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
