import json
from pathlib import Path

import pytest

from corelet.agent import AgentConfig, ConfigError, load_config
from corelet.agent._data_dir import DataDir
from corelet.agent._serving import api_settings
from corelet.cgroupslib import CpuSet
from tests.support import REPOSITORY

WHOLE = """
name       = "n1"
datacenter = "east"
data_dir   = "/var/lib/x"
log_level  = "DEBUG"
ports { http = 5000 }
client {
  enabled           = true
  cgroup_parent     = "mine"
  cpu_total_compute = 8000
  reservable_cores  = "0-7"
  reserved { cores = "0, 1", memory = 256, reserved_ports = "22, 80-82" }
  meta {
    "rack.id" = 7
    owner     = "${team}"
  }
  options = { "driver.denylist" = "exec, docker" }
}
plugin "docker" {
  config {
    allow_privileged = true
  }
}
"""
WHOLE_AS_JSON = {
    "name": "n1",
    "datacenter": "east",
    "data_dir": "/var/lib/x",
    "log_level": "DEBUG",
    "ports": {"http": 5000},
    "client": [
        {
            "enabled": True,
            "cgroup_parent": "mine",
            "cpu_total_compute": 8000,
            "reservable_cores": "0-7",
            "reserved": {"cores": "0, 1", "memory": 256, "reserved_ports": "22, 80-82"},
            "meta": {"rack.id": "7", "owner": "${team}"},
            "options": {"driver.denylist": "exec, docker"},
        }
    ],
    "plugin": [{"docker": {"config": {"allow_privileged": True}}}],
}


def test_nomads_limits_are_honoured(load, tmp_path):
    config = load("""
        server { job_max_count = 7 }
        client { max_kill_timeout = "45s" }
        limits {
          http_max_conns_per_client = 20
          https_handshake_timeout   = "3s"
        }
    """)
    limits = api_settings(config.http, DataDir(tmp_path)).limits
    assert (limits.connections_per_address, limits.handshake_s) == (20, 3)
    assert (config.scheduler.max_job_count, config.client.max_kill_timeout_s) == (7, 45)
    assert config.warnings == ()


def test_no_file_gives_the_defaults():
    assert load_config([]) == AgentConfig()


def test_settings_reach_their_parts(load):
    config = load(WHOLE)
    client, node = config.client, config.client.node
    assert (config.data_dir, config.log_level) == (Path("/var/lib/x"), "debug")
    assert (config.http.address, config.http.port) == ("127.0.0.1", 5000)
    assert (node.name, node.datacenter, node.cpu_total_compute) == ("n1", "east", 8000)
    assert (node.reserved_memory_mb, node.reserved_ports) == (256, {22, 80, 81, 82})
    assert node.meta == {"rack.id": "7", "owner": "${team}"}
    assert client.cgroup_parent == "mine"
    assert client.allowed_cpus(CpuSet.parse("0-15")) == CpuSet.parse("2-7")
    assert client.plugins == {"docker": {"allow_privileged": True}}
    assert [client.allows_driver(name) for name in ("exec", "raw_exec")] == [False, True]
    assert config.warnings == ()


@pytest.mark.parametrize(
    "text",
    [json.dumps(WHOLE_AS_JSON), "\ufeff" + WHOLE.replace("\n", "\r\n").replace("  ", "\t").strip()],
    ids=["json", "windows"],
)
def test_other_spellings_mean_the_same(load, text):
    assert load(text) == load(WHOLE)


def test_the_example_is_clean():
    assert load_config([REPOSITORY / "examples/agent.hcl"]).warnings == ()


def test_what_means_nothing_here_is_named_in_one_warning():
    config = load_config([REPOSITORY / "integration/peer/nomad.hcl"])
    assert config.client.chroot_env["/bin/busybox"] == "/bin/busybox"
    (warning,) = config.warnings
    for name in ("consul", "advertise.serf", "disable_update_check", "fingerprint.denylist"):
        assert name in warning


def test_later_files_override_and_maps_merge(load):
    config = load(
        'name = "a"\nclient { meta { x = 1, y = 1 } }',
        'name = "b"\nclient { meta { y = 2 } }',
        'plugin "docker" { config { allow_privileged = true } }',
        'plugin "docker" { config { pids_limit = 9 } }',
    )
    assert (config.client.node.name, config.client.node.meta) == ("b", {"x": "1", "y": "2"})
    assert config.client.plugins == {"docker": {"pids_limit": 9}}


def test_false_does_not_undo_true_and_the_warning_says_so(load):
    config = load("acl { enabled = true }", "\nacl { enabled = false }")
    assert config.http.needs_token
    assert "acl.enabled at 1.hcl:2 (it cannot undo 0.hcl:1)" in config.warnings[0]


def test_a_folder_is_read_in_order_of_name(tmp_path):
    (tmp_path / "b.json").write_text('{"name": "b"}')
    (tmp_path / "a.hcl").write_text('name = "a"\nregion = "eu"')
    for stray in ("c.hcl~", ".#c.hcl", "README"):
        (tmp_path / stray).write_text("!")
    node = load_config([tmp_path]).client.node
    assert (node.name, node.region) == ("b", "eu")


def test_flags_override_files_and_are_checked_too(load):
    assert load('name = "a"', flags={"node": "b", "dc": None}).client.node.name == "b"
    assert load('bind_addr = "127.0.0.1"', flags={"bind": "0.0.0.0"}).http.address == "0.0.0.0"
    with pytest.raises(ConfigError, match="cannot use -log-level: expected one of"):
        load(flags={"log_level": "loud"})


def test_the_api_may_have_several_addresses(load):
    http = load('bind_addr = "0.0.0.0"\naddresses { http = "127.0.0.1  192.0.2.1 ::1" }').http
    assert (http.address, *http.other_addresses) == ("127.0.0.1", "192.0.2.1", "::1")


def test_an_allowlist_admits_only_its_drivers(load):
    client = load('client { options { driver.whitelist = "docker" } }').client
    assert [client.allows_driver(name) for name in ("docker", "exec")] == [True, False]


@pytest.mark.parametrize("user", ["root", "0", "00", "root:daemon", "0:1"])
def test_root_is_denied_by_any_name_until_the_list_is_emptied(load, user):
    assert load().client.denied_users.denies(user)
    assert not load().client.denied_users.denies("nobody")
    assert not load('client { options { "user.denylist" = "" } }').client.denied_users.denies(user)


MISTAKES = [
    ("client {\n  reservable_core = 1\n}", 2, 'Did you mean "reservable_cores"?'),
    ("clients {\n}", 1, 'Did you mean "client"?'),
    ('\ncgroup_parent = "x"', 2, "Did you mean client.cgroup_parent?"),
    ("acl.enabled = true", 1, 'no setting "acl.enabled" at the top level'),
    ('client {\n  servers = ["http://a:4647"]\n}', 2, "with no http://"),
    ('client {\n  server_join { retry_join = ["provider=aws"] }\n}', 2, "cloud auto-join"),
    ('client {\n  server_join { start_join = ["a"] }\n}', 2, "Write retry_join"),
    ('client { servers = ["a"], enabled = true }\nserver { enabled = true }', 2, "never one of"),
    ('client { servers = ["a"] }\ntls { rpc = true }', 2, "without ca_file"),
    ("server {\n  bootstrap_expect = 3\n}", 2, "one of 3 servers"),
    ("server {\n  enabled = true\n}", 2, "cannot be only a server"),
    ("client {\n  enabled = false\n}", 2, "cannot be only a server"),
    ("audit {\n  enabled = true\n}", 2, "no audit log"),
    ('bind_addr = "{{ GetInterfaceIP `^no-such-card$` }}"', 1, "matches no interface"),
    ("tls {\n  http = true\n}", 2, "without cert_file"),
    ("tls {\n  verify_https_client = true\n}", 2, "without TLS"),
    ("ports {\n  http = 70000\n}", 2, "from 0 to 65535"),
    ('data_dir = "here"', 1, "absolute path"),
    ("datacenter = east", 1, "put it in quotes"),
    ("client = 1", 1, '"client" is a block'),
    ("name { }", 1, "expected a string"),
    ('client {\n  reserved { reserved_ports = "9-1" }\n}', 2, "runs backwards"),
    ('client {\n  reserved { cores = "x" }\n}', 2, "client.reserved.cores"),
    ("client {\n  min_dynamic_port = 40000\n}", 2, "from 40000 to 32000"),
    ("client {\n  gc_interval = 5\n}", 2, "a duration"),
    ('client {\n  options { "docker.pids.limit" = 5 }\n}', 2, "its plugin block"),
    ('corelet {\n  isolation = "affinity"\n}', 2, '"cpuset" or "host"'),
    ('corelet {\n  group = "no such group"\n}', 2, "no group"),
    ('\nplugin "dokcer" { }', 2, 'Did you mean "docker"?'),
    ('plugin "raw_exec" {\n  enabled = true\n}', 2, "Put it in config"),
    ('plugin "docker" {\n config {\n  gc {\n   imag = true\n}}}', 4, 'did you mean "image"?'),
    ('plugin "exec" {\n config {\n  no_pivot_root = true\n}}', 3, "no_pivot_root"),
    ('{\n "client": {\n  "metas": {}\n }\n}', 3, 'Did you mean "meta"?'),
]


@pytest.mark.parametrize(("text", "line", "words"), MISTAKES)
def test_a_mistake_stops_the_start_at_its_line(load, text, line, words):
    with pytest.raises(ConfigError) as caught:
        load(text)
    heading, shown, _caret = str(caught.value).splitlines()
    assert heading.startswith(f"0.hcl:{line}:")
    assert words in heading
    assert shown.strip() == text.splitlines()[line - 1].strip()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*gone\.hcl: No such file"):
        load_config([tmp_path / "gone.hcl"])


def test_a_comment_does_not_swallow_a_file_whose_lines_end_in_cr(load):
    with pytest.raises(ConfigError, match="LF or CRLF"):
        load("# Mine.\racl { enabled = true }\r")
