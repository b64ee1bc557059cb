import datetime
import time

import attrs
import pytest
import trio

from corelet.model import CheckRestart, RestartPolicy, UpdateStrategy
from tests.hooks.consul.site import Site, consuls
from tests.hooks.site import check, service, with_port
from tests.runtime.harness import SECOND, task

RESTARTS = RestartPolicy(attempts=5, delay_ns=SECOND)
HEALTHY = {"corelet_register": "healthy"}


@pytest.fixture
def site():
    return Site()


def serving(*checks, **fields):
    return with_port(task("t", restart=RESTARTS), services=(consuls(service(*checks, **fields)),))


async def test_what_matches_is_not_sent_again_and_what_differs_is(site, autojump_clock):
    async with site.agent():
        await site.run(serving(check(), tags=("a",)), seconds=100)
    async with site.agent():
        await site.pass_time(100)
        assert site.consul.count("register") == 1
        [listed] = site.consul.services.values()
        listed["Tags"] = ["edited"]
        await site.pass_time(32)
        assert [one["Tags"] for one in site.consul.services.values()] == [["a"]]
        site.consul.services.clear()
        await site.pass_time(7)
        assert site.listed() == ["web"]


async def test_tags_that_may_be_overridden_survive_a_repair(site, autojump_clock):
    async with site.agent():
        await site.run(serving(tags=("a",), enable_tag_override=True), seconds=1)
        [listed] = site.consul.services.values()
        listed.update(Tags=["edited"], Port=1)
        await site.pass_time(100)
    [listed] = site.consul.services.values()
    assert (listed["Tags"], listed["Port"], site.consul.count("register")) == (["edited"], 2000, 2)


async def test_only_our_own_services_are_removed_even_of_an_allocation_that_was_lost(
    site, autojump_clock
):
    site.consul.services["_nomad-task-other"] = {"Name": "other"}
    site.jwt = "jwt"
    async with site.agent():
        await site.run(serving(), seconds=100)
        assert site.listed() == ["other", "web"] and site.consul.tokens
    site.store.commit()
    site.store.lose("alloc")
    site.desired.clear()
    async with site.agent():
        await site.pass_time(100)
    assert site.listed() == ["other"] and not site.consul.tokens


async def test_a_change_of_provider_in_place_moves_the_service_and_its_check(site, autojump_clock):
    async with site.agent():
        await site.run(ours := with_port(task("t"), services=(service(check()),)), seconds=1)
        site.consul.status = "critical"
        await site.run(theirs := with_port(task("t"), services=(consuls(service(check())),)))
        await site.pass_time(2)
        assert not list(site.catalogue) and site.listed() == ["web"]
        assert site.results.of(theirs)[0][1].status == "failure"
        await site.run(ours, seconds=2)
        assert not site.consul.services and site.results.of(ours)[0][1].status == "success"


@pytest.mark.parametrize(
    ("status", "ignores_warnings", "restarts"),
    [
        ("critical", True, True),
        ("warning", False, True),
        ("warning", True, False),
        (None, False, False),
    ],
)
async def test_check_restart_waits_out_its_grace_and_its_limit(
    site, autojump_clock, status, ignores_warnings, restarts
):
    site.consul.status = status
    policy = CheckRestart(limit=3, grace_ns=15 * SECOND, ignore_warnings=ignores_warnings)
    async with site.agent():
        await site.run(serving(check(check_restart=policy)), seconds=60)
    assert [round(when) for when, _ in site.calls("SIGINT")] == [35] * restarts
    assert "hunter2" not in site.messages("t")


async def test_an_outage_restarts_nothing(site, autojump_clock):
    async with site.agent():
        await site.run(serving(check(check_restart=CheckRestart(limit=1))), seconds=10)
        site.consul.is_up = False
        await site.pass_time(600)
        site.consul.services.clear()
        site.consul.is_up, site.consul.status = True, None
        await site.pass_time(6)
        assert site.listed() == ["web"]
        await site.pass_time(10)
    assert site.calls("SIGINT") == []


@pytest.mark.parametrize(
    ("status", "on_update", "is_healthy"),
    [
        ("passing", "require_healthy", True),
        ("warning", "require_healthy", False),
        ("warning", "ignore_warnings", True),
        ("critical", "ignore_warnings", False),
        ("critical", "ignore", True),
    ],
)
async def test_a_deployment_is_judged_by_consuls_statuses(
    site, autojump_clock, status, on_update, is_healthy
):
    site.consul.status = status
    one = consuls(service(check(on_update=on_update)))
    update = UpdateStrategy(healthy_deadline_ns=30 * SECOND)
    deployed = with_port(task("t"), services=(one,), update=update)
    async with site.agent():
        await site.run(attrs.evolve(deployed, deployment_id="d"), seconds=31)
    assert site.statuses["a"].health.is_healthy == is_healthy


async def test_an_outage_is_one_event_and_its_end_another(site, autojump_clock):
    site.consul.is_up = False
    async with site.agent():
        await site.run(serving(), seconds=600)
        assert site.status() == "running"
        site.consul.is_up = True
        await site.pass_time(6)
    assert site.messages("t").count("Cannot register the service 'web'") == 1
    assert site.messages("t").endswith("Registered the service 'web' with Consul")


async def test_a_token_is_replaced_before_it_expires_and_all_are_logged_out(
    site, autojump_clock, monkeypatch
):
    monkeypatch.setattr(time, "time", lambda: 10**9 + trio.current_time())
    expiry = datetime.datetime.fromtimestamp(10**9 + 120, datetime.UTC)
    site.jwt, site.consul.login_fields = "jwt", {"ExpirationTime": expiry.isoformat()}
    async with site.agent():
        await site.run(serving(), seconds=60)
        site.consul.login_fields = {}
        assert site.consul.writes == ["login", "register"]
        await site.pass_time(59)
        assert site.consul.writes == ["login", "register"] * 2
        await site.stop(seconds=1)
    assert site.consul.writes[4:] == ["deregister", "logout", "logout"]


async def test_a_token_that_was_deleted_is_replaced(site, autojump_clock):
    site.jwt = "jwt"
    async with site.agent():
        await site.run(serving(), seconds=10)
        site.consul.tokens.clear()
        await site.pass_time(320)
    assert site.consul.writes == ["login", "register"] * 2


@pytest.mark.parametrize("provider", ["nomad", "consul"])
@pytest.mark.parametrize("is_tasks", [False, True])
async def test_a_service_waits_for_its_checks_once_for_each_run(
    site, autojump_clock, provider, is_tasks
):
    def version(*checks):
        services = (attrs.evolve(service(*checks), provider=provider),)
        member = task("t", restart=RESTARTS, fields={"services": services * is_tasks})
        return with_port(member, services=services * (not is_tasks), meta=HEALTHY)

    site.is_healthy = False
    async with site.agent():
        await site.run(version(check()), seconds=30)
        assert site.listed() == []
        site.is_healthy = True
        await site.pass_time(0.5)
        assert site.listed() == ["web"]
        site.is_healthy = False
        await site.run(version(check(), check(name="more")), seconds=30)
    async with site.agent():
        await site.pass_time(30)
        assert site.listed() == ["web"] and not site.consul.count("deregister")
        await site.client.runners["a"].restart(frozenset({"t"}))
        await site.pass_time(30)
        assert site.listed() == [] and site.status() == "running"
        site.is_healthy = True
        await site.pass_time(0.5)
        assert site.listed() == ["web"]


@pytest.mark.parametrize("provider", ["nomad", "consul"])
async def test_a_healthy_service_stays_listed_when_an_update_makes_it_wait(
    site, autojump_clock, provider
):
    def version(meta):
        one = attrs.evolve(service(check(), meta=meta), provider=provider)
        return with_port(task("t"), services=(one,))

    async with site.agent():
        await site.run(version({}), seconds=3)
        site.is_healthy = False  # Only its next try would find that.
        await site.run(version(HEALTHY), seconds=1)
        assert site.listed() == ["web"] and not site.consul.count("deregister")


async def test_the_nearest_meta_decides(site, autojump_clock):
    site.is_healthy = False
    eager = service(check(), name="eager", meta={"corelet_register": "always"})
    services = (service(check()), eager, service(name="unchecked"))
    async with site.agent():
        await site.run(with_port(task("t"), services=services, meta=HEALTHY), seconds=30)
        assert site.listed() == ["eager", "unchecked"]
