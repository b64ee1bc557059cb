"""Any value of ours as JSON-able data under its Python field names, for saving."""

import enum
import functools
from typing import TYPE_CHECKING, Any, TypeVar

from corelet.cgroupslib import CpuSet

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")


def to_plain(value: object) -> Any:
    return _converter().unstructure(value)


def from_plain(cls: type[T], data: object) -> T:
    """The reverse of `to_plain`. Raises ValueError, naming the fields, if `data` is no `cls`."""
    import cattrs

    try:
        return _converter().structure(data, cls)
    except Exception as error:  # cattrs passes on whatever a hook or a validator raises.
        faults = "; ".join(cattrs.transform_error(error))
        raise ValueError(f"cannot read a saved {cls.__name__}: {faults}") from error


@functools.cache
def _converter() -> "cattrs.Converter":
    # Imported late: commands that convert nothing should not pay for it.
    from collections.abc import Sequence, Set

    from cattrs.preconf.json import make_converter

    converter = make_converter(
        forbid_extra_keys=True, unstruct_collection_overrides={Set: sorted, Sequence: list}
    )
    converter.register_unstructure_hook(CpuSet, str)
    converter.register_structure_hook(CpuSet, lambda text, _: CpuSet.parse(text))
    # The stock hooks would turn "false" into True and 1.9 into 1.
    for scalar in (bool, int, str):
        converter.register_structure_hook(scalar, _exactly)
    return converter


def _exactly(value: object, cls: type) -> object:
    if issubclass(cls, enum.Enum):  # A StrEnum is a str too, and so comes here.
        return cls(value)
    if type(value) is not cls:
        raise TypeError(f"expected {cls.__name__}")
    return value
