import socket
import stat

import pytest

from corelet.hooks import TaskApi
from corelet.model import Identity
from tests.runtime.harness import alloc, task

WITH_TOKEN = {"identity": Identity(env=True)}


async def test_a_task_with_no_token_gets_no_socket(setup_for):
    setup = setup_for(alloc(task("t")))
    setup.dirs.secrets.mkdir(parents=True)
    assert await TaskApi().prestart(setup) is setup
    assert list(setup.dirs.secrets.iterdir()) == []


@pytest.mark.parametrize("filesystem", ["none", "image"])
async def test_it_listens_before_the_start_and_until_the_end(setup_for, monkeypatch, filesystem):
    hook = TaskApi()
    setup = setup_for(alloc(task("t", fields=WITH_TOKEN), id="a" * 120), filesystem=filesystem)
    setup.dirs.secrets.mkdir(parents=True)
    monkeypatch.chdir(setup.dirs.secrets)
    folder = setup.dirs.secrets if filesystem == "none" else "/secrets"
    assert (await hook.prestart(setup)).env == {"NOMAD_UNIX_ADDR": f"unix://{folder}/api.sock"}
    with socket.socket(socket.AF_UNIX) as early, socket.socket(socket.AF_UNIX) as late:
        early.connect("api.sock")
        await hook.exited(setup.parent.alloc, setup.task)
        with pytest.raises(ConnectionRefusedError):
            late.connect("api.sock")


async def test_a_link_that_a_task_left_leads_nowhere(setup_for, tmp_path):
    hook, setup = TaskApi(), setup_for(alloc(task("t", fields=WITH_TOKEN)))
    (outside := tmp_path / "outside").mkdir(mode=0o700)
    setup.dirs.secrets.mkdir(parents=True)
    (link := setup.dirs.secrets / "api.sock").symlink_to(outside)
    await hook.prestart(setup)
    assert stat.S_ISSOCK(link.lstat().st_mode)
    link.unlink()
    setup.dirs.secrets.rmdir()
    setup.dirs.secrets.symlink_to(outside)
    await hook.prestart(setup)
    assert (list(outside.iterdir()), stat.S_IMODE(outside.stat().st_mode)) == ([], 0o700)
