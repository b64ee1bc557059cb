"""Checks and renders a job's templates, with the functions that the agent allows."""

import contextvars
import functools
import re
import types
from collections.abc import Callable, Sequence

from corelet.gotemplate import _gotpl
from corelet.gotemplate._answers import LookupCall
from corelet.gotemplate._functions import PURE_FUNCTIONS, Scratch, typed_map_functions
from corelet.gotemplate._lookups import LOOKUPS
from corelet.gotemplate._policy import FunctionPolicy
from corelet.gotemplate._sources import Query, RenderError

LookUp = Callable[[Query], object]  # Gives the answer as JSON, or raises `RenderError`.

MAX_SOURCE_CHARS = 1 << 20
BUDGET = _gotpl.Budget(max_output_chars=8 << 20, max_iterations=1_000_000, max_template_depth=100)

_KEPT_SOURCE_CHARS = 16 << 10  # A parsed template is kept only if it is no longer.
_LEFT_OUT = re.compile(
    "file|plugin|toTOML|writeToFile|spew_.*|(ex|im)portedServices|partitions|peerings"
)
_OF_CONNECT = ("caLeaf", "caRoots", "connect")
# These read the clock, the host or random numbers.
_UNREPEATABLE = re.compile(
    "timestamp|sockaddr|sprig_(now|ago|durationRound|.*[dD]ate.*|rand.*|shuffle|uuidv4)"
)
_METHODS = (*Scratch.METHODS, "Format", "UTC", "Unix")
_DEFAULT_POLICY = FunctionPolicy()

# Of the rendering under way. A parsed template serves many, so its functions cannot hold them.
_look_up = contextvars.ContextVar[LookUp]("look_up")
_source = contextvars.ContextVar[str]("source")
_scratch = contextvars.ContextVar[Scratch]("scratch")


def check_syntax(
    source: str, delimiters: Sequence[str], policy: FunctionPolicy = _DEFAULT_POLICY
) -> None:
    _parse(source, tuple(delimiters), policy, is_strict=False)


def render(
    source: str,
    delimiters: Sequence[str],
    look_up: LookUp,
    *,
    is_strict: bool,
    policy: FunctionPolicy = _DEFAULT_POLICY,
) -> str:
    """Give the template's text. With `is_strict`, a key that a map lacks is an error."""
    parse = _parse_once if len(source) <= _KEPT_SOURCE_CHARS else _parse
    policy = policy._replace(denied=tuple(policy.denied))
    template = parse(source, tuple(delimiters), policy, is_strict=is_strict)

    def execute() -> str:
        _look_up.set(look_up)
        _source.set(source)
        _scratch.set(Scratch())
        return _gotpl.execute(template)

    return contextvars.copy_context().run(execute)


def is_repeatable(source: str, delimiters: Sequence[str]) -> bool:
    """Whether a valid template always gives the same text for the same answers."""
    return not any(map(_UNREPEATABLE.fullmatch, _gotpl.names_in(source, delimiters)))


def _parse(
    source: str, delimiters: tuple[str, ...], policy: FunctionPolicy, *, is_strict: bool
) -> _gotpl.Template:
    if len(source) > MAX_SOURCE_CHARS:
        raise RenderError(f"it is over {MAX_SOURCE_CHARS} characters; split it")
    return _gotpl.parse(
        source,
        delimiters,
        _functions(policy, is_strict=is_strict),
        BUDGET,
        is_strict=is_strict,
        methods=_METHODS,
        why_absent=functools.partial(_why_absent, policy),
    )


_parse_once = functools.lru_cache(maxsize=32)(_parse)


@functools.lru_cache(maxsize=4)
def _functions(policy: FunctionPolicy, *, is_strict: bool) -> _gotpl.Functions:
    """Give the functions in the engine's own form, which takes it milliseconds to prepare."""

    def look_up(query: Query) -> object:
        return _look_up.get()(query)

    every: _gotpl.Functions = {
        **PURE_FUNCTIONS,
        **typed_map_functions(is_strict=is_strict),
        **{
            name: types.MethodType(function, LookupCall(kind, look_up, is_strict))
            for kind, lookup in LOOKUPS.items()
            for name, function in lookup.functions.items()
        },
        "executeTemplate": _gotpl.EXECUTE_TEMPLATE,
        "scratch": lambda: _scratch.get(),
        "sockaddr": _sockaddr,
    }
    allowed = {name: function for name, function in every.items() if not policy.why_refused(name)}
    return _gotpl.Template("", functions=allowed).functions


def _sockaddr(*words: str) -> str:
    from corelet.gotemplate.sockaddr import AddressTemplateError, render_addresses

    text = " ".join(words)
    try:
        return render_addresses(f"{{{{ {text} }}}}")
    except AddressTemplateError as error:
        # The reason can quote the text, which is a secret unless the template itself holds it.
        is_public = all(word in _source.get() for word in re.findall(r"\w+", text))
        raise RenderError(f"sockaddr failed: {error}" if is_public else "sockaddr failed") from None


def _why_absent(policy: FunctionPolicy, name: str) -> str:
    if name in _OF_CONNECT:
        return f"{name!r} needs Consul Connect, which corelet does not support; remove it"
    if _LEFT_OUT.fullmatch(name):
        return f"corelet does not support the function {name!r}; remove it"
    return policy.why_refused(name)
