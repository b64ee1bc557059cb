"""The tuning of the interpreter. `integration/agent/test_loaded.py` has what a real agent loads."""

import hashlib
import subprocess
import sys
import textwrap

import pytest

from corelet.hashing import sha256

PREPARE = """
    import builtins, sys
    usual = builtins.__import__
    from corelet.cli._lean_imports import import_lean
    from corelet.cli._lean_start import prepare_interpreter
    prepare_interpreter()
    import_lean("starlette.routing")
    import shutil, starlette.exceptions, starlette.routing, structlog, trio
"""


def run(*scripts):
    subprocess.run([sys.executable, "-c", "\n".join(map(textwrap.dedent, scripts))], check=True)


def test_what_a_library_was_spared_is_loaded_when_it_is_needed():
    script = """
        assert not {"asyncio", "hashlib", "http.client", "pickle", "ssl"} & sys.modules.keys()
        assert starlette.exceptions.HTTPException(405).detail == "Method Not Allowed"
        assert len(starlette.responses.token_hex(4)) == 8
        import ssl
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trio.SSLStream(trio.StapledStream(None, None), context, server_side=True)
        async def endpoint(request): ...
        assert starlette._utils.is_async_callable(endpoint)
        import asyncio
        asyncio.run(structlog.get_logger().ainfo("a driver may use this"))
    """
    run(PREPARE, script)


def test_a_driver_imports_as_usual():
    script = """
        assert builtins.__import__ is usual
        assert "rich" not in sys.modules
        import rich
    """
    run(PREPARE, script)


@pytest.mark.parametrize("text", [b"", b"abc", bytes(range(256)) * 9])
def test_the_lighter_sha256_is_the_usual_one(text):
    assert sha256(text) == hashlib.sha256(text).digest()


def test_a_traceback_has_its_source_though_generated_code_keeps_none():
    run("""
        import linecache, traceback
        from corelet.cli._lean_start import prepare_interpreter
        prepare_interpreter()
        from corelet.cgroupslib import CpuSet
        assert not [name for name in linecache.cache if name.startswith("<attrs")]
        try:
            CpuSet.parse("x")
        except ValueError:
            assert "raise ValueError" in traceback.format_exc()
        else:
            raise SystemExit(1)
    """)


def test_an_import_leaves_the_interpreter_alone():
    settings = "(gc.get_threshold(), sys.getswitchinterval(), __import__)"
    run(f"import gc, sys; old = {settings}; import corelet.agent; assert old == {settings}")
