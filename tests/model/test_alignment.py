import pytest

from corelet.model import Alignment, InvalidError, alignment_of, job_from_wire
from tests.model.jobs import G, T, constraint, group, job, task, with_task

POLICY, SCOPE, OPTIONS = "corelet_numa", "corelet_numa_scope", "corelet_cpu_options"
R = (*T, "Resources")


def pinned(name="t", meta=None, **resources):
    return task(name, Meta=meta, Resources={"Cores": 2, **resources})


def with_meta(meta, **resources):
    return job(group(pinned(meta=meta, **resources)))


def with_device(**fields):
    return with_task(Resources={"Devices": [{"Name": "gpu", **fields}]})


def test_the_nearest_setting_of_each_key_wins():
    tasks = [pinned(), pinned("u", {OPTIONS: ""}), pinned("v", NUMA={"Affinity": "prefer"})]
    one = job_from_wire(
        job(
            group(*tasks, Meta={POLICY: "restricted"}),
            Meta={POLICY: "none", OPTIONS: " align-l3, whole-cores,"},
        )
    )
    [only] = one.task_groups
    both = {"align-l3", "whole-cores"}
    assert [alignment_of(one, only, each, Alignment()) for each in only.tasks] == [
        Alignment(policy="restricted", options=both),
        Alignment(policy="restricted"),
        Alignment(policy="best-effort", options={*both, "prefer-closest"}, devices=set()),
    ]


@pytest.mark.parametrize(
    ("data", "path", "words"),
    [
        (job(Meta={POLICY: "restrictd"}), ("Meta", POLICY), "did you mean 'restricted'"),
        (job(Meta={POLICY: ""}), ("Meta", POLICY), "use one of none, best-effort"),
        (job(group(Meta={SCOPE: "pod"})), (*G, "Meta", SCOPE), "use one of task, group"),
        (job(Meta={"corelet_x": "1"}), ("Meta", "corelet_x"), "corelet's keys are"),
        (with_meta({OPTIONS: "align-l3,whole_cores"}), (*T, "Meta", OPTIONS), "'whole-cores'?"),
        (with_task(Meta={OPTIONS: "align-l3"}), (*T, "Meta", OPTIONS), "without cores"),
        (
            job(group(pinned(), pinned("u")), Meta={OPTIONS: "whole-cores,spread-cores"}),
            ("Meta", OPTIONS),
            "cannot combine spread-cores with whole-cores",
        ),
        (
            with_meta({OPTIONS: "spread-numa"}, NUMA={"Affinity": "require"}),
            (*T, "Meta", OPTIONS),
            "with the NUMA policy single-numa-node",
        ),
        (with_meta({POLICY: "none"}, NUMA={"Affinity": "prefer"}), (*T, "Meta", POLICY), "remove"),
        (with_task(Resources={"NUMA": {"Affinity": "require"}}), (*R, "NUMA", "Affinity"), "cores"),
        (
            with_meta({}, NUMA={"Devices": ["gpu"]}, Devices=[{"Name": "gpu"}]),
            (*R, "NUMA", "Devices"),
            'make it "require"',
        ),
        (
            with_meta({}, NUMA={"Affinity": "require", "Devices": ["gpu"]}),
            (*R, "NUMA", "Devices"),
            "does not ask for",
        ),
        (
            job(
                group(pinned("u"), pinned(meta={POLICY: "restricted"})),
                Meta={SCOPE: "group", POLICY: "best-effort"},
            ),
            (*G, "Tasks", 1, "Meta", POLICY),
            "give them one policy",
        ),
        (with_device(Name="acme/"), (*R, "Devices", 0, "Name"), "VENDOR/TYPE"),
        (with_device(Count=-1), (*R, "Devices", 0, "Count"), "at least 1"),
        (
            with_device(Constraints=[constraint("${attr.x}", "=", "1")]),
            (*R, "Devices", 0, "Constraints", 0, "LTarget"),
            "on a device",
        ),
        (job(group(Networks=[{"MBits": -1}])), (*G, "Networks", 0, "MBits"), "at least 0"),
    ],
)
def test_a_mistake_is_refused_once_where_it_was_made(data, path, words):
    with pytest.raises(InvalidError) as caught:
        job_from_wire(data)
    [problem] = caught.value.problems
    assert problem.path == path
    assert words in problem.message
