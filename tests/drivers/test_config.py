import subprocess
import sys
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import pytest

from corelet.drivers import decode_config, preview_config
from corelet.model import InvalidError


def _no_words(_config, _field, value):
    if value == "silent":
        raise ValueError


@attrs.frozen
class Mount:
    target: str
    readonly: bool = False


@attrs.frozen(kw_only=True)
class Config:
    image: str = attrs.field(validator=_no_words)
    count: int = attrs.field(default=1, validator=attrs.validators.ge(0))
    most: int = attrs.field(default=100)
    share: float | None = None
    mode: Literal["a", "b"] = "a"
    args: tuple[str, ...] = ()
    labels: Mapping[str, str] = attrs.field(factory=dict)
    home: Mount | None = None
    mount: tuple[Mount, ...] = ()
    extra: Any = None
    derived: int = attrs.field(init=False, default=0)

    @most.validator
    def _covers_count(self, _field, most):
        if most < self.count:
            raise ValueError("most is below count")


@pytest.mark.parametrize(
    ("name", "written", "read"),
    [
        ("count", "12", 12),
        ("count", 3.0, 3),
        ("count", None, 1),
        ("share", "0.5", 0.5),
        ("args", [1, True, "x"], ("1", "true", "x")),
        ("labels", [{"a": 1}, {"b": "2"}], {"a": "1", "b": "2"}),
        ("labels", {"a": "1"}, {"a": "1"}),
        ("home", [{"target": "/", "readonly": "true"}], Mount("/", True)),
        ("mount", {"target": "/"}, (Mount("/"),)),
        ("mount", [{"target": "/a"}, {"target": "/b"}], (Mount("/a"), Mount("/b"))),
        ("extra", [{"any": 1}], [{"any": 1}]),
    ],
)
def test_values_are_converted_as_hcl_does(name, written, read):
    assert getattr(decode_config(Config, {"image": "i", name: written}), name) == read


@pytest.mark.parametrize(
    ("data", "path", "words"),
    [
        ({"count": 1.5}, ("count",), '"count" must be a whole number, not 1.5'),
        ({"count": True}, ("count",), "a whole number"),
        ({"count": -1}, ("count",), "must be >= 0"),
        ({"count": "${x}"}, ("count",), "a whole number"),
        ({"most": 0}, (), "most is below count"),
        ({"mode": "c"}, ("mode",), 'one of "a", "b"'),
        ({"args": "x"}, ("args",), "a list, in [ ]"),
        ({"args": ["x", []]}, ("args", 1), 'each item of "args" must be a string'),
        ({"labels": [{"a": {}}]}, ("labels", 0, "a"), "not a map"),
        ({"home": [{"target": "/"}] * 2}, ("home", 1), "only once"),
        ({"mount": [{}]}, ("mount", 0), 'needs "target"'),
        ({"home": [{"traget": "/"}]}, ("home", 0, "traget"), 'did you mean "target"?'),
        ({"derived": 1}, ("derived",), "unknown option"),
        ({"image": "silent"}, ("image",), '"image" is not valid'),
    ],
)
def test_a_mistake_is_one_problem_at_its_path(data, path, words):
    with pytest.raises(InvalidError) as caught:
        decode_config(Config, {"image": "i", **data})
    (problem,) = caught.value.problems
    assert problem.path == path and words in problem.message


def test_every_mistake_is_reported_at_once():
    with pytest.raises(InvalidError) as caught:
        decode_config(Config, {"count": "x", "zzz": 1})
    assert [one.path for one in caught.value.problems] == [("count",), ("zzz",), ()]


def test_a_preview_passes_over_what_is_not_filled_in_yet():
    assert preview_config(Config, {"image": "${a}", "count": "${b}"}) == Config(image="${a}")

    @attrs.frozen
    class Required:
        count: int

    assert preview_config(Required, {"count": "${b}"}) is None


@pytest.mark.parametrize("kind", [bytes, int | str])
def test_a_type_that_cannot_be_read_is_the_drivers_fault(kind):
    @attrs.frozen
    class Odd:
        value: kind

    with pytest.raises(TypeError, match="cannot read a setting of type"):
        decode_config(Odd, {"value": 1})


def test_the_scripted_driver_needs_no_pytest():
    code = "import sys; from corelet.drivers.testing import ScriptedDriver; print(*sys.modules)"
    assert "pytest" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
