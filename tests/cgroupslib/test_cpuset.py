import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.cgroupslib import NO_CPUS, CpuSet

ids = st.frozensets(st.integers(0, 20) | st.integers(0, 8191), max_size=30)


@pytest.mark.parametrize(
    ("text", "members", "printed"),
    [
        ("", [], ""),
        ("\n", [], ""),
        ("0-3,8\n", [0, 1, 2, 3, 8], "0-3,8"),
        ("5, 1-2 ,2,0\r\n", [0, 1, 2, 5], "0-2,5"),
        ("7-7", [7], "7"),
    ],
)
def test_list_syntax(text, members, printed):
    cpus = CpuSet.parse(text)
    assert (list(cpus), str(cpus)) == (members, printed)


@pytest.mark.parametrize(
    "text", ["3-1", "x", "1,,2", "1,", "-1", "1-", "1 2", "0-99999999999", "٣"]
)
def test_a_bad_list_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match=r"cannot read .* such as 0-3,8"):
        CpuSet.parse(text)


@pytest.mark.parametrize("id_", [-1, 65536])
def test_an_id_out_of_range_is_refused(id_):
    with pytest.raises(ValueError, match=f"cannot use {id_} as a cpu id"):
        CpuSet.of([id_])
    assert id_ not in NO_CPUS


@given(ids)
def test_printing_and_parsing_agree(members):
    cpus = CpuSet.of(members)
    assert CpuSet.parse(str(cpus)) == cpus
    assert (list(cpus), len(cpus), bool(cpus)) == (sorted(members), len(members), bool(members))


@given(ids, ids)
def test_operations_are_those_of_sets(left, right):
    a, b = CpuSet.of(left), CpuSet.of(right)
    assert set(a | b) == set(CpuSet.union([a, b])) == left | right
    assert set(a & b) == left & right
    assert set(a - b) == left - right
    assert (a <= b) == (left <= right)
    assert {id_ for id_ in right if id_ in a} == left & right
