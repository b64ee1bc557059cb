import itertools
import types

import pytest
import trio

from corelet.cluster._hooks import StopWhenDisconnected, WaitForInitialSync
from corelet.cluster.rpc import RpcError, TransportError
from corelet.hooks import AllocSetup, Identities, NoAnswerYetError, TaskSetup
from corelet.hooks.templates._inputs import TemplateInputs, digest_of, has_changed
from corelet.model import AllocHealth, Problem, Registration
from corelet.runtime import DiskUsage
from tests.cluster.scripted import SECOND, id_of, wire_alloc

LIST, FETCH, REPORT = "Node.GetClientAllocs", "Alloc.GetAllocs", "Node.UpdateAlloc"


def statuses(site, name):
    return [one["ClientStatus"] for one in site.servers.reports(name)]


def messages(site, name):
    events = site.servers.reports(name)[-1]["TaskStates"]["t"]["Events"]
    return " ".join(event["DisplayMessage"] for event in events)


@pytest.mark.parametrize(
    "reply",
    [
        {"Allocs": None, "Index": 11},
        {"Allocs": None, "Index": 3},
        {},
        TransportError("the connection was lost"),
        RpcError(LIST, "rpc error: node not found"),
        RpcError(LIST, "msgpack decode error"),
    ],
    ids=str,
)
async def test_a_stale_or_failed_reply_stops_nothing(site, autojump_clock, reply):
    async with site.agent():
        await site.place(wire_alloc("a"))
        site.servers.script[LIST] = [reply]
        site.servers.wake()
        await trio.sleep(30)
        assert not site.servers.script[LIST]
        assert site.alloc("a").desired_status == "run"
        assert site.ever_desired == [id_of("a")]


async def test_only_the_leader_is_believed_after_a_start_a_reconnect_or_a_fall_of_the_index(
    site, autojump_clock
):
    def asked_the_leader():
        return sum(not call["AllowStale"] for call in site.servers.made(LIST))

    async with site.agent():
        await site.place(wire_alloc("a"))
        assert asked_the_leader() == 1
        await site.cut_off(30)
        assert asked_the_leader() == 2
        site.servers.allocs, site.servers.index = {}, 5
        await trio.sleep(310)
        assert asked_the_leader() == 3
        assert site.desired == {}


@pytest.mark.parametrize("found", [None, [wire_alloc("b", AllocModifyIndex=2)]])
async def test_a_list_counts_only_once_all_of_it_is_fetched(site, autojump_clock, found):
    async with site.agent():
        await site.place(wire_alloc("a"))
        site.servers.script[FETCH] = [{"Allocs": found}] * 3
        site.servers.allocs.clear()
        await site.place(wire_alloc("b"))
        assert list(site.desired) == [id_of("a")]
        await trio.sleep(10)
        assert list(site.desired) == [id_of("b")]


async def test_a_new_agent_has_its_allocations_with_no_server(site, autojump_clock):
    async with site.agent():
        await site.place(wire_alloc("a"))
    site.servers.is_up = False
    async with site.agent():
        await trio.sleep(3600)
        assert site.alloc("a").desired_status == "run"
        assert site.plane.saved(id_of("a")).tokens == {"t": "token-of-a"}


@pytest.mark.parametrize(
    ("fields", "reported"),
    [
        ({"DesiredStatus": "stop"}, ["complete"]),
        ({"DesiredStatus": "evict", "ClientStatus": "unknown"}, ["complete"]),
        *(({"ClientStatus": one}, []) for one in ("complete", "failed", "lost")),
    ],
)
async def test_what_arrives_finished_never_starts(site, autojump_clock, fields, reported):
    async with site.agent():
        await site.place(wire_alloc("a", **fields))
        await site.change("a", DesiredStatus="run", ClientStatus="pending")
    assert site.ever_desired == []
    assert statuses(site, "a") == reported


async def test_an_update_in_place_keeps_what_was_granted_and_a_stop_is_for_good(
    site, autojump_clock
):
    async with site.agent():
        await site.place(wire_alloc("a", cores=(5, 6)))
        before = site.alloc("a")
        await site.place(wire_alloc("a", cores=(0, 1), version=2))
        assert site.alloc("a") == before
        await site.place(wire_alloc("a", cores=(0, 1), version=3, task={"KillTimeout": SECOND}))
        assert site.alloc("a").group.tasks[0].kill_timeout_ns == SECOND
        await site.change(
            "a", DesiredStatus="stop", Job=None, DesiredTransition={"NoShutdownDelay": True}
        )
        assert (site.alloc("a").desired_status, site.alloc("a").skip_shutdown_delay) == (
            "stop",
            True,
        )
        await site.place(wire_alloc("a", cores=(0, 1), version=4))
        assert site.alloc("a").desired_status == "stop"


async def test_an_update_that_is_refused_fails_the_deployment_and_not_the_task(
    site, autojump_clock
):
    async with site.agent():
        await site.place(wire_alloc("a"))
        before = site.alloc("a")
        await site.tell("a", "running")
        await site.place(wire_alloc("a", version=2, task={"Novel": 1}, DeploymentID="d"))
        assert site.alloc("a") == before
    assert site.servers.reports("a")[-1]["DeploymentStatus"]["Healthy"] is False
    assert statuses(site, "a")[-1] == "running"
    assert "Novel" in messages(site, "a")


async def test_an_unreadable_allocation_fails_alone(site, autojump_clock):
    async with site.agent():
        await site.place(
            wire_alloc("bad", job="x", task={"Env": 3}, DeploymentID="d"), wire_alloc("a")
        )
    assert site.ever_desired == [id_of("a")]
    assert statuses(site, "bad") == ["failed"]
    assert "cannot read 'Env': write an object" in messages(site, "bad")
    assert site.servers.reports("bad")[0]["DeploymentStatus"]["Healthy"] is False


@pytest.mark.parametrize("by", ["validation", "the ledger"])
async def test_refusals_of_one_slot_reach_the_servers_ever_more_slowly(site, autojump_clock, by):
    site.problems = [Problem((), "cannot do that")] if by == "validation" else []
    waits = []
    async with site.agent():
        for name in "abcdefgh":
            began = trio.current_time()
            await site.place(wire_alloc(name))
            if not site.problems:
                await site.tell(name, "failed", has_started=False)
            while statuses(site, name)[-1] != "failed":
                await trio.sleep(10)
            waits.append((trio.current_time() - began) // 10 * 10)
        assert waits == [0, 10, 20, 40, 80, 160, 300, 300]

        site.problems = [Problem((), "cannot do that")]
        await site.place(wire_alloc("other slot", slot=1, job="k"), wire_alloc("edited", version=2))
        assert statuses(site, "other slot") == statuses(site, "edited") == ["failed"]
        await site.place(wire_alloc("again", version=2))
        assert statuses(site, "again") == ["pending"]
        await site.change("again", DesiredStatus="stop")
        assert statuses(site, "again")[-1] == "failed"


async def test_statuses_go_in_batches_and_again_after_a_reconnect(site, autojump_clock):
    async with site.agent():
        await site.place(*(wire_alloc(str(n), slot=n) for n in range(30)))
        assert [len(call["Alloc"]) for call in site.servers.made(REPORT)] == [30]
        assert len({id(one.job) for one in site.desired.values()}) == 1
        await site.tell("0", "complete")
        site.servers.calls.clear()
        await site.cut_off(60)
    order = [call for call in site.servers.calls if call["method"] in (REPORT, "Node.UpdateStatus")]
    assert [len(call.get("Alloc", ())) for call in order[:3]] == [0, 29, 0]
    assert order[2]["at"] - order[0]["at"] < 1


async def test_a_status_is_sent_until_it_is_taken(site, autojump_clock):
    async with site.agent():
        await site.place(wire_alloc("a"))
        busy = RpcError(REPORT, "node n is not allowed to update allocs while in status down")
        # These take pauses of 1.75 to 3.5 s.
        site.servers.script[REPORT] = [TransportError("lost"), busy, busy]
        await site.tell("a", "complete")
        assert not await site.cluster.collect(id_of("a"))
        await trio.sleep(5)
        assert statuses(site, "a")[-1] == "complete"
        assert await site.cluster.collect(id_of("a"))


async def test_health_never_passes_for_that_in_a_later_deployment(site, autojump_clock):
    async with site.agent():
        await site.place(wire_alloc("a", DeploymentID="first"))
        await site.tell("a", "running", health=AllocHealth("first", True, 1))
        await site.cut_off(30)
        await site.change("a", DeploymentID="second")
    verdicts = [one.get("DeploymentStatus") for one in site.servers.reports("a")]
    assert [verdict and verdict["Healthy"] for verdict in verdicts] == [None, True, None, None]


async def test_a_new_allocation_waits_for_ports_and_predecessors_but_not_for_a_canarys_namesake(
    site, autojump_clock
):
    async with site.agent():
        await site.place(wire_alloc("old", port=80), wire_alloc("stays", slot=1))
        await site.tell("old", "running")
        await site.place(
            wire_alloc("old", DesiredStatus="stop"),
            wire_alloc("same port", job="k", port=80),
            wire_alloc("same name"),
            wire_alloc("canary", slot=1),
        )
        for name in ("same port", "same name"):
            assert list(site.plane.blockers(id_of(name))) == [id_of("old")]
        assert site.plane.blockers(id_of("canary")) == {}

        del site.servers.allocs[id_of("old")]
        await site.place()
        assert site.alloc("old") is None
        assert site.plane.blockers(id_of("same port"))
        await site.tell("old", "complete")
        assert site.plane.blockers(id_of("same port")) == {}


async def test_the_oldest_are_collected_and_never_start_again(site, autojump_clock):
    async with site.agent(gc_max_allocs=1):
        await site.place(*(wire_alloc(name, slot=n) for n, name in enumerate("abc")))
        for name in "bac":
            await site.tell(name, "complete")
        assert list(site.desired) == [id_of("c")]
    async with site.agent():
        await site.change("a")  # These servers still say that it is pending.
        assert len(site.ever_desired) == 3
        site.servers.allocs.clear()
        await site.place()
    site.store.commit()
    assert {kind for kind, _ in site.store.durable} == {"cluster-membership"}


async def test_a_full_disk_spares_a_sticky_disk_that_is_about_to_be_taken_over(
    site, autojump_clock
):
    sticky = {"EphemeralDisk": {"Sticky": True, "SizeMB": 300}}
    async with site.agent(disk_usage=lambda: DiskUsage(space_percent=99)):
        await site.place(wire_alloc("old"), wire_alloc("other", slot=1))
        await site.place(
            wire_alloc("new", version=2, group=sticky, PreviousAllocation=id_of("old"))
        )
        for name in ("old", "other"):
            await site.tell(name, "complete")
        await trio.sleep(70)
        assert site.desired.keys() == {id_of("old"), id_of("new")}
        await site.tell("new", "running")
        await trio.sleep(70)
        assert site.desired.keys() == {id_of("new")}


@pytest.mark.parametrize(
    "group",
    [{"Disconnect": {"StopOnClientAfter": 2 * SECOND}}, {"StopAfterClientDisconnect": 2 * SECOND}],
)
async def test_stop_on_client_after_counts_from_a_missed_heartbeat_and_is_a_failure(
    site, autojump_clock, group
):
    async with site.agent(), trio.open_nursery() as nursery:
        await site.place(wire_alloc("a", group=group))
        setup = types.SimpleNamespace(alloc=site.alloc("a"))
        control = types.SimpleNamespace(setup=setup, wait_changed=trio.sleep_forever)
        nursery.start_soon(
            StopWhenDisconnected(site.plane, site.cluster.membership).run_in_background, control
        )
        await trio.sleep(100)
        site.servers.is_up = False
        await trio.sleep(6)
        assert site.alloc("a").desired_status == "run"
        await trio.sleep(7)
        assert site.alloc("a").desired_status == "stop"
        await site.tell("a", "complete")
        await site.cut_off(1)
    assert statuses(site, "a")[-1] == "failed"
    assert "stop_on_client_after" in messages(site, "a")


@pytest.mark.parametrize(
    ("is_up", "desired", "waits_s"), [(True, "run", 0), (False, "run", 9), (True, "stop", 100)]
)
async def test_a_new_agent_waits_for_the_initial_sync_before_it_restarts_a_task(
    site, autojump_clock, is_up, desired, waits_s
):
    async with site.agent():
        await site.place(wire_alloc("a"))
    alloc, site.servers.is_up = site.alloc("a"), is_up
    site.servers.change("a", DesiredStatus=desired)
    site.servers.script[LIST] = [TransportError("not yet")] * 3
    async with site.agent():
        parent = types.SimpleNamespace(alloc=alloc)
        setup, began = (
            types.SimpleNamespace(parent=parent, task=alloc.group.tasks[0]),
            trio.current_time(),
        )
        with trio.move_on_after(100):
            await WaitForInitialSync(site.plane).prestart(setup)
        assert trio.current_time() - began == pytest.approx(waits_s, abs=3)


async def test_each_disconnection_gives_one_event(site, autojump_clock):
    async with site.agent():
        await site.place(wire_alloc("a"))
        for _ in range(2):
            await site.change("a", AllocStates=[{"Value": "unknown"}, {"Value": "running"}])
    assert messages(site, "a") == "Client reconnected"


async def test_services_are_sent_again_after_a_reconnect_and_deleted_by_a_later_agent(
    site, autojump_clock
):
    names = {"namespace": "default", "node_id": "n", "datacenter": "d", "job_id": "j"}
    web, db = (Registration(id=one, name=one, alloc_id="a", **names) for one in ("web", "db"))
    async with site.agent():
        site.cluster.services.publish("a", "t", [web, db])
        await trio.sleep(1)
        site.servers.services.clear()
        await site.cut_off(30)
        assert site.servers.services.keys() == {"web", "db"}
        site.servers.is_up = False
        site.cluster.services.publish("a", "t", [web])
    site.servers.is_up = True
    async with site.agent():
        assert site.servers.services.keys() == {"web"}
        site.servers.services.clear()
        site.cluster.services.publish("a", "t", [])
        await trio.sleep(60)
    assert len(site.servers.made("ServiceRegistration.DeleteByID")) == 2


async def test_a_variable_is_read_as_the_task_and_survives_every_failure(site, autojump_clock):
    site.servers.variables["p"] = {"word": "old"}
    async with site.agent():
        await site.place(wire_alloc("a"))
        source = site.cluster.lookups.data_source_of(site.alloc("a"), "t")
        with pytest.raises(NoAnswerYetError):
            source.variable("default", "p")
        await trio.sleep(1)
        assert {call["token"] for call in site.servers.made("Variables.Read")} == {"token-of-a"}

        site.servers.script["Variables.Read"] = [
            RpcError("", "Permission denied"),
            TransportError(),
        ] * 3
        site.servers.variables["p"] = {"word": "new"}
        await site.place()
        assert source.variable("default", "p").items == {"word": "old"}
        await trio.sleep(60)
        assert source.variable("default", "p").items == {"word": "new"}


async def test_what_a_template_read_stands_until_a_new_agent_has_another_answer(
    site, autojump_clock
):
    def present_digest():
        source = site.cluster.lookups.data_source_of(site.alloc("a"), "t")
        inputs = TemplateInputs(alloc=site.alloc("a"), env={}, sources={"variables": source})
        return digest_of(inputs.outcome(query))

    query, site.servers.variables["p"] = ("variable", "p"), {"word": "old"}
    async with site.agent():
        await site.place(wire_alloc("a"))
        unanswered = present_digest()
        await trio.sleep(1)
        assert has_changed(present_digest(), unanswered)
        read = present_digest()
    site.servers.is_up, site.servers.variables["p"] = False, {"word": "new"}
    async with site.agent():
        assert not has_changed(present_digest(), read)
        await trio.sleep(60)
        assert not has_changed(present_digest(), read)
        await site.cut_off(30)
        assert has_changed(present_digest(), read)


async def test_a_task_starts_with_its_saved_identity_when_no_server_can_renew_it(
    site, autojump_clock, tmp_path
):
    async def environment():
        parent = AllocSetup(alloc=site.alloc("a"), directory=tmp_path, emit=print)
        rest = {"node": site.node, "capabilities": None, "is_first_run": True, "emit": print}
        setup = TaskSetup(parent=parent, task=parent.alloc.group.tasks[0], **rest)
        return (await identities.prestart(setup)).env

    async def restored():
        await site.store.flush()
        await (hook := Identities(site.cluster.signer, site.store)).restore()
        return hook

    task = {
        "Identity": {"Env": True},
        "Identities": [{"Name": "x", "Env": True, "TTL": 60 * SECOND}],
    }
    async with site.agent():
        identities = await restored()
        await site.place(wire_alloc("a", task=task))
        await site.place()
        assert await environment() == {"NOMAD_TOKEN": "token-of-a", "NOMAD_TOKEN_x": "jwt-1"}
        await trio.sleep(25)
        assert (await environment())["NOMAD_TOKEN_x"] == "jwt-1"
        await trio.sleep(10)
        assert (await environment())["NOMAD_TOKEN_x"] == "jwt-2"
    site.servers.is_up = False
    async with site.agent():
        identities = await restored()
        await trio.sleep(100)
        assert await environment() == {"NOMAD_TOKEN": "token-of-a", "NOMAD_TOKEN_x": "jwt-2"}


async def test_an_idle_node_never_stops_listening_for_allocations(site, autojump_clock):
    async with site.agent():
        await trio.sleep(3600)
    answered_at = [call["at"] for call in site.servers.made(LIST)]
    assert {round(end - start) for start, end in itertools.pairwise(answered_at)} == {300}
