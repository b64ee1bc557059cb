import json
import time
from pathlib import Path

import attrs
import pytest

from corelet.gotemplate import RenderError
from corelet.gotemplate.engine import render
from corelet.hooks import host_data_sources
from corelet.hooks.templates._inputs import TemplateInputs
from corelet.model import Registration
from corelet.registry import Catalogue, Variables
from tests.runtime.harness import MemoryStore, alloc, task

# Templates, each with what Nomad 1.11.3 rendered from the same service and variable.
NOMADS = json.loads(Path(__file__).with_name("nomad.json").read_text())
ITEMS = '{{ with nomadVar "nomad/jobs/j" }}%s{{ end }}'


@pytest.fixture
async def rendered():
    catalogue, variables = Catalogue(MemoryStore()), Variables(MemoryStore())
    names = {"namespace": "default", "node_id": "n", "datacenter": "dc1", "job_id": "w"}
    place = {"address": "127.0.0.1", "port": 29876, "tags": ("blue", "a")}
    catalogue.publish("a", "", [Registration(id="i", name="web", alloc_id="a", **names, **place)])
    await variables.put("default", "nomad/jobs/j", {"word": "hi", "a-b": "x y"})
    one = alloc(task("t"))
    one = attrs.evolve(one, job=attrs.evolve(one.job, id="j"))
    env = {"SECRET": "hunter2"}
    table = host_data_sources(catalogue, variables)
    sources = {name: give(one, "t") for name, give in table.items()}
    inputs = TemplateInputs(alloc=one, env=env, sources=sources)
    return lambda source, delimiters=("{{", "}}"), is_strict=False: render(
        source, delimiters, lambda query: json.loads(inputs.answer(query).json), is_strict=is_strict
    )


@pytest.mark.parametrize(("source", "text"), NOMADS, ids=range(len(NOMADS)))
async def test_it_renders_as_nomad_does(rendered, source, text):
    assert rendered(source) == text


async def test_a_variables_map_needs_no_with(rendered):
    """Nomad fails here, as its first pass has no variable yet."""
    source = '{{ (nomadVar "nomad/jobs/j").ItemsMap | toJSON }}'
    assert rendered(source) == '{"a-b":"x y","word":"hi"}'


async def test_metadata_is_encoded_as_a_struct_with_times_in_nanoseconds(rendered):
    [listed] = json.loads(rendered("{{ nomadVarList | toJSON }}"))
    assert list(listed)[:2] == ["Namespace", "Path"]
    year = time.gmtime(listed["CreateTime"] // 10**9).tm_year
    assert rendered(ITEMS % '{{ .Metadata.CreateTime.Time.UTC.Format "2006" }}') == str(year)


async def test_other_delimiters_and_text_that_only_looks_like_a_call(rendered):
    source = 'é {{ scratch.Get }}\r\n[[ scratch.Set "é" "a.B" ]][[ scratch.Get "é" ]]'
    assert rendered(source, ("[[", "]]")) == "é {{ scratch.Get }}\r\na.B"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\n" + ITEMS % "{{ .nope }}", "line 2: missing key or attribute 'nope'"),
        ('{{ (splitToMap "," "=" "a=b").c }}', "missing key or attribute 'c'"),
        ('{{ index (split "," "a") (env "SECRET") }}', "index cannot use"),
        ('{{ env "SECRET" | printf "[%s" | parseYAML }}', "parseYAML cannot use"),
        ('{{ parseYAML "&a [*a]" }}', "parseYAML cannot use"),
        ('{{ range nomadService "web" }}{{ .Prot }}{{ end }}', "no field .Prot"),
        ('{{ (env "SECRET").format }}', "no field .format"),
        ('{{ env "SECRET" | parseJSON }}', "parseJSON cannot use"),
        ('{{ env "SECRET" | sprig_fail }}', "sprig_fail cannot use"),
        ('{{ env "SECRET" | add 1 }}', "add cannot use"),
        ('{{ indent (env "SECRET") "" }}', "indent cannot use"),
        ('{{ range env "SECRET" }}{{ end }}', "range cannot iterate"),
        ('{{ executeTemplate (env "SECRET") }}', "names no template that is defined"),
        ('{{ define "a" }}{{ executeTemplate "a" }}{{ end }}{{ template "a" }}', "depth"),
        ('{{ sockaddr (env "SECRET") }}', "line 1: sockaddr failed$"),
        ('{{ sockaddr "GetPrivatIP" }}', "did you mean 'GetPrivateIP'"),
        ('{{ if false }}{{ key "a" }}{{ end }}', "'key' needs Consul"),
        ('{{ caLeaf "a" }}', "needs Consul Connect"),
        ('{{ mustEnv "NONE" }}', "empty or not set"),
        ('{{ sprig_env "HOME" }}', "no function 'sprig_env'"),
        ('{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}', "depth"),
        ('{{ range loop 9 }}{{ sprig_repeat 1000000 "x" }}{{ end }}', "output"),
        ("{{ " + "(" * 10_000 + "1" + ")" * 10_000 + " }}", "nesting limit"),
    ],
    ids=lambda text: text[:30],
)
async def test_an_error_says_where_and_why_but_shows_no_value(rendered, source, words):
    with pytest.raises(RenderError, match=words) as raised:
        rendered(source, is_strict=True)
    assert "hunter2" not in str(raised.value)
