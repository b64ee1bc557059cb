import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corelet.jobspec import JobFileError, parse_job
from corelet.jobspec.hcl import standard_functions
from tests.jobspec.cases import CASES


def complaint(text, **options):
    with pytest.raises(JobFileError) as caught:
        parse_job(text, filename="j", **options)
    return str(caught.value)


def job(body):
    return f'job "j" {{\n{body}\n}}'


def task(body):
    return job(f'task "t" {{\n{body}\n}}')


def value(expression):
    return task(f"config {{\nv = {expression}\n}}")


def test_a_mistake_shows_its_place_its_line_and_the_fix():
    assert complaint(task("resources {\n\tmemroy = 1\n}")) == (
        'j:4:2: there is no argument "memroy" in resources. Did you mean "memory"?\n'
        "      memroy = 1\n"
        "      ^"
    )


MISTAKES = [
    ("", "1:1", "there is no job"),
    (job("") + "\n" + job(""), "4:1", "a file holds one job"),
    ('job "j" {\ngroup "g" {\n}', "1:1", 'never ends. Add "}"'),
    ("job {}", "1:1", 'Write job "NAME" {'),
    ("/* a", "1:1", "comment never ends"),
    (job('type = "a\nname = "b"'), "2:8", "Add the closing quote"),
    (job("type = 'a'"), "2:8", "double quotes"),
    (job("type = <<E\na"), "2:8", "heredoc never ends"),
    (job("type = 1\ntype = 2"), "3:1", "already set on line 2"),
    (job("update {}\nupdate {}"), "3:1", "already given on line 2"),
    (job("meta = {}\nmeta {}"), "3:1", "already given on line 2"),
    (job('gruop "g" {}'), "2:1", 'Did you mean "group"?'),
    (job("update = {}"), "2:1", "is a block"),
    (job("type {}"), "2:1", "is an argument"),
    (job('datacenters = "a"'), "2:15", "expected a list"),
    (job("priority = 1.5"), "2:12", "whole number"),
    (job("affinity { weight = 200 }"), "2:21", "Use -128 to 127"),
    (job('dynamic "gruop" {}'), "2:1", 'Did you mean "group"?'),
    (job('dynamic "group" {\ncontent {}\n}'), "2:1", 'lacks "for_each"'),
    (task('kill_timeout = "1d"'), "3:16", "a duration such as"),
    (task("driver = null"), "3:10", "found null"),
    (task("lifecycle {}"), "3:1", 'lacks "hook"'),
    (task('scaling "disk" {}'), "3:1", '"cpu" or "mem"'),
    (task('env {\n"a.b" = 1\n}'), "4:1", "assign a map"),
    (value('"${X:-y}"'), "4:9", 'write "$${"'),
    (value('"${#X}"'), "4:6", 'write "$${"'),
    (value('"${X[@]}"'), "4:10", 'write "$${"'),
    (value('"${X%.txt}"'), "4:10", 'write "$${"'),
    (value('"${X/a/b}"'), "4:9", 'write "$${"'),
    (value('"%{http_code}"'), "4:8", 'write "%%{"'),
    (value('"%{ if true }"'), "4:6", "Add %{endif}"),
    (value(r'"a\d"'), "4:7", "is not an escape"),
    (value("uper(1)"), "4:5", 'Did you mean "upper"?'),
    (value("upper()"), "4:5", "cannot call upper: it takes 1"),
    (value('try(bcrypt("a"), 1)'), "4:9", "cannot call bcrypt: corelet does not have it"),
    (value("1 / 0"), "4:7", "divide by zero"),
    (value("[1][1]"), "4:9", "no element 1"),
    (value("{for v in [1, 1] : v => v}"), "4:24", "comes twice"),
    (value('regex_replace("a", "(", "")'), "4:5", "not a regular expression"),
    ("variables { image = 1 }\n" + value("var.imgae"), "5:9", 'Did you mean "image"?'),
    ('variable "a" {}\n' + job(""), "1:1", "Pass -var a=VALUE"),
    ('variable "a" { type = "string" }\n' + job(""), "1:23", "without quotes"),
    ("locals {\na = local.b\nb = local.a\n}\n" + job(""), "2:1", "a -> b -> a"),
    (job("multiregion {}"), "2:1", "does not support multiregion"),
    (task("csi_plugin {}"), "3:1", "does not support CSI"),
    (job('group "g" {\nvolume "v" { type = "csi" }\n}'), "3:14", "does not support CSI"),
    (task("service {\nconnect {}\n}"), "4:1", "does not support Consul Connect"),
    ('{"Job": {\n"TaskGroup": []}}', "2:1", 'Did you mean "TaskGroups"?'),
    ('{"Priority": "1"}', "1:2", "expected a whole number"),
    ('{"Priority": true}', "1:2", "expected a whole number"),
    ('{"Update": {"Stagger": "1s"}}', "1:13", "nanoseconds"),
    ('{"Datacenters": ["a", 1]}', "1:23", "expected a string"),
    ('{"ID": "a", "id": "b"}', "1:13", "comes twice"),
    ('{"ID": "a",}', "1:12", "a key in double quotes"),
    ('{"Priority": NaN}', "1:14", "expected a number"),
    ('{"Job": {}, "Other": 1}', "1:13", 'beside "Job"'),
    ('{"Multiregion": {}}', "1:2", "does not support multiregion"),
]


@pytest.mark.parametrize(("text", "place", "words"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_is_placed_and_named(text, place, words):
    heading = complaint(text).splitlines()[0]
    assert heading.startswith(f"j:{place}: ")
    assert words in heading


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"cuont": "1"}, 'declares no such variable. Did you mean "count"?'),
        ({"count": "x"}, '<-var count>:1:1: expected a number, but found "x"'),
        ({"count": "0"}, 'variable "count" is not valid: Too few.'),
    ],
)
def test_a_bad_variable(variables, words):
    rule = 'validation {\ncondition = var.count > 0\nerror_message = "Too few."\n}'
    text = f'variable "count" {{\ntype = number\n{rule}\n}}\n' + job("")
    assert words in complaint(text, variables=variables)


def test_a_shown_line_is_short_and_harmless():
    text = complaint(job(f'meta = {{ a = "{"x" * 5000}\x1b[2J\u202e" ; "{"y" * 5000}" }}'))
    _, line, caret = text.split("\n")
    assert "\\x1b[2J\\u202e" in line
    assert len(line) < 200
    assert line[caret.index("^")] == ";"


def doubling(first, step):
    lines = "".join(f"l{n + 1} = {step.replace('X', f'local.l{n}')}\n" for n in range(45))
    return f"locals {{\nl0 = {first}\n{lines}}}\n" + job("")


def nested_dynamic(depth):
    inner = nested_dynamic(depth - 1) if depth else ""
    return f'dynamic "a" {{\nfor_each = range(999)\ncontent {{\n{inner}\n}}\n}}'


WIDE = 'format("%500000s", "")'
LIMITS = {
    "file size": ("#" * (1 << 20) + "\n", "1 MiB"),
    "brackets": (value("[" * 9999), "50 levels"),
    "blocks": ("a {\n" * 9999, "50 levels"),
    "strings": (value('"${' * 9999), "50 levels"),
    "conditionals": (value("a ? b : " * 9999), "50 levels"),
    "directives": (value('"' + "%{if a}" * 9999), "50 levels"),
    "splats": (value("a" + "[*]" * 9999), "50 levels"),
    "json": ('{"a":' * 9999, "50 levels"),
    "yaml": (value(f'yamldecode("{"[" * 999}")'), "50 levels"),
    "deep locals": (doubling("1", "[[X]]"), "50 levels"),
    "labels": (task(f"config {{\na {'b ' * 999}{{}}\n}}"), "50 levels"),
    "json objects": ('{"Spreads": [' + "{}," * 20000 + "{}]}", "20,000 objects"),
    "exponent": (value("1e999999999"), "300 digits"),
    "squaring": (doubling("10", "X * X"), "300 digits"),
    "range": (value("range(1e12)"), "1024"),
    "doubled text": (doubling('"ab"', '"${X}${X}"'), "cannot expand"),
    "shared lists": (doubling("1", "[X, X]"), "cannot expand"),
    "loops": (value("can(" + "[for a in range(999) : " * 3 + "1]]])"), "cannot expand"),
    "dynamic": (task(f"config {{\n{nested_dynamic(3)}\n}}"), "cannot expand"),
    "width": (value('format("%999999999d", 1)'), "cannot expand"),
    "indent": (value('indent(1e99, "a\\nb")'), "cannot expand"),
    "replace": (value(f'replace({WIDE}, "", {WIDE})'), "cannot expand"),
    "join": (value(f"join({WIDE}, range(999))"), "cannot expand"),
    "regex": (value(f'regex_replace({WIDE}, " *b| ", "")'), "cannot expand"),
    "product": (value("setproduct(range(999), range(999), range(999))"), "cannot expand"),
    "yaml aliases": (
        value(
            'yamldecode("- &a0 x'
            + "".join(f"\\n- &a{n + 1} [*a{n}, *a{n}]" for n in range(45))
            + '")'
        ),
        "cannot expand",
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_input_past_a_limit_is_refused(name):
    text, words = LIMITS[name]
    assert words in complaint(text)


@pytest.mark.parametrize(
    "expression",
    [
        "1" + " + 1" * 20000,
        "!" * 20000 + "true",
        f'regex_replace("{"a" * 5000}!", "^(a+)+$", "")',
        "-abs(" * 23 + "1" + " + 1 > 0 ? 1 : 2)" * 23,
        "[for a in [1] : 0 + " * 46 + "1" + "][0]" * 46,
    ],
    ids=["sum", "negation", "backtracking", "deep calls", "deep loops"],
)
def test_long_or_deep_input_within_the_limits_is_read(expression):
    assert parse_job(value(expression), filename="j").wire["ID"] == "j"


def read_or_refuse(text):
    with contextlib.suppress(JobFileError):
        parse_job(text, filename="j").to_json().encode()


FRAGMENTS = st.sampled_from(
    [*'{}[]()"\\\n.,:?=*-~ a1\0é', "${", "%{", "<<E\n", "for ", "null", "...", "/*", "=>"]
)


@settings(max_examples=500)
@given(st.sampled_from([*map(value, CASES), *(each[0] for each in MISTAKES)]), st.data())
def test_a_damaged_file_is_read_or_refused(text, data):
    start = data.draw(st.integers(0, len(text)))
    patch = "".join(data.draw(st.lists(FRAGMENTS, max_size=3)))
    read_or_refuse(text[:start] + patch + text[start + data.draw(st.integers(0, 3)) :])


ARGUMENTS = st.sampled_from(
    [
        *("null", "true", "0", "-1", "2", "0.5", "1e99", "-1e99", "[]", "{}", "[null, 1]"),
        *('""', '"a"', '"%v%d"', '"é\\n"', '"10.0.0.0/8"', '"2020-01-01T00:00:00Z"', '["a"]'),
        *("[[1], {}]", "[{a = 1}, {a = null}]", "{a = [1]}", "setunion([[1], [null]])"),
    ]
)


@settings(max_examples=1000)
@given(st.sampled_from(sorted(standard_functions(None))), st.lists(ARGUMENTS, max_size=3))
def test_a_function_of_anything_gives_a_value_or_is_refused(name, arguments):
    read_or_refuse(value(f"{name}({', '.join(arguments)})"))
