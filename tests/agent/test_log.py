import contextlib
import io
import json
import threading

import structlog

from corelet.agent._log import MAX_WAITING_ENTRIES, Log

HOSTILE = 'a\n2026 [ERROR] forged \x1b[2J\u202e\ud800 "x"=y'


def emit(log, method, message, **fields):
    with contextlib.suppress(structlog.DropEvent):
        log(None, method, {"event": message, **fields})


def lines_of(*entries, level="info", as_json=False):
    stream = io.BytesIO()
    log = Log(stream.write, level=level, as_json=as_json)
    with log.writing():
        for method, message, fields in entries:
            emit(log, method, message, **fields)
    return stream.getvalue().decode().splitlines()


def test_text_has_the_level_the_message_and_the_fields():
    (line,) = lines_of(("warning", "cpus reserved", {"cpus": "1-2,4", "why": "a b", "n": 3}))
    assert line.partition(" ")[2] == '[WARN]  cpus reserved cpus=1-2,4 why="a b" n=3'


def test_a_tasks_text_stays_on_its_line_and_off_the_terminal():
    (line,) = lines_of(("info", HOSTILE, {"task": HOSTILE}))
    assert line.isprintable()
    assert json.loads(line.partition(" task=")[2]) == HOSTILE


def test_json_gives_back_what_was_logged():
    (line,) = lines_of(("error", HOSTILE, {"task": HOSTILE}), as_json=True)
    entry = json.loads(line)
    assert (entry["@level"], entry["@message"], entry["task"]) == ("error", HOSTILE, HOSTILE)


def test_entries_below_the_level_are_left_out():
    entries = [(method, method, {}) for method in ("debug", "info", "warning", "exception")]
    assert [line.split()[2] for line in lines_of(*entries, level="warn")] == [
        "warning",
        "exception",
    ]
    assert lines_of(*entries, level="off") == []


def test_a_stuck_reader_costs_entries_and_never_a_wait():
    is_stuck, is_free, is_drained = threading.Event(), threading.Event(), threading.Event()
    written = []

    class Stream:
        def write(self, data):
            is_stuck.set()
            is_free.wait()
            written.append(data.decode())
            if len(written) > MAX_WAITING_ENTRIES:
                is_drained.set()

    log = Log(Stream().write, level="info", as_json=False)
    with log.writing():
        emit(log, "info", "first")
        is_stuck.wait()
        for _ in range(MAX_WAITING_ENTRIES + 7):
            emit(log, "info", "more")
        is_free.set()
        is_drained.wait()
        emit(log, "info", "last")
    assert written[-2].endswith("dropped entries that nothing read count=7\n")
    assert written[-1].endswith("last\n")
