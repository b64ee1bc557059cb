"""The manual's links lead somewhere, and its lists are the code's."""

import re
import tomllib

import pytest

from corelet import drivers
from corelet.drivers import testing
from corelet.model import InvalidError, job_from_wire
from tests.support import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def links(page):
    """Each local link's file and anchor."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for target in re.findall(r"\]\(([^)\s]+)\)", text):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


def first_column(page, heading):
    """The names in backquotes that begin the rows of a section's tables."""
    section = (REPOSITORY / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"(?m)^\| (`[^|]*)\|", section)
    return sorted(name for cell in cells for name in re.findall("`(.+?)`", cell))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchors(path).count(anchor) != 1)
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = REPOSITORY / "README.md"
    assert set(PAGES) - {readme} - {path for path, _ in links(readme)} == set()


def test_every_page_that_the_code_names_exists():
    folders = ("corelet", "runtime", "hooks", "drivers", "cgroupslib", "examples")
    files = [path for folder in folders for path in (REPOSITORY / folder).rglob("*")]
    texts = [path.read_text() for path in files if path.suffix in (".py", ".hcl", ".service")]
    named = {name for text in texts for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def test_the_meta_keys_are_those_that_a_job_may_use():
    group = {"Name": "g", "Tasks": [{"Name": "t", "Driver": "exec"}]}
    with pytest.raises(InvalidError, match="corelet's keys are") as refusal:
        job_from_wire({"ID": "j", "Meta": {"corelet_unknown": ""}, "TaskGroups": [group]})
    known = re.findall(r"corelet_\w+", str(refusal.value).partition("keys are")[2])
    assert first_column("docs/job-files.md", "Meta keys") == sorted(known)


def test_the_public_names_are_those_that_the_packages_export():
    exported = sorted([*drivers.__all__, *testing.__all__])
    assert first_column("docs/writing-a-driver.md", "The public names") == exported


def test_the_dependencies_are_those_that_are_installed():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]

    def names(*lists):
        return sorted({re.match(r"[\w-]+", line)[0] for lines in lists for line in lines})

    page, extras = "docs/dependencies.md", project["optional-dependencies"].values()
    assert first_column(page, "Libraries") == names(project["dependencies"])
    assert first_column(page, "For development") == names(*extras)
