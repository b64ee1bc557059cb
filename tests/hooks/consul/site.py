"""The hooks for Consul on the runtime's pretend host, with a pretend Consul behind their client."""

import contextlib
import json

import attrs
import trio

from corelet import hooks
from corelet.consul import ConsulSettings
from corelet.hooks.consul import ConsulResources
from corelet.http_client import Reply, UnreachableError
from corelet.registry import Catalogue
from tests.hooks.site import NODE
from tests.runtime.harness import FakeHost


class FakeConsul:
    """Its checks have `status`, or have not run yet if that is None."""

    def __init__(self):
        self.services, self.tokens, self.writes = {}, set(), []
        self.is_up, self.status, self.login_fields = True, "passing", {}

    def count(self, word):
        return self.writes.count(word)

    async def request(self, method, path, *, headers, body, **_):
        await trio.sleep(0.01)
        if not self.is_up:
            raise UnreachableError("cannot reach Consul: connection refused")
        token = headers.get("X-Consul-Token", "")
        if token and token not in self.tokens:
            return Reply(403, {}, b"ACL not found")
        return Reply(200, {}, json.dumps(self._answer(path.split("/")[2:], token, body)).encode())

    def _answer(self, path, token, body):
        match path:
            case ["agent", "services"]:
                return {id_: {**one, "Service": one["Name"]} for id_, one in self.services.items()}
            case ["agent", "checks"]:
                state = {"Status": self.status or "critical", "Output": self.status and "hunter2"}
                return {
                    check["CheckID"]: {"ServiceID": id_, **state}
                    for id_, one in self.services.items()
                    for check in one.get("Checks", ())
                }
            case ["agent", "service", "register"]:
                self.services[body["ID"]] = body
            case ["agent", "service", "deregister", id_]:
                self.services.pop(id_, None)
            case ["acl", "login"]:
                self.writes.append("login")
                self.tokens.add(secret := f"token-{self.count('login')}")
                return {"SecretID": secret, **self.login_fields}
            case ["acl", "logout"]:
                self.tokens.remove(token)
            case _:
                return {}
        self.writes.append(path[2] if path[0] == "agent" else path[1])
        return None


class Site(FakeHost):
    """`is_healthy` answers corelet's own checks. Services have identities if `jwt` is set."""

    def __init__(self):
        super().__init__()
        self.consul, self.is_healthy, self.jwt = FakeConsul(), True, None

    @contextlib.asynccontextmanager
    async def agent(self):
        self.store.commit()
        self.catalogue, self.results = Catalogue(self.store), hooks.CheckResults(self.store)
        resources = ConsulResources(ConsulSettings(), self.store, self, self.results)
        resources.client._http = self.consul
        services = hooks.ServiceRegistrar(
            {"nomad": self.catalogue}, lambda: NODE, self.results, resources.services
        )
        self.early_alloc_hooks = [
            resources.services,
            services,
            hooks.Checks(self.results, lambda: NODE, self.probe, services=services),
            hooks.DeploymentHealth(self.results),
        ]
        self.task_hooks = [services.for_tasks()]
        for saved in (self.catalogue, self.results):
            await saved.restore()
        async with trio.open_nursery() as nursery:
            await resources.start(nursery)
            async with super().agent():
                yield self
                nursery.cancel_scope.cancel()

    async def for_service(self, *_):
        return self.jwt

    async def probe(self, probe):
        return hooks.CheckResult(status="success" if self.is_healthy else "failure")

    def listed(self):
        """The names in either catalogue."""
        names = [one["Name"] for one in self.consul.services.values()]
        return sorted([*names, *(one.name for one in self.catalogue)])


def consuls(service):
    return attrs.evolve(service, provider="consul")
