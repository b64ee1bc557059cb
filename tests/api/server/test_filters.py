"""The filter language. integration/clients/test_filters.py puts the same cases to Nomad."""

import urllib.parse

import pytest

from corelet.acl import Permissions, parse_rules
from corelet.api.server._filter import MAX_CHARACTERS, MAX_DEPTH, Filter, FilterError
from tests.api.server.calls import Api
from tests.scheduler.harness import wire_job

JOBS = [
    wire_job("a", count=0, Priority=10, Datacenters=["dc1", "dc2"], Meta={"team": "x", "a b": "c"}),
    wire_job("b/c", count=0, Datacenters=["dc1"], Meta={"team": "y"}, AllAtOnce=True),
    wire_job("d", count=0, Datacenters=["dc3"]),
]
# Each expression, and the jobs that it chooses.
CASES = {
    'ID == "a"': "a",
    "ID==a": "a",
    "ID != `b/c`": "a d",
    'ID == "\\u0061"': "a",
    "Priority == 10": "a",
    'Priority != "10"': "b/c d",
    "AllAtOnce == true": "b/c",
    'Datacenters contains "dc2"': "a",
    "dc1 in Datacenters": "a b/c",
    '"dc1" not in Datacenters': "d",
    'ID contains "/"': "b/c",
    'ID not contains "/"': "a d",
    "team in Meta": "a b/c",
    "Meta.team == x": "a",
    "Meta.team != x": "b/c d",
    'Meta["a b"] == c': "a",
    '"/Meta/team" == y': "b/c",
    "Datacenters.0 == dc3": "d",
    "Meta is empty": "d",
    "Meta is not empty": "a b/c",
    "Periodic is nil": "a b/c d",
    "ParameterizedJob is not nil": "",
    'ID matches "^[ad]$"': "a d",
    "Meta.team not matches `x|z`": "b/c d",
    "ID == a or ID == d and Priority == 10": "a",
    "(ID == a or ID == d) and not Priority == 10": "d",
    "not not ID == d": "d",
    'any Datacenters as dc { dc == "dc2" }': "a",
    'all Datacenters as _, dc { dc matches "dc[12]" }': "a b/c",
    'any Meta as key { key == "a b" }': "a",
    "any Meta as key, value { key == team and value == y }": "b/c",
    "any TaskGroups as g { all g.Tasks as t { t.Resources.MemoryMB == 100 } }": "a b/c d",
}


def jobs_where(text):
    return f"jobs?filter={urllib.parse.quote(text)}"


@pytest.fixture
async def api(api):
    for job in JOBS:
        await api.put("jobs", {"Job": job})
    return api


async def test_each_form(api):
    found = {text: " ".join(job["ID"] for job in await api.get(jobs_where(text))) for text in CASES}
    assert found == CASES


async def test_a_mistake_is_explained(api):
    for text, why in {
        "ID": "write == or != or in or contains or matches at its end",
        "ID == a b": "write and, or or nothing in the place of 'b'",
        "(ID == a": "write ) at its end",
        'ID == "a': "makes no sense",
        'ID == "\\d"': "between backticks",
        "1 == ID": "write a field",
        "Meta[team] == x": "a key in quotes",
        'ID matches "("': "no regular expression",
        'ID matches "\\ud800"': "no regular expression",
        "Colour == red": "no field 'Colour'",
        "ID.x == a": "has no part 'x'",
        "Priority == high": "does not suit the type of 'Priority'",
        "Datacenters == dc1": "does not suit",
        "Priority contains 1": "does not suit",
        "Priority matches 1": "does not suit",
        "any ID as x { x == a }": "no list or map",
    }.items():
        reply = await api.send("GET", jobs_where(text))
        assert (reply.status, why in reply.text) == (400, True), reply.text


async def test_a_token_that_only_lists_jobs_cannot_guess_at_their_contents(site, api):
    rules = parse_rules('namespace "default" { capabilities = ["list-jobs"] }')
    lister = Api(site.scheduler, Permissions.from_rules([rules]))
    assert len(await lister.get(jobs_where("Priority == 10"))) == 1
    assert (await lister.send("GET", jobs_where("TaskGroups.0.Name == g"))).status == 400


def test_the_limits():
    def loops(count):
        return Filter.parse("all L as x { " * count + "x == 1" + " }" * count)

    item = {"A": 1, "L": [1] * 40}
    assert Filter.parse("A == 1".ljust(MAX_CHARACTERS)).matches(item)
    assert Filter.parse("(" * MAX_DEPTH + "A == 1" + ")" * MAX_DEPTH).matches(item)
    assert loops(2).matches(item)
    with pytest.raises(FilterError, match="4096 characters"):
        Filter.parse("A == 1".ljust(MAX_CHARACTERS + 1))
    with pytest.raises(FilterError, match="32 deep"):
        Filter.parse("not " * (MAX_DEPTH + 1) + "A == 1")
    with pytest.raises(FilterError, match="100000 turns"):
        loops(30).matches(item)
