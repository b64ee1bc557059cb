"""`client.alloc_dir` and `client.state_dir`."""

import pytest

from corelet.agent._data_dir import DataDir, DataDirError


def used(data):
    with data.locked():
        data.state.touch()
        (data.allocs / "an-allocation").mkdir(exist_ok=True)
    return data


@pytest.mark.parametrize(("setting", "part"), [("alloc_dir", "allocs"), ("state_dir", "private")])
@pytest.mark.parametrize(("before", "after"), [(None, "b"), ("a", "b"), ("a", None)])
def test_a_change_is_refused_until_the_files_follow(tmp_path, setting, part, before, after):
    old, new = (
        DataDir(tmp_path / "data", **{setting: name and tmp_path / name})
        for name in (before, after)
    )
    used(used(old))
    with pytest.raises(DataDirError, match=f"{getattr(old, part)}. Put client.{setting} back"):
        used(new)
    getattr(new, part).parent.mkdir(exist_ok=True)
    getattr(old, part).rename(getattr(new, part))
    used(used(new))


def test_what_another_program_left_in_the_usual_place_is_no_obstacle(tmp_path):
    (tmp_path / "alloc/nomads").mkdir(parents=True)
    used(used(DataDir(tmp_path, alloc_dir=tmp_path / "big/alloc")))


def test_two_agents_cannot_share_an_alloc_dir(tmp_path):
    first, second = (DataDir(tmp_path / name, alloc_dir=tmp_path / "big") for name in "ab")
    with first.locked(), pytest.raises(DataDirError, match="as alloc_dir: another corelet"):
        used(second)
