import pytest

from corelet.agent import load_config
from corelet.api.metrics._tasks import OomKills, child_labels, state_samples
from corelet.model import AllocStatus, EventType, Job, TaskEvent, TaskState


def telemetry(tmp_path, body):
    (path := tmp_path / "agent.hcl").write_text(f"telemetry {{\n{body}\n}}")
    return load_config([path]).telemetry


def test_the_longest_prefix_decides(tmp_path):
    rules = 'prefix_filter = ["+nomad.client", "-nomad.client.host", "+nomad.client.host.cpu"]'
    allows = telemetry(tmp_path, f"{rules}\nfilter_default = false").allows
    names = [
        "nomad.client.uptime",
        "nomad.client.host.disk",
        "nomad.client.host.cpu.user",
        "nomad.x",
    ]
    assert list(map(allows, names)) == [True, False, True, False]


def test_meta_becomes_labels_only_if_that_is_turned_on(tmp_path):
    keys = 'allowed_metadata_keys_in_metrics = ["team"]'
    assert telemetry(tmp_path, keys).meta_labels == ()
    both = f"{keys}\ninclude_alloc_metadata_in_metrics = true"
    assert telemetry(tmp_path, both).meta_labels == ("team",)


@pytest.mark.parametrize(
    ("state", "counts"),
    [
        (TaskState(), (0, 0, 0, 0)),
        (TaskState(state="running", started_at_ns=1), (1, 0, 0, 0)),
        (TaskState(restarts=1, started_at_ns=1, last_restart_ns=2), (1, 1, 0, 0)),
        (TaskState(state="dead", restarts=1, started_at_ns=3, last_restart_ns=2), (2, 1, 1, 0)),
        (TaskState(state="dead", failed=True, started_at_ns=1), (1, 0, 0, 1)),
    ],
)
def test_starts_restarts_and_ends_are_counted(state, counts):
    assert tuple(sample.value for sample in state_samples({}, state, 0))[:4] == counts


def test_kills_for_memory_are_still_counted_once_their_events_are_gone():
    class Alloc:
        id = "a"

    def count(*times):
        details = {"oom_killed": "true"}
        events = tuple(
            TaskEvent(type=EventType.TERMINATED, time_ns=time, message="", details=details)
            for time in times
        )
        status = AllocStatus(
            alloc_id="a", client_status="running", tasks={"t": TaskState(events=events)}
        )
        return kills.count([(Alloc, status)])["a", "t"]

    kills = OomKills()
    assert [count(1, 2), count(2), count(2, 3), count()] == [2, 2, 3, 3]


def test_a_launch_names_its_parent():
    job = Job(id="etl/dispatch-17-ab", parent_id="etl")
    assert child_labels(job) == {"parent_id": "etl", "dispatch_id": "17-ab"}
