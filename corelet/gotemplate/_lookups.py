"""The table of lookups, which read the task's environment, services, variables, Consul and Vault.

A `@_lookup` declares both halves of one. Its template functions run in the rendering process,
where `call.ask(*words)` sends a query to the agent. The decorated function runs in the agent: it is
given those words as strings, and answers with JSON or an `Answer`. The agent saves each query
with a digest of its answer, and renders again when that changes. So a kind and its words must keep
their meaning.

In `@_lookup("exists", source="variables", nomadVarExists=...)`, templates call `nomadVarExists`.
"exists" is the kind of its query, and must be unique. The words are the query's arguments.

Both processes import this module, so it imports neither the engine nor the model at the top.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from corelet.gotemplate._sources import (
    Answer,
    MissingVariableError,
    NoAnswerYetError,
    Query,
    QuerySource,
    RenderError,
    ServiceSource,
    VariableSource,
)

if TYPE_CHECKING:
    from corelet.gotemplate._answers import LookupCall

Source = TypeVar("Source")
Function = Callable[..., object]


class LookupContext(NamedTuple, Generic[Source]):
    """What the agent answers a query from."""

    source: Source  # The data source that the lookup names.
    namespace: str  # The job's.
    env: Mapping[str, str]


class Lookup(NamedTuple):
    """One kind of query, with the template functions that ask it."""

    functions: Mapping[str, Function]
    answer: Function
    source: str | None  # "services", "variables", "consul", "vault", or None for the environment.
    is_secret: bool  # No event may show a name that could have been made from its answer.
    # Stands for an answer that is on its way, so that one trial finds all that a template needs.
    stand_in: Answer | None

    @property
    def has_effects(self) -> bool:
        """Whether asking can issue a credential, so that no trial may ask."""
        return self.source == "vault"


LOOKUPS: dict[str, Lookup] = {}  # By kind.

_MAX_CACHED = 4096
_NONE_FOUND = Answer.of([])


def _lookup(
    kind: str,
    *,
    source: str | None,
    is_secret: bool = False,
    stand_in: Answer | None = None,
    **functions: Function,
) -> Callable[[Function], Function]:
    def declare(answer: Function) -> Function:
        assert kind not in LOOKUPS, f"the lookup kind {kind!r} is taken"
        LOOKUPS[kind] = Lookup(functions, answer, source, is_secret, stand_in)
        return answer

    return declare


def _env_or_default(call: "LookupCall", name: str, default: str) -> object:
    return default if (value := call.ask(name)) is None else value


def _must_env(call: "LookupCall", name: str) -> object:
    if value := call.ask(name):
        return value
    raise RenderError("mustEnv names a variable that is empty or not set")


@_lookup(
    "env",
    source=None,
    env=lambda call, name: call.ask(name) or "",
    envOrDefault=_env_or_default,
    mustEnv=_must_env,
)
def _env(context: LookupContext[None], name: str) -> str | None:
    return context.env.get(name)


def _nomad_service(call: "LookupCall", *arguments: object) -> object:
    if len(arguments) not in (1, 3):
        raise RenderError('write nomadService "NAME", or nomadService COUNT KEY "NAME"')
    return call.structs(call.ask(arguments[-1], *arguments[:-1]))


@_lookup("service", source="services", stand_in=_NONE_FOUND, nomadService=_nomad_service)
def _service(context: LookupContext[ServiceSource], text: str, *choice: str) -> Answer:
    tag, _, name = text.partition("@")[0].rpartition(".")
    cache, query = context.source.cache(name), ("service", text, *choice)
    return cache.get(query) or _keep(cache, query, _instances(context.source, tag, name, choice))


def _keep(cache: dict[Query, Answer], query: Query, value: object) -> Answer:
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    return cache.setdefault(query, Answer.of(value))


def _instances(source: ServiceSource, tag: str, name: str, choice: tuple[str, ...]) -> object:
    from corelet.model import choose_instances

    instances = [found for found in source.instances(name) if not tag or tag in found.tags]
    if choice:
        count, key = choice
        if not (count.isdecimal() and len(count) < 10):
            raise RenderError("nomadService needs a whole number for its count")
        instances = choose_instances(instances, int(count), key)
    return [
        {
            "ID": instance.id,
            "Name": instance.name,
            "Node": instance.node_id,
            "Address": instance.address,
            "Port": instance.port,
            "Datacenter": instance.datacenter,
            "Tags": sorted(instance.tags),
            "JobID": instance.job_id,
            "AllocID": instance.alloc_id,
        }
        for instance in instances
    ]


@_lookup(
    "services",
    source="services",
    stand_in=_NONE_FOUND,
    nomadServices=lambda call, region="": call.structs(call.ask(region)),
)
def _services(context: LookupContext[ServiceSource], _region: str) -> Answer:
    cache, query = context.source.cache(None), ("services",)
    if query in cache:
        return cache[query]
    listed = context.source.service_tags().items()
    return _keep(cache, query, [{"Name": name, "Tags": tags} for name, tags in listed])


def _nomad_var(call: "LookupCall", path: str) -> object:
    return call.variable_items(call.ask(path))


@_lookup("variable", source="variables", is_secret=True, nomadVar=_nomad_var)
def _variable(context: LookupContext[VariableSource], text: str) -> object:
    namespace, path = _namespace_and_path(context, text)
    if variable := context.source.variable(namespace, path):
        return variable.metadata() | {"Items": variable.items}
    _require_variables(context, "nomadVar", instead="test for it with nomadVarExists")
    raise MissingVariableError(path)


@_lookup("exists", source="variables", nomadVarExists=lambda call, path: call.ask(path))
def _variable_exists(context: LookupContext[VariableSource], text: str) -> bool:
    return context.source.variable(*_namespace_and_path(context, text)) is not None


def _nomad_var_list(call: "LookupCall", prefix: object = "") -> object:
    return list(map(call.variable_metadata, call.ask(prefix)))


@_lookup("variables", source="variables", nomadVarList=_nomad_var_list)
def _variables(context: LookupContext[VariableSource], text: str) -> object:
    variables = context.source.variables(*_namespace_and_path(context, text))
    return [variable.metadata() for variable in variables]


@_lookup("some_variables", source="variables", nomadVarListSafe=_nomad_var_list)
def _some_variables(context: LookupContext[VariableSource], text: str) -> object:
    from corelet.model import quote

    if listed := _variables(context, text):
        return listed
    _require_variables(context, "nomadVarListSafe", instead="use nomadVarList")
    _, prefix = _namespace_and_path(context, text)
    raise NoAnswerYetError(f"Missing: a variable whose path begins with {quote(prefix)}.")


def _namespace_and_path(context: LookupContext[Any], text: str) -> tuple[str, str]:
    """Split `PATH@NAMESPACE.REGION`."""
    path, _, place = text.partition("@")
    return place.partition(".")[0] or context.namespace, path.strip("/")


def _require_variables(context: LookupContext[VariableSource], function: str, instead: str) -> None:
    if not context.source.has_variables:
        raise RenderError(
            f"`corelet run` has no variables, so {function} would wait for ever; "
            f"run the job on an agent, or {instead}"
        )


def _passed_on(kind: str, source: str, **options: Any) -> None:
    """Declare a lookup whose source reads the words itself."""

    def answer(context: LookupContext[QuerySource], *words: str) -> Answer:
        return context.source.answer((kind, *words))

    _lookup(kind, source=source, **options)(answer)


def _of_keys(kind: str, stand_in: object, **functions: Function) -> None:
    _passed_on(kind, "consul", is_secret=True, stand_in=Answer.of(stand_in), **functions)


def _of_catalogue(kind: str, stand_in: object, **functions: Function) -> None:
    _passed_on(kind, "consul", stand_in=Answer.of(stand_in), **functions)


def _list_of(call: "LookupCall", text: str) -> object:
    return call.typed(call.ask(text)) if text else []


def _catalogue(call: "LookupCall", *words: str) -> object:
    return call.typed(call.ask("".join(words)))


def _datacenters(call: "LookupCall", only_reachable: object = False) -> object:
    if only_reachable:
        raise RenderError("corelet cannot leave out failing datacenters; write datacenters alone")
    return call.ask("")


_of_keys("consul_key", "", key=lambda call, path: call.ask(path) if path else "")
_of_keys(
    "consul_any_key",
    None,
    keyOrDefault=lambda call, path, default: (path and call.ask(path)) or default,
    keyExists=lambda call, path: bool(path) and call.ask(path) is not None,
)
_of_keys("consul_ls", [], ls=_list_of)
_of_keys("consul_safe_ls", [], safeLs=_list_of)
_of_keys("consul_tree", [], tree=_list_of)
_of_keys("consul_safe_tree", [], safeTree=_list_of)
_of_catalogue(
    "consul_service",
    [],
    service=lambda call, name="", *statuses: _list_of(call, name and "|".join((name, *statuses))),
)
_of_catalogue("consul_services", [], services=_catalogue)
_of_catalogue("consul_nodes", [], nodes=_catalogue)
_of_catalogue("consul_node", {"Node": None, "Services": []}, node=_catalogue)
_of_catalogue("consul_datacenters", [], datacenters=_datacenters)


def _ask_vault(call: "LookupCall", path: str, arguments: tuple[str, ...]) -> Any:
    """Arguments make it a write. They are sorted, so that their order makes no second one."""
    pairs = [argument.partition("=") for argument in arguments if argument]
    if not all(equals for _, equals, _ in pairs):
        raise RenderError('write each argument after the path as "KEY=value"')
    body = {key.strip(): value.strip() for key, _, value in pairs}
    words = [f"{key}={body[key]}" for key in sorted(body)]
    return call.ask(path.strip().strip("/"), *(words or [""] if arguments else ()))


_passed_on(
    "vault_secret",
    "vault",
    is_secret=True,
    secret=lambda call, path, *arguments: call.typed(_ask_vault(call, path, arguments)),
)
_passed_on(
    "vault_list",
    "vault",
    is_secret=True,
    secrets=lambda call, path: _ask_vault(call, path, ()) if path else [],
)
_passed_on(
    "vault_certificate",
    "vault",
    is_secret=True,
    pkiCert=lambda call, path, *arguments: call.certificate(_ask_vault(call, path, arguments)),
)
