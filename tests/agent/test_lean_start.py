"""The tuning of the interpreter. `integration/agent/test_loaded.py` has what a real agent loads."""

import inspect
import pkgutil
import subprocess
import sys
import textwrap

import pytest

from corelet.cli._lean_start import LATE

LIBRARY = """
    import heavy.part
    from heavy import other, EAGER
    from heavy.part import double
    from replaced import answer
    try:
        import hidden
    except ImportError:
        hidden = None
"""
POSTPONE = """
    import sys
    from corelet.cli._late_imports import postpone
    postpone(
        {"library": {"heavy.part", "heavy.other", "heavy.part.double"}},
        {"library": {"replaced.answer": 42, "hidden": None}},
    )
"""


def run(*scripts, cwd=None):
    code = "\n".join(map(textwrap.dedent, scripts))
    subprocess.run([sys.executable, "-c", code], cwd=cwd, check=True)


@pytest.fixture
def packages(tmp_path):
    (tmp_path / "heavy").mkdir()
    for path, text in {
        "library.py": textwrap.dedent(LIBRARY),
        "heavy/__init__.py": "EAGER = 1",
        "heavy/part.py": "SIZE = 3\ndef double(number): return 2 * number",
        "heavy/other.py": "SIZE = 4",
        "hidden.py": "",
    }.items():
        (tmp_path / path).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("use", "module"),
    [
        ("library.heavy.part.SIZE == 3", "heavy.part"),
        ("library.double(number=2) == 4", "heavy.part"),
        ("library.other.SIZE == 4", "heavy.other"),
    ],
)
def test_a_late_import_happens_at_the_first_use(packages, use, module):
    script = f"""
        import library
        loaded = lambda: {{name for name in sys.modules if name.startswith("heavy.")}}
        assert library.EAGER == 1 and not loaded()
        assert {use}
        assert loaded() == {{"{module}"}}
    """
    run(POSTPONE, script, cwd=packages)


def test_only_the_listed_package_is_given_something_else(packages):
    script = """
        import library, hidden, heavy.part
        assert (library.answer, library.hidden) == (42, None)
        assert hidden is sys.modules["hidden"] and heavy is sys.modules["heavy"]
    """
    run(POSTPONE, script, cwd=packages)


@pytest.mark.parametrize("name", sorted(LATE["corelet"]))
def test_what_our_own_code_gets_late_is_a_module_or_a_function(name):
    found = pkgutil.resolve_name(name)
    assert inspect.ismodule(found) or inspect.isfunction(found)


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
