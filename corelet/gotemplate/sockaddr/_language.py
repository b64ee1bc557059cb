"""The functions of an address template, and its rendering."""

from collections.abc import Callable
from typing import Any

from corelet.gotemplate import _gotpl
from corelet.gotemplate._sources import RenderError
from corelet.gotemplate._values import Text
from corelet.gotemplate.sockaddr import _selecting as select
from corelet.gotemplate.sockaddr._interfaces import InterfaceAddress, list_addresses
from corelet.gotemplate.sockaddr._selecting import Addresses

MAX_SOURCE_CHARS = 4096
_BUDGET = _gotpl.Budget(max_output_chars=1 << 16, max_iterations=10_000, max_template_depth=10)


class AddressTemplateError(RenderError):
    """An address template cannot be rendered. The text says why."""


def render_addresses(source: str, addresses: Addresses | None = None) -> str:
    """Render a template from these addresses, or else from the host's. Blocks.

    A selection that matches nothing gives "", and no error.
    """
    try:
        if len(source) > MAX_SOURCE_CHARS:
            raise RenderError(f"it is over {MAX_SOURCE_CHARS} characters")
        found = list_addresses() if addresses is None else addresses
        functions = {name: _for_templates(name, plain) for name, plain in _functions(found).items()}
        template = _gotpl.parse(source, ("{{", "}}"), functions, _BUDGET, is_strict=True)
        return _gotpl.execute(template, _shown(found))
    except OSError as error:
        raise AddressTemplateError(f"cannot list the host's addresses: {error.strerror}") from None
    except RenderError as error:
        raise AddressTemplateError(str(error).removeprefix("line 1: ")) from None


def _functions(every: Addresses) -> dict[str, Callable[..., object]]:
    forwardable = select.include("flags", "forwardable", every)
    usable = select.sort("default,type,size", select.include("flags", "up", forwardable))
    private, public = select.include("rfc", "6890", usable), select.exclude("rfc", "6890", usable)

    def first(addresses: Addresses) -> str:
        return select.attribute("address", addresses)

    def listed(addresses: Addresses) -> str:
        return select.join("address", " ", select.sort("type,size", addresses))

    return {
        "GetAllInterfaces": lambda: every,
        "GetDefaultInterfaces": lambda: [one for one in every if one.is_default],
        "GetPrivateInterfaces": lambda: private,
        "GetPublicInterfaces": lambda: public,
        "GetPrivateIP": lambda: first(private),
        "GetPublicIP": lambda: first(public),
        "GetPrivateIPs": lambda: listed(select.include("rfc", "6890", forwardable)),
        "GetPublicIPs": lambda: listed(select.exclude("rfc", "6890", every)),
        "GetInterfaceIP": lambda name: first(
            select.sort("type,size", select.include("name", name, forwardable))
        ),
        "GetInterfaceIPs": lambda name: listed(select.include("name", name, every)),
        "attr": select.attribute,
        "exclude": select.exclude,
        "include": select.include,
        "join": select.join,
        "limit": select.limit,
        "math": select.math,
        "offset": select.offset,
        "sort": select.sort,
        "unique": select.unique,
    }


class _Shown(Text):
    """An address as a template holds it."""

    plain: InterfaceAddress


def _shown(addresses: Addresses) -> list[_Shown]:
    shown = []
    for one in addresses:
        text, flags = select.text_of(one), select.attribute("flags", one)
        shown.append(_Shown.of(text, Name=one.name, Flags=flags, SockAddr=text))
        shown[-1].plain = one
    return shown


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.plain if isinstance(value, _Shown) else value


def _for_templates(name: str, function: Callable[..., Any]) -> Callable[..., object]:
    def call(*arguments: object) -> object:
        try:
            result = function(*map(_plain, arguments))
        except select.ArgumentError as error:
            raise RenderError(f"cannot call {name}: {error}") from None
        return result if isinstance(result, str) else _shown(result)

    return call
