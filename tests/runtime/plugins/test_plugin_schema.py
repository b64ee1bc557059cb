"""A `config` block is read by its plugin's own schema."""

import msgpack
import pytest

from corelet.drivers import decode_config, preview_config
from corelet.model import InvalidError
from corelet.runtime.plugins.nomad._protocol import messages
from corelet.runtime.plugins.nomad._schema import SchemaError, config_class


def attr(type_, **more):
    return messages.Spec(attr={"type": type_, **more})


def fields(**specs):
    return messages.Spec(object={"fields": specs})


def default(spec, text):
    return messages.Spec(default={"primary": spec, "fallback": {"literal": {"text": text}}})


ONE = fields(n=attr("number", required=True))
CONFIG = config_class(
    fields(
        image=attr("string", required=True),
        swap=attr("number"),
        init=default(attr("bool"), "true"),
        args=attr("list(string)"),
        labels=attr("list(map(string))"),
        anything=attr("any"),
        gc=default(messages.Spec(block={"nested": ONE}), "{ n = 1 }"),
        env=messages.Spec(block_attrs={"type": "number"}),
        mounts=messages.Spec(block_list={"name": "mount", "most": 2, "nested": ONE}),
        once=messages.Spec(block_set={"nested": ONE}),
        disk=messages.Spec(block_map={"labels": ["name"], "nested": ONE}),
    ),
)


def read(**data):
    return decode_config(CONFIG, {"image": "i", **data}).values


def test_every_option_is_sent_with_its_default():
    assert read() == {
        **dict.fromkeys(("swap", "args", "labels", "anything", "env")),
        "image": "i",
        "init": True,
        "gc": {"n": 1},
        "mounts": [],
        "once": [],
        "disk": {},
    }


@pytest.mark.parametrize(
    ("name", "given", "sent"),
    [
        ("image", 5, "5"),
        ("swap", "50", 50),
        ("swap", 50.0, 50),
        ("swap", 0.5, 0.5),
        ("swap", 10**30, 1e30),
        ("init", "false", False),
        ("args", [1, True], ["1", "true"]),
        ("labels", {"a": 1}, [{"a": "1"}]),
        ("labels", [{"a": 1}], [{"a": "1"}]),
        ("anything", [{"a": 1.5}], [{"a": 1.5}]),
        ("gc", [{"n": "2"}], {"n": 2}),
        ("gc", {"n": 2}, {"n": 2}),
        ("env", [{"a": "1"}], {"a": 1}),
        ("once", [{"n": 1}, {"n": 1}], [{"n": 1}]),
        ("disk", [{"a": [{"n": 1}]}, {"b": [{"n": 2}]}], {"a": {"n": 1}, "b": {"n": 2}}),
    ],
)
def test_a_value_gets_the_type_that_the_plugin_reads(name, given, sent):
    assert msgpack.packb(read(**{name: given})[name]) == msgpack.packb(sent)


@pytest.mark.parametrize(
    ("data", "path", "words"),
    [
        ({"image": None}, (), 'config needs "image"'),
        ({"image": None, "imag": "i"}, ("imag",), 'did you mean "image"'),
        ({"mounts": []}, ("mounts",), 'did you mean "mount"'),
        ({"swap": "lots"}, ("swap",), "number"),
        ({"args": "one"}, ("args",), "list"),
        ({"args": ["a", {}]}, ("args", 1), "string"),
        ({"labels": [{"a": []}]}, ("labels", 0, "a"), "string"),
        ({"gc": "yes"}, ("gc",), "must be a block"),
        ({"gc": [{"n": 1}, {"n": 2}]}, ("gc", 1), "only once"),
        ({"gc": [{}]}, ("gc", 0), '"gc" needs "n"'),
        ({"mount": [{"n": 1}] * 3}, ("mount", 2), "only 2 times"),
        ({"disk": [{"a": {"n": 1}}] * 2}, ("disk", 1, "a"), "only once"),
    ],
)
def test_a_mistake_has_its_place(data, path, words):
    with pytest.raises(InvalidError, match=words) as caught:
        read(**data)
    assert [problem.path for problem in caught.value.problems] == [path]


def test_a_reference_passes_only_until_it_should_have_been_filled_in():
    data = {"image": "i", "swap": "${NOMAD_META_swap}"}
    assert preview_config(CONFIG, data)
    with pytest.raises(InvalidError, match="swap"):
        decode_config(CONFIG, data)


def test_an_unsafe_setting_is_off_by_default_and_refused_if_on():
    config = config_class(fields(again=default(attr("bool"), "true")), {"again": "it is unsafe"})
    assert decode_config(config, {}).values == {"again": False}
    assert decode_config(config, {"again": False}).values == {"again": False}
    with pytest.raises(InvalidError, match="cannot use again: it is unsafe"):
        decode_config(config, {"again": "true"})


@pytest.mark.parametrize("spec", [attr("strung"), default(attr("bool"), "{")])
def test_a_schema_that_makes_no_sense_is_the_plugins_fault(spec):
    with pytest.raises(SchemaError, match='option "odd"'):
        config_class(fields(odd=spec))
