import contextlib
import os
import socket
import tempfile
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.drivers.keeper._process import linux
from corelet.drivers.keeper._process.logs import STREAMS, RotatedLog
from corelet.drivers.keeper._process.sources import (
    FifoSource,
    FramedSource,
    Framing,
    drain,
    split_frames,
)
from tests.drivers.keeper.support import frame, log_files, logged, make_run, numbers


def open_log(run, stream="stdout"):
    spec = attrs.asdict(run.logs) | {"directory": str(run.logs.directory)}
    return contextlib.closing(RotatedLog(spec, stream))


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(st.lists(st.integers(0, 24), max_size=60), st.integers(1, 300), st.booleans())
def test_files_keep_every_byte_stay_in_size_and_end_with_a_line(lengths, chunk, through_fifo):
    text = "".join("x" * length + "\n" for length in lengths)
    with tempfile.TemporaryDirectory() as base:
        run = make_run(Path(base), max_files=1000, max_file_bytes=100)
        with open_log(run) as log:
            fifo = FifoSource(f"{base}/fifo", log)
            for piece in pieces(text.encode(), chunk):
                if through_fifo:
                    os.write(fifo.fd, piece)
                    drain(fifo)
                else:
                    log.write(piece)
            os.close(fifo.fd)
        assert logged(run) == text
        for content in (path.read_text() for path in log_files(run)):
            assert 50 <= len(content) <= 100 or text.endswith(content)
            assert content.endswith("\n")


def test_a_line_longer_than_a_file_is_split(tmp_path):
    run = make_run(tmp_path, max_file_bytes=10)
    with open_log(run) as log:
        log.write(b"x" * 25)
    assert [path.stat().st_size for path in log_files(run)] == [10, 10, 5]


def test_the_lowest_files_go_and_a_restart_appends_to_the_highest(tmp_path):
    run = make_run(tmp_path, max_files=2, max_file_bytes=8)
    with open_log(run) as log:
        log.write(b"1234567\n" * 10 + b"a\n")
    with open_log(run) as log:
        log.write(b"b\n")
    contents = {path.name: path.read_text() for path in log_files(run)}
    assert contents == {"task.stdout.9": "1234567\n", "task.stdout.10": "a\nb\n"}


def test_a_deleted_log_is_made_again(tmp_path):
    run = make_run(tmp_path)
    with open_log(run) as log:
        log.write(b"old\n")
        log_files(run)[0].unlink()
        log.write(b"new\n")
    assert logged(run) == "new\n"


@pytest.mark.parametrize(
    "plant",
    [os.symlink, os.link, lambda _, path: os.mkfifo(path), lambda _, path: os.mkdir(path)],
    ids=["link", "hard link", "fifo", "directory"],
)
def test_what_a_task_plants_under_the_logs_name_is_passed_over(tmp_path, plant):
    run = make_run(tmp_path)
    (tmp_path / "other").write_text("untouched")
    plant(tmp_path / "other", run.logs.directory / "task.stdout.0")
    with open_log(run) as log:
        log.write(b"line\n")
    assert (run.logs.directory / "task.stdout.1").read_text() == "line\n"
    assert (tmp_path / "other").read_text() == "untouched"


def test_rotation_does_not_follow_a_link_in_the_directorys_place(tmp_path):
    run = make_run(tmp_path, max_file_bytes=8)
    (tmp_path / "other").mkdir()
    with open_log(run) as log:
        log.open()
        run.logs.directory.rename(tmp_path / "moved")
        run.logs.directory.symlink_to(tmp_path / "other")
        log.write(b"1234567\n" * 3)
    assert list((tmp_path / "other").iterdir()) == []


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=20))), st.integers(1, 40))
def test_frames_may_arrive_in_any_pieces(frames, size):
    place, found = Framing(), [b"", b""]
    for piece in pieces(b"".join(frame(*one) for one in frames), size):
        place, payloads = split_frames(place, piece)
        found = [old + new for old, new in zip(found, payloads, strict=True)]
    assert found == [b"".join(data for kind, data in frames if kind == n) for n in (1, 2)]


class KilledError(Exception):
    pass


@pytest.mark.parametrize("written", [0, 7, 150, None])
def test_a_successor_logs_a_half_handled_chunk_once(tmp_path, monkeypatch, written):
    run = make_run(tmp_path, max_files=100, max_file_bytes=64)
    data = frame(2, b"error\n") + frame(1, numbers(100).encode())
    ours, engine = socket.socketpair()
    with ours, engine, open(linux.memfd_create("checkpoint")) as checkpoint:

        @contextlib.contextmanager
        def source():
            with open_log(run, STREAMS[0]) as out, open_log(run, STREAMS[1]) as err:
                made = FramedSource(ours.fileno(), checkpoint.fileno(), [out, err])
                with contextlib.closing(made):
                    yield made, out

        with source() as (first, out):
            engine.sendall(data[:30])
            first.pump()
            engine.sendall(data[30:250])

            def write_and_die(payload):
                RotatedLog.write(out, payload[:written])
                raise KilledError

            monkeypatch.setattr(out, "write", write_and_die)
            with pytest.raises(KilledError):
                first.pump()
        for rest in (b"", data[250:]):
            engine.sendall(rest)
            with source() as (successor, _):
                drain(successor)
    assert (logged(run), logged(run, "stderr")) == (numbers(100), "error\n")
