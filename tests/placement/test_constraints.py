import pytest

from tests.model.jobs import constraint, group, job, with_group, with_task
from tests.placement.placing import labels, place_all

# The value of ${meta.a} on the node, the operator, its value, and whether the node passes.
OPERATOR_CASES = [
    ("x", "=", "x", True),
    ("1.0", "==", "1", False),
    (None, "is", "x", False),
    (None, "!=", "x", True),
    ("x", "not", "x", False),
    ("10", ">", "9", True),
    ("10.5", ">=", "9.5", True),
    ("10a", "<", "9", True),
    (None, "<=", "9", False),
    ("", "is_set", "", True),
    (None, "is_set", "", False),
    (None, "is_not_set", "", True),
    ("a, b,c", "set_contains", "c,b", True),
    ("a,b", "set_contains_all", "b,c", False),
    ("a,b", "set_contains_any", "b,c", True),
    ("a,b", "set_contains_any", "c", False),
    ("xay", "regexp", "a[[:alpha:]]$", True),
    ("a" * 60, "regexp", "(a+)+b", False),
    ("1.10.0", "version", ">= 1.9, < 2", True),
    ("v1.2", "version", "1.2.0", True),
    ("1.9.1", "version", "~> 1.2", True),
    ("1.3.0", "version", "~> 1.2.0", False),
    ("2.0", "version", "~> 1.2", False),
    ("6.1.0-13-amd64", "version", ">= 5.0", False),
    ("6.1.0-13-amd64", "semver", ">= 5.0", True),
    ("1.0.0-rc.2", "version", ">= 1.0.0-rc.1", True),
    ("1.0.0-rc.10", "semver", "> 1.0.0-rc.9", True),
    ("1.0.0-rc1", "semver", ">= 1.0.0", False),
    ("1.0.0rc1", "semver", "< 2.0.0", False),
    ("1.0.0+ent", "semver", "= 1.0.0", True),
    ("none", "version", "!= 1", False),
]


@pytest.mark.parametrize(("value", "operand", "right", "holds"), OPERATOR_CASES)
def test_operators(value, operand, right, holds):
    asking = job(Constraints=[constraint("${meta.a}", operand, right)])
    meta = {} if value is None else {"a": value}
    assert labels(asking, meta=meta) == [None if holds else f"${{meta.a}} {operand} {right}"]


@pytest.mark.parametrize("level", [job, with_group, with_task])
def test_a_constraint_counts_at_every_level(level):
    asking = level(Constraints=[constraint("${attr.kernel.name}", "=", "plan9")])
    [refusal] = place_all(asking, attributes={"kernel.name": "linux"})
    assert (refusal.kind, refusal.label) == ("constraint", "${attr.kernel.name} = plan9")
    assert "is 'linux'" in refusal.message


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("${node.unique.id}", "id1"),
        ("${node.unique.name}", "box"),
        ("${node.datacenter}", "dc1"),
        ("${node.pool}", "default"),
        ("${node.class}", "big"),
        ("${attr.driver.exec}", "1"),
    ],
)
def test_node_variables_resolve_on_either_side(target, value):
    both = [constraint(target, "=", value), constraint(value, "=", target)]
    assert labels(job(Constraints=both), node_class="big") == [None]


def test_a_drivers_attribute_is_known_only_under_the_drivers_name():
    own = constraint("${attr.driver.exec.version}", "=", "9")
    bare = constraint("${attr.version}", "is_not_set")
    assert labels(job(Constraints=[own, bare])) == [None]


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        ({"Datacenters": ["x", "d*1"]}, None),
        ({"Datacenters": ["dc?", "dc[1]"]}, "datacenter"),
        ({"NodePool": "all"}, None),
        ({"NodePool": "gpu"}, "node pool"),
        ({"Region": "eu"}, "region"),
    ],
)
def test_location(fields, label):
    assert labels(job(**fields)) == [label]


def test_a_driver_must_be_present_and_healthy():
    unhealthy, unknown = place_all(with_task(Driver="docker"), with_task(Driver="java"))
    assert unhealthy.label == unknown.label == "missing drivers"
    assert unhealthy.message.endswith("start Docker")
    assert "docker, exec" in unknown.message


def test_distinct_hosts_covers_its_own_job_or_group():
    apart = [constraint("", "distinct_hosts")]
    whole = job(group(), group(Name="h"), Constraints=apart)
    assert labels(job(ID="other"), whole) == [None, None, "distinct_hosts"]
    one_group = job(group(), group(Name="h", Count=2, Constraints=apart))
    assert labels(one_group) == [None, None, "distinct_hosts"]
    off = [constraint("", "distinct_hosts", "false")]
    assert labels(with_group(Count=2, Constraints=off)) == [None, None]


def test_distinct_property():
    asking = with_group(Count=3, Constraints=[constraint("${meta.r}", "distinct_property", "2")])
    refused = "distinct_property: ${meta.r}=a used by 2 allocs"
    assert labels(asking, meta={"r": "a"}) == [None, None, refused]
    assert labels(asking)[0] == 'missing property "${meta.r}"'
