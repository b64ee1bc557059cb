"""Rules, from their text to what they allow. integration/acl compares them with Nomad's."""

import json

import attrs
import pytest

from corelet.acl import Permissions, TaskScope, parse_rules
from corelet.acl._policy import MAX_RULES_CHARACTERS
from corelet.errors import ConflictError

RULES = """
namespace "web-*" {
\tpolicy = "read"
\tcapabilities = ["read-logs"]
\tvariables { path "a/*" { capabilities = ["read"] } }
}
node { policy = "write" }
"""


def held(*texts):
    return Permissions.from_rules(map(parse_rules, texts))


def paths(namespace="default", **specs):
    blocks = (
        f'path "{spec}" {{ capabilities = {json.dumps(c.split())} }}' for spec, c in specs.items()
    )
    return f'namespace "{namespace}" {{ variables {{ {" ".join(blocks)} }} }}'


def test_every_spelling_means_the_same():
    variables = {"path": {"a/*": {"capabilities": ["read"]}}}
    block = {"policy": "read", "capabilities": ["read-logs"], "variables": variables}
    as_json = {"namespace": [{"web-*": block}], "node": {"policy": "write"}}
    for text in json.dumps(as_json), "\ufeff" + RULES.replace("\n", "\r\n"):
        assert parse_rules(text) == parse_rules(RULES)
    assert parse_rules('namespace { policy = "read" }')["Namespaces"][0]["Name"] == "default"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "allow and deny nothing"),
        ('namspace "a" {}', "namespace"),
        ('namespace "a" { policy = "admin" }', "read, write, scale, deny"),
        ('namespace "a" { capabilities = ["read-jobs"] }', "no capability"),
        ('namespace "a b" { policy = "read" }', "cannot name a namespace"),
        ('namespace "a" { variables {} }', "no path block"),
        (paths(**{"/a": "read"}), "no leading /"),
        (paths(a="submit-job"), "no capability"),
        ("node {}", "lacks"),
        ('node { policy = "read" }\nnode { policy = "deny" }', "already"),
        ('node { policy = "read", capabilities = [] }', "no argument"),
        ('node { policy = file("/etc/passwd") }', "file"),
        ('{"node": "read"}', "expected an object"),
        ('{"namespace": {"a": {"capabilities": 1}}}', "expected"),
        ("{" + '"a":{' * 5000, "deep"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named(text, why):
    with pytest.raises(ConflictError, match=f"(?s)^cannot read the policy's rules.*{why}"):
        parse_rules(text)


def test_the_limit_on_size():
    text = RULES.ljust(MAX_RULES_CHARACTERS)
    assert parse_rules(text) == parse_rules(RULES)
    with pytest.raises(ConflictError, match="over 65536"):
        parse_rules(text + " ")


def test_the_closest_rule_decides_and_deny_beats_all():
    token = held(
        'namespace "*" { policy = "write" }\nnamespace "prod-*" { policy = "read" }',
        'namespace "prod-db" { policy = "write" }\nnode { policy = "write" }',
        'namespace "prod-db" { policy = "deny" }\nnode { policy = "deny" }',
    )
    assert token.allows_namespace("dev", "submit-job")
    assert token.allows_namespace("prod-web", "read-job")
    assert not token.allows_namespace("prod-web", "submit-job")
    assert not token.allows_namespace("prod-db", "read-job")
    assert not token.sees_namespace("prod-db")
    assert not token.allows_namespace("dev", "alloc-node-exec")
    assert not token.allows_node("read")


def test_variables_go_by_their_path():
    token = held(paths("team-*", **{"a/*": "read", "a/secret*": "deny", "b[1]?": "write"}))
    assert token.allows_variable("team-x", "a/b/c", "list")
    assert token.allows_variable("team-x", "b[1]?", "write")
    for refused in [
        ("team-x", "a/b", "write"),
        ("team-x", "a/secrets", "read"),
        ("team-x", "b1x", "write"),
        ("default", "a/b", "read"),
    ]:
        assert not token.allows_variable(*refused)
    assert [token.lists_variables(name) for name in ("team-x", "*", "other")] == [True, True, False]
    assert not held('namespace "*" { policy = "write" }').allows_variable("default", "a", "read")


def test_a_workload_reads_its_own_variables_unless_an_exact_rule_says_otherwise():
    scope = TaskScope("default", "j", "g", "t")
    token = attrs.evolve(held(paths(**{"*": "deny", "nomad/jobs/j/g": "deny"})), workload=scope)
    own = ["nomad/jobs", "nomad/jobs/j", "nomad/jobs/j/g/t"]
    others = ["nomad/jobs/j/g", "nomad/jobs/k", "nomad/jobs/j/g/u", "nomad/jobs/j/g/t/x"]
    assert [path for path in own + others if token.allows_variable("default", path, "read")] == own
    assert not token.allows_variable("default", "nomad/jobs/j", "write")
    assert not token.allows_variable("other", "nomad/jobs/j", "read")
    assert TaskScope("default", "k/g", "t", "x").own_paths == ["nomad/jobs"]
