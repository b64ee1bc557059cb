"""The search for the process behind a TCP connection."""

import os
import socket

import pytest

from corelet.api import _callers


def call(listener):
    with socket.create_connection(listener.getsockname()), listener.accept()[0] as served:
        return _callers.tcp_caller(*_callers.tcp_owner(served))


def test_a_process_that_calls_again_is_found_without_a_search(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        first = call(listener)
        monkeypatch.setattr(os, "listdir", lambda path: pytest.fail(f"listed {path}"))
        assert call(listener) == first
    assert first.uid == os.geteuid()
