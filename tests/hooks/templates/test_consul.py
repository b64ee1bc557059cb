"""Templates that read a pretend Consul, on the mock clock."""

import base64
import contextlib
import math
import types

import attrs
import pytest
import trio

from corelet.concurrency import Changes
from corelet.consul import ConsulRefusedError, ConsulUnreachableError, Indexed
from corelet.gotemplate import FunctionPolicy
from corelet.hooks.templates import TemplateSettings
from corelet.hooks.templates.consul import ConsulSources, _watches
from tests.hooks.templates.test_templates import SIGNAL, out, templated
from tests.runtime.harness import alloc

WEB = '{{ range service "web" }}{{ .Port }} {{ end }}'
AWAY = ConsulUnreachableError("cannot reach Consul")


class FakeConsul:
    settings = types.SimpleNamespace(token="the agent's")

    def __init__(self):
        self.keys, self.ports, self.index, self.error = {}, {}, 100, None
        self.token, self.denied = "", set()  # The one that every task has.
        self.reads, self.open, self._changes = [], 0, Changes()

    def change(self, **fields):
        self.index += 1
        vars(self).update(fields)
        self._changes.announce()

    async def read(self, path, *, token, params, index=0, wait_s=math.inf):
        self.reads.append((path, token, params, wait_s))
        self.open += 1
        try:
            with trio.move_on_after(wait_s):
                await self._changes.wait_until(lambda: self.error or self.index != index)
        finally:
            self.open -= 1
        if self.error:
            raise self.error
        if token in self.denied:
            raise ConsulRefusedError(403, "ACL not found")
        return Indexed(self._value(path, params), self.index)

    def _value(self, path, params):
        if path == "/v1/catalog/services":
            return dict.fromkeys(self.ports)
        if (name := path.removeprefix("/v1/health/service/")) != path:
            node = {"Node": "n", "Address": "10.0.0.1"}
            usual = {"Service": name, "Tags": None}
            services = (
                {"ID": str(port), "Port": port, **usual} for port in self.ports.get(name, ())
            )
            return [{"Node": node, "Service": one, "Checks": []} for one in services]
        name = path.removeprefix("/v1/kv/")
        numbers = dict.fromkeys(("CreateIndex", "ModifyIndex", "LockIndex", "Flags"), 0)
        return [
            {"Key": key, "Value": base64.b64encode(text.encode()).decode(), **numbers}
            for key, text in sorted(self.keys.items())
            if key == name or ("recurse" in params and key.startswith(name))
        ] or None


@pytest.fixture
def consul():
    return FakeConsul()


@pytest.fixture
def agent(offline, consul):
    @contextlib.asynccontextmanager
    async def agent(**settings):
        sources = ConsulSources(consul, lambda *_: consul.token, TemplateSettings(**settings))
        offline.policy, offline.more_alloc_hooks = FunctionPolicy(has_consul=True), [sources]
        offline.more_sources = {"consul": sources.data_source_of}
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sources.serve)
            async with offline.agent():
                yield offline
            nursery.cancel_scope.cancel()

    return agent


async def test_a_task_waits_for_its_key_and_keeps_it_when_it_is_deleted(
    agent, consul, autojump_clock
):
    async with agent() as site:
        await site.run(alloc(templated('{{ key "a" }} {{ keyOrDefault "b" "-" }}')), seconds=1000)
        assert (site.messages("t").count("Missing: kv.block(a)"), site.calls("start")) == (1, [])
        consul.change(keys={"a": "one"})
        await site.pass_time(1)
        assert out(site).read_text() == "one -"
        consul.change(keys={"b": "two"})
        await site.pass_time(20)
        assert (out(site).read_text(), len(site.calls("start"))) == ("one two", 2)


async def test_200_tasks_share_one_read_which_ends_with_the_last(agent, consul, autojump_clock):
    async with agent() as site:
        sources = site.more_alloc_hooks[0]
        tasks = [sources.data_source_of(alloc(id=str(n)), "t") for n in range(200)]
        for source in tasks:
            with contextlib.suppress(Exception):
                source.answer(("consul_service", "web"))
        await site.pass_time(1)
        assert {source.answer(("consul_service", "web")).json for source in tasks} == {"[]"}
        assert (consul.open, len(consul.reads)) == (1, 2)
        for source in tasks:
            assert consul.open == 1
            source.keep_only(set())
            await site.pass_time(0.01)
        assert consul.open == 0


async def test_a_task_with_another_token_gets_nothing_from_a_shared_read(
    agent, consul, autojump_clock
):
    consul.keys, consul.token, consul.denied = {"a": "hunter2"}, "good", {"bad"}
    async with agent() as site:
        source = site.more_alloc_hooks[0].data_source_of(alloc(id="other"), "t")
        with contextlib.suppress(Exception):
            source.answer(("consul_key", "a"))
        await site.pass_time(1)
        assert source.answer(("consul_key", "a")).json == '"hunter2"'
        consul.token = "bad"
        await site.run(alloc(templated('{{ key "a" }}')), seconds=200)
        assert (site.status(), out(site).exists()) == ("pending", False)
        await site.pass_time(200)
        assert site.status() == "failed"
        assert "403: ACL not found. It was refused 13 times." in site.messages("t")


async def test_many_services_take_three_renderings_and_few_connections(
    agent, consul, autojump_clock
):
    consul.ports = {f"s{number:03}": [number] for number in range(200)}
    every = "{{ range services }}{{ range service .Name }}{{ .Port }} {{ end }}{{ end }}"
    async with agent() as site:
        await site.run(alloc(templated(every, **SIGNAL)), seconds=1)
        assert (len(out(site).read_text().split()), site.renders) == (200, 3)
        assert consul.open == _watches.MAX_BLOCKING
        consul.change(ports={name: [1, 2] for name in consul.ports})
        await site.pass_time(6)
        assert out(site).read_text() == "1 2 " * 200
        await site.stop(seconds=10)
        assert consul.open == 0


async def test_an_outage_fails_no_task_and_is_told_once(agent, consul, autojump_clock):
    consul.ports, consul.error = {"web": [1]}, AWAY
    async with agent() as site:
        await site.run(alloc(templated(WEB)), seconds=3000)
        assert site.messages("t").count("Missing: health.service(web): cannot reach Consul") == 1
        consul.change(error=None)
        await site.pass_time(61)
        consul.change(error=AWAY)
        await site.pass_time(3000)
        assert site.messages("t").count("cannot follow Consul: cannot reach Consul") == 1
        assert (out(site).read_text(), len(site.calls("start"))) == ("1 ", 1)


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("returns", [False, True])
async def test_what_a_new_consul_lacks_is_believed_only_after_a_minute(
    agent, consul, is_restarted, returns, autojump_clock
):
    consul.ports = {"web": [1, 2]}
    async with contextlib.AsyncExitStack() as stack:
        site = await stack.enter_async_context(agent())
        await site.run(alloc(templated(WEB, **SIGNAL)), seconds=100)
        consul.change(error=AWAY)
        await site.pass_time(1)
        if is_restarted:
            await stack.aclose()
        consul.change(error=None, ports={}, index=5)
        if is_restarted:
            await stack.enter_async_context(agent())
        await site.pass_time(30)
        consul.change(ports={"web": [1]})
        await site.pass_time(20)
        assert (out(site).read_text(), site.calls("SIGHUP")) == ("1 2 ", [])
        if returns:
            consul.change(ports={"web": [1, 2]})
        await site.pass_time(20)
        assert out(site).read_text() == ("1 2 " if returns else "1 ")
        assert len(site.calls("SIGHUP")) == (not returns)


async def test_a_new_agent_restarts_nothing_and_follows_a_service_that_shrinks(
    agent, consul, autojump_clock
):
    consul.ports = {"web": [1, 2]}
    async with agent() as site:
        await site.run(alloc(templated(WEB)), seconds=1)
    consul.change()
    async with agent() as site:
        await site.pass_time(10)
        assert (site.renders, len(site.calls("start"))) == (2, 1)
        consul.change(ports={"web": [2]})
        await site.pass_time(1)
        assert out(site).read_text() == "2 "


async def test_a_new_token_is_taken_up_and_a_running_task_outlasts_refusals(
    agent, consul, autojump_clock
):
    consul.keys, consul.token = {"a": "one"}, "old"
    async with agent() as site:
        await site.run(alloc(templated('{{ key "a" }}', **SIGNAL)), seconds=1)
        consul.change(denied={"old"}, keys={"a": "two"})
        await site.pass_time(1000)
        assert (out(site).read_text(), site.status()) == ("one", "running")
        consul.token = "new"
        await site.pass_time(61)
        assert (out(site).read_text(), consul.open) == ("two", 1)


async def test_an_update_in_place_renders_nothing_and_goes_on_following(
    agent, consul, autojump_clock
):
    consul.keys = {"a": "one"}
    async with agent() as site:
        await site.run(first := alloc(templated('{{ key "a" }}', **SIGNAL)), seconds=1)
        await site.run(attrs.evolve(first, job=attrs.evolve(first.job, priority=70)), seconds=9)
        consul.change(keys={"a": "two"})
        await site.pass_time(1)
        assert (out(site).read_text(), site.renders, len(site.calls("start"))) == ("two", 3, 1)


async def test_a_safe_list_waits_and_is_never_emptied(agent, consul, autojump_clock):
    async with agent() as site:
        await site.run(alloc(templated('{{ range safeLs "d/" }}{{ .Key }}{{ end }}')), seconds=9)
        assert "Missing: kv.list(d/)" in site.messages("t")
        for keys in ({"d/a": "", "d/b/c": ""}, {}):
            consul.change(keys=keys)
            await site.pass_time(100)
            assert (out(site).read_text(), len(site.calls("start"))) == ("a", 1)


async def test_an_event_shows_no_name_that_is_made_from_a_key(agent, consul, autojump_clock):
    consul.keys = {"a": "hunter2"}
    async with agent() as site:
        await site.run(alloc(templated('{{ key (key "a") }}')), seconds=9)
        assert "whose name is made from" in site.messages("t")
        assert "hunter2" not in repr(site.state("t"))


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({}, ("", {"stale": ""}, 300)),
        ({"max_stale_s": 0, "block_query_wait_s": 7}, ("", {}, 7)),
        (
            {"max_stale_s": 2, "lends_consul_token": True},
            ("the agent's", {"max_stale": "2000ms"}, 300),
        ),
    ],
)
async def test_the_agents_settings_reach_the_reads(agent, consul, settings, last, autojump_clock):
    async with agent(**settings) as site:
        await site.run(alloc(templated('{{ keyExists "a" }}')), seconds=100)
        assert consul.reads[-1] == ("/v1/kv/a", *last)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ('key "../acl/tokens"', 'cannot have "." or ".."'),
        ('key "a?token=x"', 'only these may follow a "?"'),
        ('service "a/b"', 'write service "[TAG.]NAME'),
        ('service "web" "fine"', "only these statuses"),
        ('node ".."', "write node"),
        ("datacenters true", "write datacenters alone"),
    ],
)
async def test_a_bad_query_fails_the_task_and_is_not_sent(
    agent, consul, call, words, autojump_clock
):
    async with agent() as site:
        await site.run(alloc(templated(f"{{{{ {call} }}}}")), seconds=1)
        assert (site.status(), consul.reads) == ("failed", [])
        assert words in site.messages("t")
