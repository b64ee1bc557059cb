"""A renewed identity reaches a task that has its file mounted on its own."""

import os
import subprocess

from corelet.hooks import AllocSetup, Identities, TaskSetup
from tests.cluster.conftest import site  # noqa: F401 - A fixture.
from tests.cluster.scripted import wire_alloc
from tests.support import require


async def test_a_mount_of_the_token_shows_the_new_one(site, autojump_clock, tmp_path):  # noqa: F811
    require(os.geteuid() == 0, "only root can mount")

    async def write_token():
        parent = AllocSetup(alloc=site.alloc("a"), directory=tmp_path, emit=print)
        rest = {"node": site.node, "capabilities": None, "is_first_run": True, "emit": print}
        setup = TaskSetup(parent=parent, task=parent.alloc.group.tasks[0], **rest)
        await Identities(site.cluster.signer, site.store).prestart(setup)

    (secrets := tmp_path / "t/secrets").mkdir(parents=True)
    (mounted := tmp_path / "mounted").touch()
    async with site.agent():
        await site.place(wire_alloc("a", task={"Identity": {"File": True}}))
        await write_token()
        subprocess.run(["mount", "--bind", secrets / "nomad_token", mounted], check=True)
        try:
            await site.change("a", SignedIdentities={"t": "renewed"})
            await write_token()
            assert mounted.read_text() == "renewed"
        finally:
            subprocess.run(["umount", mounted], check=True)
