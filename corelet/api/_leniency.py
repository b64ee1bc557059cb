"""Reads a request's body as Go would, where that cannot change what the caller meant.

Keys match in any letter case, and null means unset. An unknown field at its zero value is dropped,
since a newer client sends those whether or not they are used. Any other stays, to be refused.
"""

import functools
from typing import Any

from msgspec import inspect

from corelet.api._http import ApiError
from corelet.model import quote


def is_zero(value: object) -> bool:
    """Whether Go would send this for a field that has not been set."""
    return all(map(is_zero, value.values())) if isinstance(value, dict) else not value


def fit_to(cls: type, data: object) -> object:
    """Give the data with its keys spelt as the `Struct` has them."""
    return _fit(_describe(cls), data)


@functools.cache
def _describe(cls: type) -> inspect.Type:
    return inspect.type_info(cls)


def _fit(type_: inspect.Type, data: Any) -> Any:
    match type_, data:
        case inspect.UnionType(types=members), _:
            return functools.reduce(lambda fitted, member: _fit(member, fitted), members, data)
        case inspect.CollectionType(item_type=item_type), list():
            return [_fit(item_type, item) for item in data]
        case inspect.StructType(fields=fields), dict():
            return _fit_fields({field.encode_name.lower(): field for field in fields}, data)
    return data


def _fit_fields(fields: dict[str, inspect.Field], data: dict[str, Any]) -> dict[str, Any]:
    fitted = {}
    for key, value in data.items():
        if (field := fields.get(key.lower())) is None:
            if not is_zero(value):
                fitted[key] = value
        elif field.encode_name in fitted:
            raise ApiError(400, f"cannot read the field {quote(key)}: it is given twice")
        elif value is not None:
            fitted[field.encode_name] = _fit(field.type, value)
    return fitted
