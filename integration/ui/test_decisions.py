"""The page's pure functions, called in Chromium."""

import json

import pytest

from integration.ui.simulated import open_simulated
from tests.placement.machines import topology

NOW, MINUTE = 10**9, 60_000


@pytest.fixture(scope="module")
def call(chromium, tmp_path_factory):
    def call(name, *arguments):
        module, function = name.split(".")
        given = json.dumps(arguments)
        return tab.evaluate(f"import('/ui/decide/{module}.js').then(m => m.{function}(...{given}))")

    with (
        open_simulated(tmp_path_factory.mktemp("site"), topology()) as site,
        chromium.another_tab() as tab,
    ):
        tab.open(f"{site.address}/ui")
        yield call


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("a\x1b[31;1mb\x1b[22mc\x1b[md", [("a", ""), ("b", "red bold"), ("c", "red"), ("d", "")]),
        ("\x1b[92;104ma\x1b[39;49mb", [("a", "green on-blue"), ("b", "")]),
        ("\x1b[38;5;196;4ma", [("a", "red underline")]),
        ("\x1b[38;2;0;200;200ma\x1b[38:2::250:240:0mb", [("a", "cyan"), ("b", "yellow")]),
        ("a\r\nb\n\rc\rd\r\x1b[Ke\r", [("a\nb\nc\nd\ne", "")]),
        ("\x1b[8m\x1b[2J\x1b(B\x1b]8;;http://a.invalid\x07link\x1b]8;;\x1b\\", [("link", "")]),
        ("a\b\0\u202e\tb\x1b[3", [("a\u2408\u2400\ufffd\tb", "")]),
    ],
)
def test_ansi(call, text, runs):
    assert [(run["text"], run["classes"]) for run in call("ansi.parseAnsi", text)["runs"]] == runs


def test_an_address_holds_any_text_and_drops_what_is_no_view(call):
    view = call("address.parseAddress", "#cpu=1e9&log=secrets&other=1")
    assert set(view.values()) == {""}
    view |= {"filter": "a&b=c #%+é ", "job": "default/x/periodic-1", "cpu": "0", "log": "stderr"}
    assert call("address.parseAddress", call("address.addressOf", view)) == view


def task(*events, at=NOW, **fields):
    """An event is its type, or an exit code, or both its type and its details."""

    def event(index, one):
        one = ("Terminated", {"exit_code": str(one)}) if isinstance(one, int) else one
        type_, details = (one, {}) if isinstance(one, str) else one
        return {"Type": type_, "Time": at + index, "Message": f"#{index}", "Details": details}

    made = [event(*pair) for pair in enumerate(events)]
    starts = [one["Time"] for one in made if one["Type"] == "Started"]
    usual = {"Name": "t", "Driver": "exec", "Hook": "main", "State": "running", "Failed": False}
    return usual | {"Restarts": 0, "StartedAt": max(starts, default=0), "Events": made} | fields


@pytest.mark.parametrize(
    ("events", "failures"),
    [
        (["Started", 1, "Restarting"], [1]),
        (["Started", 0], []),
        (["Started", 0, "Restarting"], [1]),
        (["Started", "Killing", 137, "Killed"], []),
        (["Started", "Restart Signaled", 130, "Restarting", "Started", 2], [5]),
        ([130, ("Restarting", {"start_delay": "0"})], []),
        ([1, ("Restarting", {"start_delay": "15000000000"})], [0]),
        (["Started", "Killing", ("Terminated", {"exit_code": "137", "oom_killed": "true"})], [2]),
        (["Received", "Driver Failure", "Restarting"], [1]),
    ],
)
def test_which_events_are_failures(call, events, failures):
    tones = [event["tone"] for event in call("health.judgedEvents", task(*events))]
    assert [index for index, tone in enumerate(tones) if tone == "bad"] == failures


def alloc(one, **fields):
    names = {"ID": "a", "Namespace": "default", "JobID": "j", "Group": "g", "Index": 0}
    usual = {"DesiredStatus": "run", "ClientStatus": "running", "Services": []}
    return names | usual | {"Tasks": [one]} | fields


def deployment(status, version=1, *, at=NOW, reverted_to=None, **group):
    usual = {"Status": status, "JobVersion": version, "ModifyTime": at * 10**6}
    return usual | {"RevertedTo": reverted_to, "TaskGroups": {"g": group}}


CRASHED = "Started", 1, "Restarting"
OLD = NOW - 6 * MINUTE
DEAD = {"State": "dead", "Failed": True}
FAILED, REPLACED = {"ClientStatus": "failed"}, {"ClientStatus": "failed", "IsReplaced": True}
NO_ENGINE = {"Drivers": [{"Name": "exec", "Detected": False, "Healthy": False}]}
CASES = {
    "a recent crash": ([alloc(task(*CRASHED, "Started"))], {}, ["bad Crashing"]),
    "an old crash": ([alloc(task(*CRASHED, "Started", at=OLD))], {}, []),
    "a long back-off": ([alloc(task(*CRASHED, at=OLD, State="pending"))], {}, ["bad Crashing"]),
    "a retry that worked": ([alloc(task(*CRASHED, "Started", 0, State="dead"))], {}, []),
    "many crashes of one task": ([alloc(task(*CRASHED))] * 3, {}, ["bad Crashing"]),
    "a stopped job": ([alloc(task(*CRASHED, **DEAD), **FAILED)], {"Stop": True}, []),
    "failed for good": ([alloc(task(*CRASHED, at=OLD, **DEAD), **FAILED)], {}, ["bad Failed"]),
    "just replaced": ([alloc(task(*CRASHED, **DEAD), **REPLACED)], {}, ["warn Failed"]),
    "replaced long ago": ([alloc(task(*CRASHED, at=OLD, **DEAD), **REPLACED)], {}, []),
    "a quick start": ([alloc(task("Received"), ClientStatus="pending")], {}, []),
    "a slow start": (
        [alloc(task("Received", at=OLD), ClientStatus="pending")],
        {},
        ["warn Not started"],
    ),
    "a failure of an older version": ([], {"Deployments": [deployment("failed", 0)]}, []),
    "a rollback": (
        [],
        {"Deployments": [deployment("failed", 0, reverted_to=0), deployment("successful")]},
        ["warn Rolled back"],
    ),
    "healthy canaries": (
        [],
        {"Deployments": [deployment("running", DesiredCanaries=1, HealthyAllocs=1)]},
        ["warn Deployment waits"],
    ),
    "a driver that nothing needs": ([], {"host": NO_ENGINE}, []),
    "a driver in use": ([alloc(task("Started"))], {"host": NO_ENGINE}, ["bad Driver unhealthy"]),
    "a full disk in a drain": (
        [],
        {"host": {"Drivers": [], "Trouble": "full", "IsIneligible": True, "IsDraining": True}},
        ["bad Agent unhealthy", "warn Draining"],
    ),
}


@pytest.mark.parametrize(("allocs", "fields", "expected"), CASES.values(), ids=CASES)
def test_what_needs_attention(call, allocs, fields, expected):
    job = {"Namespace": "default", "ID": "j", "Version": 1, "Unplaced": [], "Deployments": []}
    jobs = call("jobs.jobsOf", {"Jobs": [job | fields], "Allocs": allocs}, NOW)
    items = call("attention.needsAttention", {"jobs": jobs, "host": fields.get("host"), "now": NOW})
    assert [f"{item['tone']} {item['kind']}" for item in items] == expected


def test_a_chart_has_a_gap_where_nothing_was_sampled(call):
    samples = [{"Time": NOW - ago, "Cpu": cpu} for ago, cpu in [(60e3, 0), (54e3, 50), (0, 200)]]
    scale = {"now": NOW, "spanMs": MINUTE, "top": 200}
    assert call("history.lines", samples, "Cpu", scale) == [[[0, 100], [10, 75]], [[100, 0]]]
    assert call("history.lines", samples, "Wait", scale) == []
