import pytest

from corelet.model import Feature, job_from_wire, unsupported


def job(type_="service", task=(), **group):
    tasks = [{"Name": "t", "Driver": "exec", **dict(task)}]
    groups = [{"Name": "g", "Tasks": tasks, **group}]
    return job_from_wire({"ID": "j", "Type": type_, "TaskGroups": groups})


@pytest.mark.parametrize(
    ("asking", "feature"),
    [
        (job(Disconnect={"StopOnClientAfter": 10**9}), Feature.SERVERS),
    ],
)
def test_only_its_feature_allows_a_field(asking, feature):
    assert unsupported(asking, feature) == []
    assert len(unsupported(asking, ~feature)) == 1


@pytest.mark.parametrize(
    "asking", [job(Consul={"Namespace": "x"}), job(task={"Consul": {"Cluster": "x"}})]
)
def test_no_feature_allows_consul_enterprise(asking):
    assert len(unsupported(asking, ~Feature(0))) == 1
