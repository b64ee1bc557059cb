import pytest
import trio

from corelet.hooks.storage import _file_mounts
from corelet.hooks.storage._beneath import Beneath
from corelet.hooks.storage._file_mounts import FileWriter

SCAN_S = 0.01


@pytest.fixture
def scans(monkeypatch):
    """When each scan began. A scan takes `SCAN_S`, and no other call takes any time."""
    began = []

    async def run_sync(function):
        if function is _file_mounts._read_mounts:
            began.append(trio.current_time())
            await trio.sleep(SCAN_S)
        return function()

    monkeypatch.setattr(trio.to_thread, "run_sync", run_sync)
    return began


async def test_allocations_that_are_written_in_turn_share_scans(scans, tmp_path, autojump_clock):
    writer, roots = FileWriter(), [tmp_path / str(number) for number in range(10)]

    async def rewrite(root):
        root.mkdir()
        (root / "file").write_text("old")
        asked_s = trio.current_time()
        await writer.write(Beneath(root), "file", b"new", mode=0o600)
        assert scans[-1] >= asked_s  # An earlier scan could miss a mount.

    async with trio.open_nursery() as nursery:
        for root in roots:
            nursery.start_soon(rewrite, root)
            await trio.sleep(1.5 * SCAN_S)
    assert len(scans) == 2
    assert {(root / "file").read_text() for root in roots} == {"new"}


async def test_one_allocations_files_are_written_without_a_pause(scans, tmp_path, autojump_clock):
    writer = FileWriter()
    for _ in range(4):  # The first finds no file, and so needs no scan.
        await writer.write(Beneath(tmp_path), "file", b"new", mode=0o600)
    assert scans == pytest.approx([0, SCAN_S, 2 * SCAN_S])
