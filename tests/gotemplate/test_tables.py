import subprocess
import sys
from pathlib import Path

from corelet.gotemplate import LOOKUPS
from corelet.gotemplate._functions import PURE_FUNCTIONS
from corelet.hooks import host_data_sources

LOOKUP_FUNCTIONS = [name for lookup in LOOKUPS.values() for name in lookup.functions]


def test_no_two_functions_share_a_name():
    names = [*LOOKUP_FUNCTIONS, *PURE_FUNCTIONS]
    assert len(names) == len(set(names))


def test_a_lone_host_has_every_data_source_that_a_lookup_names():
    named = {lookup.source for lookup in LOOKUPS.values()} - {None, "consul", "vault"}
    assert named == host_data_sources(None, None).keys()


def test_the_manual_lists_every_function():
    manual = (Path(__file__).parents[2] / "docs/files.md").read_text()
    own = [name for name in PURE_FUNCTIONS if not name.startswith("sprig_") and name != "index"]
    unlisted = [
        name
        for name in (*LOOKUP_FUNCTIONS, *own)
        if f"`{name}`" not in manual and f"`{name} " not in manual
    ]
    assert unlisted == []


def test_checking_a_template_loads_nothing_of_consul_or_vault():
    script = """
import sys
import corelet.agent._templates
from corelet.gotemplate.engine import check_syntax
check_syntax("{{ nomadServices }}", ("{{", "}}"))
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "corelet.hooks.templates._hook" in loaded
    assert [name for name in loaded if {"consul", "vault", "sockaddr"} & {*name.split(".")}] == []
