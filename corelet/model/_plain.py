"""Converts any model value to and from JSON-able data under its Python field names, for saving."""

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from corelet.cgroupslib import CpuSet
from corelet.hashing import sha256
from corelet.model._job import Job

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")

_jobs_in_use = weakref.WeakValueDictionary[bytes, Job]()  # By a digest of what each was read from.


class _Plain:
    def __init__(self) -> None:
        self._converter = functools.cache(self._make_converter)

    def to_plain(self, value: object) -> Any:
        return self._converter(is_detailed=False).unstructure(value)

    def from_plain(self, cls: type[T], data: object) -> T:
        """Reverses `to_plain`. Raises ValueError, naming the fields, if `data` is not a `cls`."""
        import cattrs

        with contextlib.suppress(Exception):  # Code that names no fields is far quicker.
            return self._converter(is_detailed=False).structure(data, cls)
        try:
            return self._converter(is_detailed=True).structure(data, cls)
        except Exception as error:  # cattrs passes on whatever a hook or a validator raises.
            faults = "; ".join(cattrs.transform_error(error))
            raise ValueError(f"cannot read a saved {cls.__name__}: {faults}") from error

    def _make_converter(self, *, is_detailed: bool) -> "cattrs.Converter":
        converter = _new_converter(is_detailed=is_detailed)
        if not is_detailed:
            converter.register_structure_hook_factory(
                lambda cls: cls is Job,
                lambda _: _shared(converter.gen_structure_attrs_fromdict(Job)),
            )
        return converter


_plain = _Plain()
to_plain, from_plain = _plain.to_plain, _plain.from_plain


class PlainWithJobIds(_Plain):
    """A converter like `to_plain` and `from_plain`, which replaces each `Job` by an id."""

    def __init__(self, id_of: Callable[[Job], str], job_of: Callable[[str], Job]) -> None:
        super().__init__()
        self._id_of, self._job_of = id_of, job_of

    def _make_converter(self, *, is_detailed: bool) -> "cattrs.Converter":
        converter = _new_converter(is_detailed=is_detailed)
        converter.register_unstructure_hook(Job, self._id_of)
        converter.register_structure_hook(Job, lambda id_, _: self._job_of(id_))
        return converter


def _new_converter(*, is_detailed: bool) -> "cattrs.Converter":
    # Imported late: commands that convert nothing should not pay for it.
    from collections.abc import Sequence, Set

    from cattrs.preconf.json import make_converter

    converter = make_converter(
        detailed_validation=is_detailed,
        forbid_extra_keys=True,
        unstruct_collection_overrides={Set: sorted, Sequence: list},
    )
    converter.register_unstructure_hook(CpuSet, str)
    converter.register_structure_hook(CpuSet, lambda text, _: CpuSet.parse(text))
    # The stock hooks would turn "false" into True and 1.9 into 1.
    for scalar in (bool, int, str):
        converter.register_structure_hook(scalar, _exactly)
    return converter


def _shared(read: Callable[[Any, type], Job]) -> Callable[[Any, type], Job]:
    """Wraps a reader of jobs, so that equal jobs share one copy in memory."""

    def read_once(data: object, cls: type) -> Job:
        digest = sha256(ascii(data).encode())
        return _jobs_in_use.get(digest) or _jobs_in_use.setdefault(digest, read(data, cls))

    return read_once


def _exactly(value: object, cls: type) -> object:
    if issubclass(cls, enum.Enum):  # A StrEnum is a str too, and so comes here.
        return cls(value)
    if type(value) is not cls:
        raise TypeError(f"expected {cls.__name__}")
    return value
