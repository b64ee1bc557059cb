"""What the configurations of real Nomad clients hold."""

import pytest

from corelet.agent import ConfigError


def mistakes(load, *texts):
    with pytest.raises(ConfigError) as caught:
        load(*texts)
    return [line for line in str(caught.value).splitlines() if not line.startswith(" ")]


def test_every_mistake_of_every_file_is_reported_at_once(load):
    first = """nmae = "a"
        client {
          min_dynamic_port = 9000
          max_dynamic_port = 8000
        }
        ports { http = "x" }
        plugin "docker" { config {
          allow_privileged = 7
          pids_limit = "many"
        } }"""
    found = mistakes(load, first, "client {", "audit { enabled = true }")
    places = [":".join(line.split(":")[:2]) for line in found]
    assert places == ["0.hcl:1", "0.hcl:6", "0.hcl:8", "0.hcl:9", "1.hcl:1", "2.hcl:1", "0.hcl:3"]


def test_a_value_that_cannot_be_read_is_not_also_reported_as_missing(load):
    (found,) = mistakes(load, 'tls {\n http = true\n key_file = "k"\n cert_file = []\n}')
    assert "cannot use tls.cert_file" in found


def test_a_flood_of_mistakes_is_cut_short(load):
    found = mistakes(load, "\n".join(f"wrong{number} = 1" for number in range(53)))
    assert (len(found), found[-1]) == (51, "and 3 more")


def test_old_options_become_the_drivers_settings(load):
    config = load(
        """client { options = {
          "driver.raw_exec.enable" = "1"
          "docker.privileged.enabled" = "true"
          "docker.volumes.enabled" = true
          "docker.cleanup.image" = "false"
          "docker.cleanup.image.delay" = "1h"
          "docker.auth.config" = "/etc/auth.json"
          "docker.caps.whitelist" = "chown, kill"
        } }"""
    )
    assert config.client.plugins == {
        "raw_exec": {"enabled": True},
        "docker": {
            "allow_privileged": True,
            "volumes": {"enabled": True},
            "gc": {"image": False, "image_delay": "1h"},
            "auth": {"config": "/etc/auth.json"},
            "allow_caps": ["chown", "kill"],
        },
    }


def test_a_plugin_block_replaces_its_old_options_and_says_so(load):
    config = load(
        'plugin "docker" { config { pids_limit = 5 } }',
        'client { options = { "docker.privileged.enabled" = "1" } }',
    )
    assert config.client.plugins == {"docker": {"pids_limit": 5}}
    assert 'docker.privileged.enabled (plugin "docker" replaces it)' in config.warnings[0]


def test_a_wrong_old_option_is_a_mistake_at_its_line(load):
    (found,) = mistakes(load, 'client { options = {\n"driver.raw_exec.enable" = "yes"\n} }')
    assert found.startswith("0.hcl:2:")


SERVER = 'bootstrap_expect = 3\nserver_join { retry_join = ["a"] }'


@pytest.mark.parametrize(
    "text",
    [
        f"server {{\nenabled = false\n{SERVER}\n}}",
        f'server {{\n{SERVER}\n}}\nclient {{ servers = ["a"] }}',
    ],
)
def test_a_server_block_that_is_off_is_named_and_let_through(load, text):
    assert "server.server_join (the server is not enabled)" in load(text).warnings[0]


def test_the_same_block_is_refused_once_a_later_file_turns_it_on(load):
    on = "server { enabled = true }\nclient { enabled = true }"
    assert len(mistakes(load, f"server {{\nenabled = false\n{SERVER}\n}}", on)) == 2


def test_an_unknown_limit_is_named_and_let_through(load):
    assert "https_max_conns" in load("limits { https_max_conns = 1 }").warnings[0]


def test_the_log_file_and_the_directories(load):
    config = load(
        """log_file = "/var/log/nomad/"
        log_rotate_max_files = -1
        client {
          alloc_dir = "/srv/a"
          state_dir = "/srv/s"
        }"""
    )
    assert (str(config.log_file.path), config.log_file.max_files) == (
        "/var/log/nomad/nomad.log",
        -1,
    )
    assert (str(config.alloc_dir), str(config.state_dir)) == ("/srv/a", "/srv/s")
    assert "log_rotate_bytes (without log_file)" in load("log_rotate_bytes = 5").warnings[0]


def test_address_templates_are_filled_in_wherever_nomad_does(load):
    pick = "GetAllInterfaces | include `name` `^lo$` | include `type` `ipv4` | limit 1"
    address, name = (f"{{{{ {pick} | attr `{what}` }}}}" for what in ("address", "name"))
    config = load(
        f"""addresses {{ http = "192.0.2.1 {address}" }}
        advertise {{ http = "{address}:1" }}
        client {{
          network_interface = "{name}"
          host_network "own" {{ interface = "{name}" }}
          server_join {{ retry_join = ["{address}"] }}
        }}"""
    )
    assert (config.http.other_addresses, config.http.advertise) == (("127.0.0.1",), "127.0.0.1:1")
    node = config.client.node
    assert node.network_interface == node.host_networks["own"].interface == "lo"
    assert config.cluster.rpc.servers == ("127.0.0.1",)


@pytest.mark.parametrize(
    "text",
    [
        'consul { tokne = "hunter2" }',
        'consul { token = "hunter2 }',
        'consul { timeout = 7, token = "hunter2" }',
        '{"consul": {"token": "hunter2", "timeout": 7}}',
    ],
)
def test_a_mistake_shows_no_secret_on_its_line(load, text):
    with pytest.raises(ConfigError, match=r'"\*{7}') as caught:
        load(text)
    assert "hunter2" not in str(caught.value)
