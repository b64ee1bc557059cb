"""Turns a job's service into Consul's, with the ids that Nomad gives. No I/O."""

import contextlib
import hashlib
import ipaddress
import json
from urllib.parse import quote as escape

import attrs

from corelet.addresses import host_and_port
from corelet.consul import CHECK_ID_PREFIX, ConsulCheck, ConsulService
from corelet.hooks._interface import HookError
from corelet.hooks.services._check_requests import filled_check, request_target
from corelet.hooks.services._check_results import declare, is_held_back
from corelet.hooks.services._instances import ServiceInstance
from corelet.model import Check, format_duration, quote

_TTL_MARGIN_NS = 31 * 10**9  # Beyond a script's interval, as in Nomad.


def describe(one: ServiceInstance) -> tuple[ConsulService, dict[str, str]]:
    """Give the service, and the id in Consul of each `DeclaredCheck`. May raise `HookError`."""
    alloc, service, listed, fill = one.setup.alloc, one.service, one.registration, one.fill
    checks = {
        declare(alloc, one.task, service, check).id: _describe_check(one, check)
        for check in service.checks
    }
    meta = (alloc.is_canary and service.canary_meta) or service.meta
    described = ConsulService(
        id=listed.id,
        name=listed.name,
        kind=service.kind,
        address=listed.address,
        port=listed.port,
        tags=listed.tags,
        meta={fill(key): fill(text) for key, text in meta.items()} | {"external-source": "nomad"},
        tagged_addresses={
            fill(tag): _tagged_address(tag, fill(text), listed.port)
            for tag, text in service.tagged_addresses.items()
        },
        weights=(service.weights.passing, service.weights.warning) if service.weights else (1, 1),
        enable_tag_override=service.enable_tag_override,
        checks=tuple({check.id: check for check in checks.values()}.values()),
    )
    try:
        json.dumps(described.to_wire(), ensure_ascii=False).encode()
    except UnicodeError:
        raise HookError(
            f"cannot register the service {quote(listed.name)}: its meta or a check is not UTF-8. "
            "Check the values that are filled in."
        ) from None
    return described, {declared_id: check.id for declared_id, check in checks.items()}


def _describe_check(one: ServiceInstance, written: Check) -> ConsulCheck:
    fill = one.fill
    check = attrs.evolve(
        filled_check(written, fill),
        name=fill(written.name),
        command=fill(written.command),
        args=tuple(map(fill, written.args)),
        port_label=fill(written.port_label),
    )
    has_passed = is_held_back(one.setup.alloc, one.task, one.service)
    common = ConsulCheck(
        id=check_id(one.registration.id, check),
        name=check.name,
        notes=check.notes,
        timeout_ns=check.timeout_ns,
        interval_ns=check.interval_ns,
        status="passing" if has_passed else check.initial_status,
        success_before_passing=check.success_before_passing,
        failures_before_critical=check.failures_before_critical,
        failures_before_warning=check.failures_before_warning,
    )
    if check.type == "script":
        return attrs.evolve(common, interval_ns=0, ttl_ns=check.interval_ns + _TTL_MARGIN_NS)
    target = host_and_port(*one.addresses.of_check(one.service, written))
    if check.type == "tcp":
        return attrs.evolve(common, tcp=target)
    common = attrs.evolve(
        common, tls_server_name=check.tls_server_name, tls_skip_verify=check.tls_skip_verify
    )
    if check.type == "grpc":
        grpc = f"{target}/{check.grpc_service}"
        return attrs.evolve(common, grpc=grpc, grpc_use_tls=check.grpc_use_tls)
    url = f"{check.protocol or 'http'}://{escape(target, ':[]')}{request_target(check)}"
    method = check.method.upper()
    return attrs.evolve(common, http=url, method=method, body=check.body, header=check.header)


def check_id(service_id: str, check: Check) -> str:
    """Give Nomad's id, which changes with the check. So Consul's checks are compared by id."""
    headers = sorted(name + "".join(values) for name, values in check.header.items())
    thresholds = {
        "success": check.success_before_passing,
        "failures": check.failures_before_critical,
        "failures-before-warning": check.failures_before_warning,
    }
    parts = [
        *(service_id, check.name, check.type, check.command, *check.args),
        *(check.path, check.protocol, check.port_label),
        *map(format_duration, (check.interval_ns, check.timeout_ns)),
        *(check.method, check.body, check.on_update, check.notes),
        *("true" * check.tls_skip_verify, check.tls_server_name, *headers),
        *(check.address_mode, check.grpc_service, "true" * check.grpc_use_tls),
        *(f"{name}:{count}" for name, count in thresholds.items() if count),
    ]
    text = "".join(parts).encode(errors="replace")
    return CHECK_ID_PREFIX + hashlib.sha1(text, usedforsecurity=False).hexdigest()


def _tagged_address(tag: str, text: str, port: int) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        return str(ipaddress.IPv6Address(text.strip("[]"))), port
    host, has_port, number = text.rpartition(":")
    if text and not has_port:
        return text, port
    if host and number.isascii() and number.isdecimal() and len(number) <= 5:
        return host.strip("[]"), int(number)
    raise HookError(f"cannot read the tagged address {quote(tag)}: write HOST or HOST:PORT")
