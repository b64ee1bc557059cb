import pytest

from tests.scheduler.harness import wire_job
from tests.scheduler.test_deployments import established, judge, release


@pytest.fixture
async def canary(site, api):
    """The ID of a deployment that has one canary beside one old allocation."""
    await established(site, count=1)
    await release(site, "b", count=1, update={"Canary": 1, "AutoRevert": True})
    return (await api.get("job/j/deployment"))["ID"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("deployment/promote/ID", {"All": True}, 400, "only 0 of its 1 canaries"),
        ("deployment/promote/ID", {}, 400, "set All"),
        ("deployment/promote/ID", {"Groups": ["x"]}, 400, "no group 'x', only ['g']"),
        ("deployment/fail/ID", {"DeploymentID": "x"}, 400, "the path names"),
        ("deployment/fail/x", {}, 404, "deployment not found"),
        ("deployment/allocation-health/ID", {}, 400, "name each allocation"),
        ("deployment/allocation-health/ID", {"HealthyAllocationIDs": ["x"]}, 400, "not an alloc"),
        ("job/j/revert", {"JobVersion": 1}, 400, "it is the current one"),
        ("job/j/revert", {"JobVersion": 7}, 404, "has [0, 1]"),
        ("job/j/revert", {"JobVersion": 0, "EnforcePriorVersion": 0}, 400, "now at version 1"),
        ("job/j/dispatch", {"Payload": "not base64"}, 400, "Payload"),
        ("job/j/periodic/force", None, 400, "not a periodic job"),
    ],
)
async def test_a_mistake_changes_nothing(site, api, canary, path, body, status, cause):
    index = site.state.index
    reply = await api.send("PUT", path.replace("ID", canary), body)
    assert (reply.status, site.state.index) == (status, index) and cause in reply.text


async def test_a_canary_shows_its_health_and_the_old_version_its_stability(site, api, canary):
    await judge(site)
    [alloc] = await api.get(f"deployment/allocations/{canary}")
    assert alloc["DeploymentStatus"].items() >= {"Canary": True, "Healthy": True}.items()
    group = (await api.get(f"deployment/{canary}"))["TaskGroups"]["g"]
    assert (group["PlacedCanaries"], group["HealthyAllocs"]) == ([alloc["ID"]], 1)
    versions = (await api.get("job/j/versions"))["Versions"]
    assert [one["Stable"] for one in versions] == [False, True]


@pytest.mark.parametrize(("is_stable", "reverted"), [(True, 0), (False, None)])
async def test_only_a_stable_version_is_reverted_to(api, canary, is_stable, reverted):
    await api.put("job/j/stable", {"JobVersion": 0, "Stable": is_stable})
    assert (await api.put(f"deployment/fail/{canary}"))["RevertedJobVersion"] == reverted


async def test_a_parent_counts_its_children(site, api):
    await api.put("jobs", {"Job": wire_job(Type="batch", ParameterizedJob={})})
    first, _ = [(await api.put("job/j/dispatch"))["DispatchedJobID"] for _ in range(2)]
    await site.end(first)
    assert (await api.get("job/j/summary"))["Children"] == {"Pending": 0, "Running": 1, "Dead": 1}
