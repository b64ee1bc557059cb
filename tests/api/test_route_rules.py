"""Walks every route through the real gate, with a token for each capability and with none."""

import importlib
import inspect
import pkgutil
import re
from types import SimpleNamespace

import pytest
import trio
from starlette import routing
from starlette.responses import Response

from corelet import api
from corelet.acl import HostAcl, NewToken, TaskScope
from corelet.api import ApiSettings, HostTokens
from corelet.api._access import Access
from corelet.api._gate import Gate
from corelet.api.server._routing import READ, Endpoint
from tests.api.route_rules import GRANTS, expected
from tests.scheduler.harness import Site

REACHED = 299


def all_routes(**given):
    """Calls each function named `..._routes` in the API, with None for what is not given."""
    for module in pkgutil.walk_packages(api.__path__, "corelet.api."):
        for name, make in vars(importlib.import_module(module.name)).items():
            is_its_own = inspect.isfunction(make) and make.__module__ == module.name
            if is_its_own and re.fullmatch("[a-z][a-z_]*_routes", name):
                wanted = inspect.signature(make).parameters.values()
                arguments = {
                    one.name: given.get(one.name) for one in wanted if one.default is one.empty
                }
                # A joined node's last route passes everything else to the servers, which decide.
                yield from (one for one in make(**arguments) if not isinstance(one, routing.Mount))


def only_answers(_endpoint):
    return Response(status_code=REACHED)


async def status_of(gate, method, path, token):
    statuses, is_http = [], method != "WEBSOCKET"
    unread = [{"type": "http.request", "body": b"", "more_body": False}]

    async def receive():
        return unread.pop() if unread else await trio.sleep_forever()

    async def send(message):
        statuses.append(message.get("status"))

    connection = SimpleNamespace(is_unix=False, is_task_api=False, admit=list, end=list)
    scope = {
        **({"type": "http", "method": method} if is_http else {"type": "websocket"}),
        "http_version": "1.1",
        "scheme": "http",
        "server": ("127.0.0.1", 1),
        "path": path,
        "raw_path": path.encode(),
        "query_string": b"",
        "headers": [(b"host", b"localhost"), (b"x-nomad-token", token.encode())],
        "state": {"connection": connection},
    }
    await gate(scope, receive, send)
    return statuses[0]


async def test_each_route_lets_through_just_the_tokens_of_its_row(monkeypatch):
    monkeypatch.setattr(routing, "request_response", only_answers)
    monkeypatch.setattr(routing, "websocket_session", only_answers)
    monkeypatch.setattr("corelet.api._gate.log", SimpleNamespace(debug=lambda *_, **__: None))

    async def holder_of(token):
        return TaskScope("default", "j", "g", "t") if token == "workload" else None

    async with Site().running() as site:
        await site.run()
        acl, (alloc,) = HostAcl(site.store), site.desired.values()
        secrets = {"none": "", "unknown": "unknown", "workload": "workload"}
        _, secrets["management"] = await acl.bootstrap()
        for grant, rules in GRANTS.items():
            await acl.put_policy(grant, "", rules, None)
            _, secrets[grant] = await acl.create_token(NewToken(policies=(grant,)))
        operations = SimpleNamespace(allocation=lambda _: alloc)
        routes = list(all_routes(scheduler=site.scheduler, operations=operations, acl=acl, own=[]))
        tokens = HostTokens(acl, SimpleNamespace(holder_of=holder_of))
        access = Access(ApiSettings(token="the operator's", tokens=tokens), None)
        ids = {"alloc": alloc.id, "eval": min(site.state.evals), "deployment": alloc.deployment_id}

        found = {}
        for route in routes:
            name = re.sub(r"\{(\w+).*?\}", r":\1", route.path).removeprefix("/v1/")
            path = re.sub(r"\{.*?\}", ids.get(route.needs.subject, "default"), route.path)
            gate = Gate([route], access)
            for method in {*getattr(route, "methods", ["WEBSOCKET"])} - {"HEAD", "POST"}:
                statuses = {
                    who: await status_of(gate, method, path, secrets[who]) for who in secrets
                }
                assert {*statuses.values()} <= {REACHED, 403}, (method, path)
                let_in = {who for who, status in statuses.items() if status == REACHED}
                assert found.setdefault((method, re.sub("^/ui.*", "/ui", name)), let_in) == let_in
    table = expected()
    assert sorted(found.keys() ^ table.keys()) == [], "route_rules.py must have each route"
    assert {key: found[key] ^ table[key] for key in found if found[key] != table[key]} == {}


def test_a_route_with_no_rule_cannot_be_added():
    with pytest.raises(TypeError, match="has no rule"):
        Gate([routing.Route("/v1/new", only_answers)], Access(ApiSettings(), None))
    with pytest.raises(TypeError, match="needs"):
        Endpoint("/new", READ, only_answers)
