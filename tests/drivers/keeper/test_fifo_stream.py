"""The keeper's reading of a FIFO, in the CRI's log format or as it is."""

import os

import pytest

from corelet.drivers.keeper._process import linux
from corelet.drivers.keeper._process.fifo_stream import FifoStream, LinePlace, split_lines
from corelet.drivers.keeper._process.logs import STREAMS, RotatedLog

LINES = (
    b"2026-01-02T03:04:05.123456789+00:00 stdout F one\n"
    b"2026-01-02T03:04:05Z stderr P tw\n"
    b"2026 is no header\n"
    b"2026-01-02T03:04:05.1-07:00 stderr F o\n"
    b"2026-01-02T03:04:05Z stdout F \n"
    b"2026-01-02T03:04:05Z stdout F 2026-01-02T03:04:05Z stderr F nested\n"
    b"\n"
    b"2026-01-02T03:04:05Z stdout P last\n"
)
TEXTS = [b"one\n2026 is no header\n\n2026-01-02T03:04:05Z stderr F nested\n\nlast", b"two\n"]


@pytest.mark.parametrize("size", [1, 2, 7, 50, len(LINES)])
def test_lines_are_split_the_same_however_they_arrive(size):
    place, texts = LinePlace(), [b"", b""]
    for start in range(0, len(LINES), size):
        place, more = split_lines(place, LINES[start : start + size])
        texts = [text + piece for text, piece in zip(texts, more, strict=True)]
    assert texts == TEXTS


@pytest.mark.parametrize(("only", "texts"), [(None, TEXTS), (0, [LINES, b""]), (1, [b"", LINES])])
def test_each_byte_is_logged_once_though_keepers_die(tmp_path, monkeypatch, only, texts):
    (folder := tmp_path / "logs").mkdir()
    spec = {"directory": str(folder), "prefix": "t", "disabled": False}
    spec |= {"max_files": 1, "max_file_bytes": 1 << 20}
    os.mkfifo(tmp_path / "fifo")
    fifo, checkpoint = os.open(tmp_path / "fifo", os.O_RDWR), linux.memfd_create("checkpoint")

    def pump_with_a_new_keeper():
        logs = [RotatedLog(spec, stream) for stream in STREAMS]
        stream = FifoStream(fifo, checkpoint, logs, only)
        try:
            stream.pump()
        finally:
            for one in stream, *logs:
                one.close()

    for start in range(0, len(LINES), 20):
        os.write(fifo, LINES[start : start + 20])
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(os, "readv", None)  # It has logged the chunk, and not yet taken it.
            pump_with_a_new_keeper()
        pump_with_a_new_keeper()
    os.close(fifo)
    os.close(checkpoint)
    paths = [folder / f"t.{stream}.0" for stream in STREAMS]
    assert [path.read_bytes() if path.exists() else b"" for path in paths] == texts
