"""What each of Consul's lookups reads, and how it makes its answer from the reply."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from corelet.gotemplate import Query, RenderError
from corelet.hooks.templates.consul import _replies
from corelet.terminal import one_line

_OPTIONS = r"(?:\?(?P<options>[\w=&-]+))?(?:@(?P<dc>[\w.-]+))?"
_NEAR = r"(?:~(?P<near>[\w.-]+))?"
_KEY = rf"/?(?P<name>[^@?]*){_OPTIONS}"
_SERVICE = (
    rf"(?:(?P<tag>[\w=:.-]+)\.)?(?P<name>[\w-]+){_OPTIONS}{_NEAR}(?:\|(?P<statuses>[\w, ]+))?"
)
_STATUSES = ("any", "passing", "warning", "critical", "maintenance")
_OPTION_NAMES = ("ns", "partition", "peer", "sameness-group")

OWN_NODE = "/v1/catalog/node/"  # The name is asked of the Consul agent.
DATACENTERS = "/v1/catalog/datacenters"  # A read of it cannot block.


class Read(NamedTuple):
    """One request. Queries that make an equal one share it."""

    path: str
    params: tuple[tuple[str, str], ...] = ()


class Plan(NamedTuple):
    """How to answer one query."""

    name: str  # As Nomad's events have it.
    read: Read
    shape: Callable[[Any], Any]  # From the reply's JSON, which is None if there is no such thing.
    waits_for_content: bool = False


def plan_of(query: Query) -> Plan:
    """Raises `RenderError`, which does not quote the query."""
    kind, text = query[0].removeprefix("consul_"), query[1]
    if kind == "service":
        return _service(text)
    if kind == "datacenters":
        return Plan("catalog.datacenters", Read(DATACENTERS), lambda found: sorted(found or ()))
    if kind in ("services", "nodes", "node"):
        return _catalogue(kind, text)
    return _keys(kind, text)


def _keys(kind: str, text: str) -> Plan:
    parts = _parts(_KEY, text, 'write a key or a prefix as "PATH" or "PATH@DATACENTER"')
    path, shown = f"/v1/kv/{parts['name']}", one_line(text.removeprefix("/"))
    if {".", ".."} & set(path.split("/")):
        raise RenderError('a key in Consul cannot have "." or ".." as a part')
    if kind in ("key", "any_key"):
        if not parts["name"]:
            raise RenderError("it looks up a key with no name")
        name = f"kv.{'block' if kind == 'key' else 'get'}({shown})"
        return Plan(name, _read(path, parts), _replies.value, waits_for_content=kind == "key")
    shape = functools.partial(_replies.pairs, parts["name"], is_deep=kind.endswith("tree"))
    read = _read(path, parts, recurse="")
    return Plan(f"kv.list({shown})", read, shape, waits_for_content=kind.startswith("safe"))


def _service(text: str) -> Plan:
    parts = _parts(_SERVICE, text, 'write service "[TAG.]NAME[@DATACENTER][~NEAR]" ["STATUSES"]')
    statuses = set(filter(None, map(str.strip, parts["statuses"].split(",")))) or {"passing"}
    if not statuses <= set(_STATUSES):
        raise RenderError(f"service takes only these statuses: {', '.join(_STATUSES)}")
    params = {"tag": parts["tag"]} if parts["tag"] else {}
    if statuses == {"passing"}:
        params["passing"] = "1"
    read = _read(f"/v1/health/service/{parts['name']}", parts, **params)
    shape = functools.partial(_replies.instances, statuses, is_sorted=not parts["near"])
    return Plan(f"health.service({text})", read, shape)


def _catalogue(kind: str, text: str) -> Plan:
    shape: Callable[[Any], Any]
    if kind == "node":
        parts = _parts(rf"(?P<name>\w[\w.-]*)?{_OPTIONS}", text, 'write node ["NAME[@DATACENTER]"]')
        path, shape = OWN_NODE + parts["name"], _replies.node_with_services
    elif kind == "nodes":
        parts = _parts(_OPTIONS + _NEAR, text, 'write nodes ["[@DATACENTER][~NEAR]"]')
        path = "/v1/catalog/nodes"
        shape = functools.partial(_replies.nodes, is_sorted=not parts["near"])
    else:
        parts = _parts(_OPTIONS, text, 'write services ["@DATACENTER"]')
        path, shape = "/v1/catalog/services", _replies.services
    return Plan(f"catalog.{kind}({text})" if text else f"catalog.{kind}", _read(path, parts), shape)


def _parts(pattern: str, text: str, how: str) -> dict[str, str]:
    if not (found := re.fullmatch(pattern, text, re.ASCII)):
        raise RenderError(how)
    return found.groupdict("")


def _read(path: str, parts: Mapping[str, str], **params: str) -> Read:
    for option in filter(None, parts["options"].split("&")):
        name, _, value = option.partition("=")
        if name not in _OPTION_NAMES:
            raise RenderError(f'only these may follow a "?": {", ".join(_OPTION_NAMES)}')
        params[name] = value
    params |= {name: parts[name] for name in ("dc", "near") if parts.get(name)}
    return Read(path, tuple(sorted(params.items())))
