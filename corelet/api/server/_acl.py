"""Routes for a lone host's ACL policies, roles and tokens."""

import datetime
import functools
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.acl import ANONYMOUS, HostAcl, JobBinding, NewToken, Policy, Role, Token
from corelet.api._access import given_token
from corelet.api._http import ApiError, denied, flag, json_response
from corelet.api._rules import ANY_CALLER, MANAGEMENT, Rule
from corelet.api.server._listing import LISTING, page
from corelet.api.server._routing import DELETE, READ, WRITE, ApiCall, Endpoint
from corelet.api.server._wire.common import Wire, timestamp
from corelet.durations import format_duration, parse_duration
from corelet.errors import NotFoundError
from corelet.model import quote
from corelet.scheduler import Scheduler

_MAX_TTL_NS = 100 * 365 * 24 * 3600 * 10**9


class _Record(msgspec.Struct, rename="pascal", forbid_unknown_fields=True, kw_only=True):
    """The fields that a client sends back after it has read a record."""

    hash: Any = None
    create_index: int = 0
    modify_index: int = 0


class _Binding(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    namespace: str = ""
    job_id: str = msgspec.field(default="", name="JobID")
    group: str = ""
    task: str = ""


class _PolicyBody(_Record):
    name: str = ""
    description: str = ""
    rules: str = ""
    binding: _Binding | None = msgspec.field(default=None, name="JobACL")
    parsed: Any = msgspec.field(default=None, name="RulesJSON")


class _Link(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    id: str = msgspec.field(default="", name="ID")
    name: str = ""


class _RoleBody(_Record):
    id: str = msgspec.field(default="", name="ID")
    name: str = ""
    description: str = ""
    policies: tuple[_Link, ...] = ()


class _TokenBody(_Record):
    accessor_id: str = msgspec.field(default="", name="AccessorID")
    secret_id: str = msgspec.field(default="", name="SecretID")
    name: str = ""
    type: str = ""
    policies: tuple[str, ...] = ()
    roles: tuple[_Link, ...] = ()
    is_global: bool = msgspec.field(default=False, name="Global")
    create_time: Any = None
    expiration_time: datetime.datetime | None = None
    ttl: str | int = msgspec.field(default=0, name="ExpirationTTL")


class _Bootstrap(msgspec.Struct, rename="pascal", forbid_unknown_fields=True):
    bootstrap_secret: str = ""


def _indexes(record: Policy | Role | Token) -> Wire:
    return {"CreateIndex": record.create_index, "ModifyIndex": record.modify_index}


def _policy_stub(policy: Policy) -> Wire:
    binding = policy.binding and {
        "Namespace": policy.binding.namespace,
        "JobID": policy.binding.job_id,
        "Group": policy.binding.group,
        "Task": policy.binding.task,
    }
    return {"Name": policy.name, "Description": policy.description, "JobACL": binding} | _indexes(
        policy
    )


def _role_to_wire(role: Role) -> Wire:
    names = {"ID": role.id, "Name": role.name, "Description": role.description}
    return names | {"Policies": [{"Name": name} for name in role.policies]} | _indexes(role)


def _token_stub(acl: HostAcl, token: Token) -> Wire:
    roles = [acl.roles[id_] for id_ in token.role_ids if id_ in acl.roles]
    return _indexes(token) | {
        "AccessorID": token.accessor_id,
        "Name": token.name,
        "Type": "management" if token.is_management else "client",
        "Policies": token.policies or None,
        "Roles": [{"ID": role.id, "Name": role.name} for role in roles] or None,
        "Global": token.is_global,
        "CreateTime": timestamp(token.created_at_ns),
        "ExpirationTime": timestamp(token.expires_at_ns),
    }


def _token_reply(acl: HostAcl, token: Token, secret: str = "") -> Response:
    """Only a hash of the secret is kept, so it is known only if it is new or is the caller's."""
    ttl_s = round((token.expires_at_ns - token.created_at_ns) / 1e9)
    ttl = format_duration(ttl_s * 10**9) if token.expires_at_ns else ""
    reply = _token_stub(acl, token) | {"SecretID": secret, "ExpirationTTL": ttl}
    return json_response(reply, index=acl.index)


async def _block(acl: HostAcl, call: ApiCall) -> int:
    return await call.block(lambda: acl.index, acl.wait_until)


def _secret(call: ApiCall) -> str:
    return given_token(call.request.headers)


def _own_policies(acl: HostAcl, call: ApiCall) -> frozenset[str]:
    if scope := call.permissions.workload:
        return acl.policies_bound_to(scope)
    if token := acl.find_token(_secret(call)):
        return acl.policies_of(token)
    return frozenset() if call.permissions.is_unlimited else frozenset([ANONYMOUS])


async def _list_some_policies(acl: HostAcl, call: ApiCall, *, only_own: bool) -> Response:
    index = await _block(acl, call)
    sees_all = call.permissions.is_unlimited and not only_own
    names = acl.policies.keys() if sees_all else acl.policies.keys() & _own_policies(acl, call)
    found = [acl.policies[name] for name in names if name.startswith(call.text("prefix"))]
    return await page(call, found, lambda policy: policy.name, _policy_stub, index)


async def _policy(acl: HostAcl, call: ApiCall) -> Response:
    index = await _block(acl, call)
    if not (call.permissions.is_unlimited or call.id in _own_policies(acl, call)):
        raise denied("the token needs to have that policy, or to be a management token")
    if (policy := acl.policies.get(call.id)) is None:
        raise NotFoundError(f"ACL policy not found: there is none named {quote(call.id)}")
    rules = {"Rules": policy.rules, "RulesJSON": json.loads(policy.parsed)}
    return json_response(_policy_stub(policy) | rules, index=index)


async def _put_policy(acl: HostAcl, call: ApiCall) -> Response:
    body = await call.body(_PolicyBody)
    _check_same("Name", body.name, call.id)
    names = msgspec.structs.asdict(body.binding or _Binding())
    binding = JobBinding(**names) if any(names.values()) else None
    await acl.put_policy(call.id, body.description, body.rules, binding)
    return json_response(None, index=acl.index)


async def _delete_policy(acl: HostAcl, call: ApiCall) -> Response:
    await acl.delete_policy(call.id)
    return json_response(None, index=acl.index)


def _visible_roles(acl: HostAcl, call: ApiCall) -> list[Role]:
    token = acl.find_token(_secret(call))
    own = token.role_ids if token else ()
    return [role for role in acl.roles.values() if call.permissions.is_unlimited or role.id in own]


async def _list_roles(acl: HostAcl, call: ApiCall) -> Response:
    index = await _block(acl, call)
    found = [role for role in _visible_roles(acl, call) if role.id.startswith(call.text("prefix"))]
    return await page(call, found, lambda role: role.id, _role_to_wire, index)


async def _role(acl: HostAcl, call: ApiCall, *, by_name: bool) -> Response:
    index = await _block(acl, call)
    for role in _visible_roles(acl, call):
        if call.id == (role.name if by_name else role.id):
            return json_response(_role_to_wire(role), index=index)
    if not call.permissions.is_unlimited:
        raise denied("the token needs to have that role, or to be a management token")
    raise NotFoundError(f"ACL role not found: there is no role {quote(call.id)}")


async def _put_role(acl: HostAcl, call: ApiCall) -> Response:
    body = await call.body(_RoleBody)
    role_id = call.request.path_params.get("id", body.id)
    _check_same("ID", body.id, role_id)
    policies = _once_each(link.name for link in body.policies)
    role = await acl.put_role(role_id or None, body.name, body.description, policies)
    return json_response(_role_to_wire(role), index=acl.index)


async def _delete_role(acl: HostAcl, call: ApiCall) -> Response:
    await acl.delete_role(call.id)
    return json_response(None, index=acl.index)


async def _bootstrap(acl: HostAcl, call: ApiCall) -> Response:
    body = await call.body(_Bootstrap)
    return _token_reply(acl, *await acl.bootstrap(body.bootstrap_secret))


async def _list_tokens(acl: HostAcl, call: ApiCall) -> Response:
    index, only_global = await _block(acl, call), flag(call.request, "global")
    found = [
        _token_stub(acl, token)
        for token in acl.tokens.values()
        if token.accessor_id.startswith(call.text("prefix")) and token.is_global >= only_global
    ]
    return await page(call, found, lambda stub: f"{stub['CreateIndex']:020}", dict, index)


async def _own_token(acl: HostAcl, call: ApiCall) -> Response:
    await _block(acl, call)
    if token := acl.find_token(secret := _secret(call)):
        return _token_reply(acl, token, secret)
    if call.permissions.workload:
        raise NotFoundError("ACL token not found: this is a workload identity")
    # It has no record, but clients ask in order to learn what they may do.
    is_operator = call.permissions.is_unlimited
    token = Token(
        accessor_id="operator" if is_operator else ANONYMOUS,
        secret_sha256="",
        name="Operator" if is_operator else "Anonymous Token",
        is_management=is_operator,
        policies=() if is_operator else (ANONYMOUS,),
    )
    return _token_reply(acl, token)


async def _token(acl: HostAcl, call: ApiCall) -> Response:
    await _block(acl, call)
    if (own := acl.find_token(_secret(call))) and own.accessor_id == call.id:
        return _token_reply(acl, own, _secret(call))
    call.demand(call.namespace, MANAGEMENT)
    return _token_reply(acl, acl.token(call.id))


async def _put_token(acl: HostAcl, call: ApiCall) -> Response:
    body = await call.body(_TokenBody)
    accessor_id = call.request.path_params.get("id", body.accessor_id)
    _check_same("AccessorID", body.accessor_id, accessor_id)
    if body.type not in ("client", "management"):
        raise ApiError(400, f"cannot use the Type {quote(body.type)}: write client or management")
    if body.secret_id and not accessor_id:
        raise ApiError(400, "cannot choose a token's SecretID: leave it out")
    old = acl.token(accessor_id) if accessor_id else None
    wanted = NewToken(
        name=body.name,
        is_management=body.type == "management",
        policies=_once_each(body.policies),
        role_ids=_once_each(link.id or _role_id(acl, link.name) for link in body.roles),
        is_global=body.is_global,
        expires_at_ns=_expiry_ns(body, old),
    )
    if old:
        return _token_reply(acl, await acl.update_token(accessor_id, wanted))
    return _token_reply(acl, *await acl.create_token(wanted))


async def _delete_token(acl: HostAcl, call: ApiCall) -> Response:
    await acl.delete_token(call.id)
    return json_response(None, index=acl.index)


def _role_id(acl: HostAcl, name: str) -> str:
    return next((role.id for role in acl.roles.values() if role.name == name), name)


def _expiry_ns(body: _TokenBody, old: Token | None) -> int:
    try:
        ttl_ns = parse_duration(body.ttl or "0") if isinstance(body.ttl, str) else body.ttl
    except ValueError:
        raise ApiError(400, "cannot read ExpirationTTL: write a duration such as 8h") from None
    now_ns, end = time.time_ns(), body.expiration_time
    if end is None and not ttl_ns:
        return 0
    if end is not None and end.tzinfo is None:
        raise ApiError(400, "cannot read ExpirationTime: end it with Z, or with an offset")
    start_ns = old.created_at_ns if old else now_ns
    end_ns = round(end.timestamp() * 1e9) if end else start_ns + ttl_ns
    if old and abs(end_ns - old.expires_at_ns) < 10**9:  # It was read, rounded and sent back.
        return old.expires_at_ns
    if not 0 < end_ns - now_ns < _MAX_TTL_NS:
        raise ApiError(400, "cannot use that expiry: give a time within the next 100 years")
    return end_ns


def _once_each(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _check_same(field: str, in_body: str, in_path: str) -> None:
    if in_body not in ("", in_path):
        raise ApiError(400, f"cannot use {field} {quote(in_body)}: the path names another")


def acl_routes(scheduler: Scheduler, acl: HostAcl) -> list[BaseRoute]:
    def route(
        path: str,
        methods: tuple[str, ...],
        handler: Callable[..., Awaitable[Response]],
        needs: Rule,
        parameters: tuple[str, ...] = (),
        **options: bool,
    ) -> BaseRoute:
        bound = functools.partial(handler, acl, **options)
        return Endpoint(f"/acl/{path}", methods, bound, parameters, needs=needs).bind(scheduler)

    # Any caller may read its own token, and the policies and roles that it has.
    return [
        route("bootstrap", WRITE, _bootstrap, MANAGEMENT),
        route("policies", READ, _list_some_policies, ANY_CALLER, LISTING, only_own=False),
        route("policy/self", READ, _list_some_policies, ANY_CALLER, LISTING, only_own=True),
        route("policy/{id}", READ, _policy, ANY_CALLER),
        route("policy/{id}", WRITE, _put_policy, MANAGEMENT),
        route("policy/{id}", DELETE, _delete_policy, MANAGEMENT),
        route("roles", READ, _list_roles, ANY_CALLER, LISTING),
        route("role", WRITE, _put_role, MANAGEMENT),
        route("role/name/{id}", READ, _role, ANY_CALLER, by_name=True),
        route("role/{id}", READ, _role, ANY_CALLER, by_name=False),
        route("role/{id}", WRITE, _put_role, MANAGEMENT),
        route("role/{id}", DELETE, _delete_role, MANAGEMENT),
        route("tokens", READ, _list_tokens, MANAGEMENT, (*LISTING, "global")),
        route("token", WRITE, _put_token, MANAGEMENT),
        route("token/self", READ, _own_token, ANY_CALLER),
        route("token/{id}", READ, _token, ANY_CALLER),
        route("token/{id}", WRITE, _put_token, MANAGEMENT),
        route("token/{id}", DELETE, _delete_token, MANAGEMENT),
    ]
