"""docs/compatibility.md lists all that the code knows, no more, and gives each its true status."""

import inspect
import re
import typing
from fnmatch import fnmatchcase

import attrs

from corelet import api
from corelet.agent.config import _schema as settings
from corelet.api import metrics, node, server
from corelet.api.ui import overview
from corelet.jobspec._schema import LABEL, SCHEMA
from corelet.model import Job, Task
from corelet.model.validate._unsupported import _ALSO_ACCEPTED, REFUSED
from corelet.model.wire._job import _RECORDS, _schema
from tests.support import REPOSITORY

# What the page may say, for each thing that the code can tell.
WORKS = {"supported", "different"}
ACCEPTED = {*WORKS, "no effect"}
IN_PART, IGNORED, NEVER = {"different"}, {"no effect"}, {"refused"}


def listed(heading):
    """The status of each (place, name) in the section. A row with no place has that above it."""
    page = (REPOSITORY / "docs/compatibility.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    found, places = {}, []
    for row in re.findall(r"^\|(.*)\|$", section, re.M)[2:]:
        place, status, names, how = (cell.strip() for cell in row.split("|"))
        assert how or status != "different", f"{names}: the page does not say how"
        if place:
            places = re.findall("`(.+?)`", place) or [""]
        for key in ((place, name) for place in places for name in re.findall("`(.+?)`", names)):
            assert key not in found, f"{key} is listed twice"
            found[key] = status
    return found


def check(page, code):
    assert sorted(code.keys() - page.keys()) == [], "the page lacks these"
    assert sorted(page.keys() - code.keys()) == [], "the code lacks these"
    assert {key: code[key] for key in page if page[key] not in code[key]} == {}


def job_fields(block, table, cls):
    """Follows the schema and the model side by side, and enters no block that is refused."""
    for field in SCHEMA[table]:
        key = (block, field.wire if field.hcl == "-" else field.hcl)
        name, type_ = _schema(cls).get(field.wire.lower(), (None, None))
        if field.hcl == LABEL:
            continue
        if field.shape == "refused":
            yield key, NEVER
        elif field.is_shorthand:  # A block of this kind is handed down to the tasks.
            yield key, NEVER if field.hcl in REFUSED[Task].values() else ACCEPTED
        elif field.wire in _RECORDS.get(cls, "").split():
            yield key, IGNORED
        elif name is None or name in REFUSED.get(cls, ()):
            yield key, IN_PART if (cls, name) in _ALSO_ACCEPTED else NEVER
        else:
            yield key, ACCEPTED
            if field.type in SCHEMA:
                inner = next(filter(attrs.has, (type_, *typing.get_args(type_))))
                yield from job_fields(field.hcl, field.type, inner)


def served_routes():
    for package in (api, metrics, node, overview, server):
        for make in (
            getattr(package, name) for name in dir(package) if re.fullmatch("[a-z]+_routes", name)
        ):
            parameters = inspect.signature(make).parameters.values()
            for route in make(*(None for one in parameters if one.default is one.empty)):
                path = re.sub(r"\{(\w+).*?\}", r":\1", route.path)
                for method in {*getattr(route, "methods", ["GET"])} - {"HEAD", "POST"}:
                    yield method, "/ui" if path.startswith("/ui") else path.removeprefix("/v1/")


def test_the_job_specification():
    check(listed("Job specification"), dict(job_fields("job", "Job", Job)))


def test_the_agents_settings():
    page = {".".join(key).lstrip("."): status for key, status in listed("Agent settings").items()}
    code = dict.fromkeys(settings.SETTINGS, WORKS)
    code |= dict.fromkeys(settings.WITHOUT_EFFECT, IGNORED) | dict.fromkeys(settings.REFUSED, NEVER)
    check(page, code)


def test_the_routes():
    page, served = listed("HTTP API"), dict.fromkeys(served_routes(), WORKS)
    check({key: status for key, status in page.items() if status != "refused"}, served)
    for (method, pattern), status in page.items():
        if status == "refused":
            paths = [path for its_method, path in served if method in ("", its_method)]
            assert [path for path in paths if fnmatchcase(path, pattern)] == []
