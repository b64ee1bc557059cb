"""What Vault answers to a read, a write or a login."""

from collections.abc import Mapping
from typing import Any

import attrs
import cattrs

from corelet.vault._errors import UnavailableError


@attrs.frozen(kw_only=True)
class Auth:
    """A token that Vault has made or renewed."""

    client_token: str = attrs.field(default="", repr=False)
    accessor: str = attrs.field(default="", repr=False)
    policies: tuple[str, ...] = ()
    metadata: Mapping[str, str] = attrs.field(factory=dict)
    lease_duration: int = 0  # In seconds. Zero if it never expires.
    renewable: bool = False


@attrs.frozen(kw_only=True)
class Secret:
    """One answer of Vault, with its own names for the fields."""

    request_id: str = ""
    lease_id: str = attrs.field(default="", repr=False)
    lease_duration: int = 0  # In seconds.
    renewable: bool = False
    data: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    warnings: tuple[str, ...] = attrs.field(default=(), repr=False)
    auth: Auth | None = None
    wrap_info: Mapping[str, Any] | None = attrs.field(default=None, repr=False)


_CONVERTER = cattrs.Converter(detailed_validation=False)


def secret_from_wire(answer: Mapping[str, Any]) -> Secret:
    try:
        fields = _without_nulls(answer)
        if "auth" in fields:
            fields["auth"] = _without_nulls(fields["auth"])
        return _CONVERTER.structure(fields, Secret)
    except (AttributeError, TypeError, ValueError, OverflowError):  # Their texts quote values.
        raise UnavailableError("the answer is not in Vault's form") from None


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
