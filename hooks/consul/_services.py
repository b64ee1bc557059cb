"""The provider "consul": registers allocations' services, and follows their checks."""

import functools
from collections.abc import Awaitable, Callable, Sequence

import trio

from corelet.consul import ConsulClient, ConsulError
from corelet.hooks._interface import AllocControl, AllocHook, AllocSetup
from corelet.hooks.consul._catalogue import ConsulCatalogue, Offer
from corelet.hooks.consul._describe import describe
from corelet.hooks.consul._follow import Follower
from corelet.hooks.consul._monitor import Monitor
from corelet.hooks.consul._tokens import Tokens
from corelet.hooks.services._check_results import CheckResults, DeclaredCheck
from corelet.hooks.services._instances import ServiceInstance
from corelet.hooks.services._registration import ServiceRegistrar
from corelet.hooks.services._registration_checks import check_registrations
from corelet.hooks.services._scripts import ScriptResult
from corelet.identity import IdentitySource
from corelet.model import EventType

CLEAN_UP_S = 2.0  # How long an allocation's end waits for Consul. The rest is done later.
_SIGNING_S = 10.0


class ConsulServices(AllocHook):
    """The registrar's `ConsulProvider`. As a hook, it clears an allocation out of Consul."""

    comes_before = (ServiceRegistrar,)  # So that its `postrun` follows the last withdrawal.

    def __init__(
        self,
        client: ConsulClient,
        catalogue: ConsulCatalogue,
        monitor: Monitor,
        tokens: Tokens,
        identities: IdentitySource,
        results: CheckResults,
    ) -> None:
        self._client, self._catalogue, self._monitor = client, catalogue, monitor
        self._tokens, self._identities, self._results = tokens, identities, results
        # By allocation, task and `DeclaredCheck.id`: Consul's ids of the service and the check.
        self._ids: dict[str, dict[str, dict[str, tuple[str, str]]]] = {}

    def publish(self, alloc_id: str, task: str, services: Sequence[ServiceInstance]) -> None:
        check_registrations([one.registration for one in services])
        offers, ids = list[Offer](), dict[str, tuple[str, str]]()
        for one in services:
            service, check_ids = describe(one)
            ids |= {declared: (service.id, id_) for declared, id_ in check_ids.items()}
            report = functools.partial(_report, one)
            offers.append(Offer(service, report, functools.partial(self._log_in, one)))
        self._catalogue.publish(alloc_id, task, offers)
        if ids or alloc_id in self._ids:
            self._ids.setdefault(alloc_id, {})[task] = ids

    async def follow(
        self,
        declared: DeclaredCheck,
        control: AllocControl,
        run_script: Callable[[], Awaitable[ScriptResult]],
    ) -> None:
        alloc_id, owner = control.setup.alloc.id, declared.owner.name if declared.owner else ""

        def ids() -> tuple[str, str]:
            return self._ids.get(alloc_id, {}).get(owner, {}).get(declared.id, ("", ""))

        async def send(result: ScriptResult) -> None:
            service_id, check_id = ids()
            if check_id:
                await self._client.call(
                    "PUT",
                    f"/v1/agent/check/update/{check_id}",
                    token=self._catalogue.token_of(service_id),
                    body={"Status": result.status, "Output": result.output},
                )

        with self._monitor.watch(lambda: ids()[1]) as watch:
            follower = Follower(declared, control, self._results, watch)
            async with trio.open_nursery() as nursery:
                if declared.check.type == "script":
                    nursery.start_soon(follower.run_scripts, run_script, send)
                await follower.follow()

    async def postrun(self, setup: AllocSetup) -> None:
        alloc_id = setup.alloc.id
        self._ids.pop(alloc_id, None)
        self._catalogue.withdraw_all(alloc_id)
        deadline = trio.current_time() + (0 if self._monitor.trouble else CLEAN_UP_S)
        with trio.move_on_at(deadline):
            await self._catalogue.wait_withdrawn(alloc_id)
        self._tokens.end(alloc_id)
        with trio.move_on_at(deadline):
            await self._tokens.wait_logged_out(alloc_id)

    async def destroy(self, setup: AllocSetup) -> None:
        self._tokens.end(setup.alloc.id)  # A login may have been under way at its end.

    async def reap(self, live_alloc_ids: frozenset[str]) -> None:
        for alloc_id in (self._catalogue.alloc_ids() | self._tokens.alloc_ids()) - live_alloc_ids:
            self._catalogue.withdraw_all(alloc_id)
            self._tokens.end(alloc_id)

    async def _log_in(self, one: ServiceInstance) -> str:
        alloc, listed, settings = one.setup.alloc, one.registration, self._client.settings
        with trio.move_on_after(_SIGNING_S) as signing:
            jwt = await self._identities.for_service(
                alloc, one.task, one.service, listed.name, settings.service_identity
            )
        if signing.cancelled_caught:
            raise ConsulError("no server is in reach to sign its identity")
        if jwt is None:
            return ""
        method, by = settings.service_auth_method, f"nomad_service_{listed.name}"
        try:
            return await self._tokens.log_in(alloc.id, listed.id, jwt, method=method, by=by)
        except ConsulError as error:
            raise ConsulError(f"cannot log in by the method {method!r}: {error}") from None


def _report(one: ServiceInstance, message: str) -> None:
    (one.running.control.emit if one.running else one.setup.emit)(EventType.HOOK_MESSAGE, message)
