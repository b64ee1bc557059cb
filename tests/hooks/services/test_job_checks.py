import pytest

from corelet.consul import ConsulSettings
from tests.hooks.test_job_checks import verdict

TIMING = 'interval = "1s"\ntimeout = "1s"'
SCRIPT = f'check {{\ntype = "script"\ncommand = "true"\n{TIMING}\n}}'
CONSUL = {"consul": ConsulSettings()}


def service(*lines):
    return 'service {\nport = "www"\n' + "\n".join(lines) + "\n}"


@pytest.mark.parametrize(
    ("field", "name"),
    [
        ("weights { passing = 2 }", "weights"),
        ("enable_tag_override = true", "enable_tag_override"),
        ('tagged_addresses { wan = "a" }', "tagged_addresses"),
        (SCRIPT, "type = 'script'"),
        (f'check {{\ntype = "grpc"\n{TIMING}\n}}', "type = 'grpc'"),
        (f'check {{\ntype = "tcp"\ninitial_status = "passing"\n{TIMING}\n}}', "initial_status"),
    ],
)
def test_what_only_consul_does_is_refused_without_it(tmp_path, field, name):
    words = f"cannot use {name}, which needs Consul"
    assert verdict(tmp_path, service(field), **CONSUL) == ""
    assert words in verdict(tmp_path, service(field), registers_consul_services=True)
    assert words in verdict(tmp_path, service(field, 'provider = "nomad"'), **CONSUL)


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (service("connect {}"), "Consul Connect"),
        (service('cluster = "second"'), "cluster = 'second'"),
        ('consul { namespace = "team" }', "namespace = 'team'"),
        (service('address_mode = "container"'), "write one of"),
        (service('address_mode = "alloc"', 'address = "a"'), "remove one of them"),
        ("service { port = 65536 }", "cannot find the port"),
        (service("weights { passing = 0 }"), "passing"),
        (service(SCRIPT.replace('command = "true"', "")), "no command"),
        (service(SCRIPT.replace("{", "{\nsuccess_before_passing = 2")), "Consul ignores it"),
        (service('meta { corelet_register = "healthy" }'), "give the service a check"),
        ('meta { corelet_register = "ready" }', 'write "healthy" or "always"'),
    ],
)
def test_a_mistake_is_named(tmp_path, block, words):
    assert words in verdict(tmp_path, block, **CONSUL)


def test_a_tasks_consul_block_needs_a_consul(tmp_path):
    assert "this agent has no Consul" in verdict(tmp_path, "consul {}")
    assert verdict(tmp_path, 'consul { namespace = "default" }', **CONSUL) == ""
