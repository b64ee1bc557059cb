"""The public keys by which Vault, Consul and others check a workload's identity."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.api._guard import ApiRoute
from corelet.api._http import ApiError, json_response
from corelet.api._rules import PUBLIC
from corelet.identity import KeysUnavailableError


def identity_routes(public_keys: Callable[[], Awaitable[list[dict[str, str]]]]) -> list[BaseRoute]:
    async def jwks(request: Request) -> Response:
        try:
            return json_response({"keys": await public_keys()})
        except KeysUnavailableError as error:
            raise ApiError(503, str(error)) from None

    return [ApiRoute("/.well-known/jwks.json", jwks, needs=PUBLIC)]
