import re

from tests.support import REPOSITORY


def test_the_guide_shows_the_example_as_it_is():
    guide = (REPOSITORY / "docs/writing-a-driver.md").read_text()
    example = REPOSITORY / "examples/corelet-driver-bubblewrap"
    files = "".join(path.read_text() for path in [*example.glob("*.py"), *example.glob("*.toml")])
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", guide, re.S)
    assert blocks and [block for block in blocks if block not in files] == []
