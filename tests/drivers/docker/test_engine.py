import gc
import os
from operator import methodcaller

import pytest

from corelet.drivers.docker._config import PluginConfig
from corelet.drivers.docker._engine import Engine, NoAnswerError


def test_a_call_to_an_engine_that_has_died_leaves_no_descriptor(tmp_path, request):
    engine = Engine(PluginConfig(endpoint=f"unix://{tmp_path}/gone.sock"))
    gc.collect()
    gc.disable()  # The agent collects seldom.
    request.addfinalizer(gc.enable)
    before = os.listdir("/proc/self/fd")
    with pytest.raises(NoAnswerError):
        engine._call("ask", methodcaller("ping"), "1.41")
    assert os.listdir("/proc/self/fd") == before
