import pytest

from corelet.agent._log_file import LogFile, LogFileSettings

START_NS = 1_800_000_000 * 10**9


def written(tmp_path, lines, *, step_s=1, **settings):
    times = iter(range(START_NS, START_NS + 10**16, step_s * 10**9))
    file = LogFile(LogFileSettings(path=tmp_path / "a.log", **settings), lambda: next(times))
    for line in lines:
        file.write(line)
    return [path.read_bytes() for path in sorted(tmp_path.iterdir())]


@pytest.mark.parametrize(
    ("max_files", "kept"), [(0, [b"12", b"34", b"56"]), (2, [b"34", b"56"]), (-1, [])]
)
def test_a_full_file_is_rotated_and_the_oldest_go(tmp_path, max_files, kept):
    (tmp_path / "a-mine.log").write_bytes(b"other")
    lines = [b"%d" % number for number in range(1, 8)]
    assert written(tmp_path, lines, rotate_bytes=2, max_files=max_files) == [*kept, b"other", b"7"]


def test_a_file_is_rotated_after_a_day_by_default(tmp_path):
    assert written(tmp_path, [b"a", b"b", b"c"], step_s=10 * 3600) == [b"ab", b"c"]


def test_a_new_agent_appends_and_counts_what_is_there(tmp_path):
    (tmp_path / "a.log").write_bytes(b"old")
    assert written(tmp_path, [b"1", b"2"], rotate_bytes=4) == [b"old1", b"2"]


def test_a_file_that_logrotate_moved_is_made_again(tmp_path):
    file = LogFile(LogFileSettings(path=tmp_path / "a.log"))
    (tmp_path / "a.log").rename(tmp_path / "a.log.1")
    file.write(b"new")
    assert (tmp_path / "a.log").read_bytes() == b"new"
    assert not (tmp_path / "a.log").stat().st_mode & 0o007
