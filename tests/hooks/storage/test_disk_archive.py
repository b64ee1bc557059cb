import io
import os
import tarfile

import attrs
import pytest

from corelet.hooks.storage import disk_archive
from corelet.hooks.storage.disk_archive import MAX_DEPTH, pack, unpack
from corelet.model import Allocation, job_from_wire
from tests.model.jobs import job

OLD = Allocation(id="old", job=job_from_wire(job()), group_name="g", resources={})
NEW = attrs.evolve(OLD, id="new", previous_id="old")


@pytest.fixture
def old(tmp_path):
    for folder in ("alloc/data", "alloc/logs", "t/local", "t/secrets"):
        (tmp_path / "old" / folder).mkdir(parents=True)
    return tmp_path / "old"


def copy(old):
    unpack(io.BytesIO(b"".join(pack(old, OLD))), new := old.with_name("new"), NEW)
    return new


def test_only_the_disk_is_copied_with_its_modes_times_and_links(old):
    big, odd = os.urandom(600_000), os.fsdecode(b"\xff" + b"n" * 200)
    (old / "alloc/data" / odd).write_bytes(big)
    (program := old / "t/local/program").write_text("x")
    program.chmod(0o4751)
    os.utime(program, (1000, 1000))
    (old / "t/local/link").symlink_to("../secrets")
    (old / "t/secrets/token").write_text("secret")
    os.mkfifo(old / "t/local/fifo")
    new = copy(old)
    names = sorted(str(path.relative_to(new)) for path in new.rglob("*") if path.name != odd)
    assert names == ["alloc", "alloc/data", "t", "t/local", "t/local/link", "t/local/program"]
    assert (new / "alloc/data" / odd).read_bytes() == big
    status = (new / "t/local/program").stat()
    assert (status.st_mode & 0o7777, status.st_mtime) == (0o751, 1000)
    assert os.readlink(new / "t/local/link") == "../secrets"


def test_the_senders_failure_reaches_the_receiver(old):
    (deepest := old / "alloc/data" / "/".join("d" * (MAX_DEPTH - 1))).mkdir(parents=True)
    copy(old)
    (deepest / "d").mkdir()
    with pytest.raises(OSError, match="its node cannot read them: its folders are nested over"):
        copy(old)


def test_files_that_would_fill_the_disk_are_refused(old, monkeypatch):
    (old / "alloc/data/file").write_text("x")
    monkeypatch.setattr(disk_archive, "SPARE_BYTES", 2**62)
    with pytest.raises(OSError, match="no room"):
        copy(old)


@pytest.mark.parametrize(
    "name", ["t/local/../../../planted", "t/local/out/planted", "t/local/file"]
)
def test_no_entry_is_written_outside(tmp_path, name):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for link, target in (("out", tmp_path), ("file", tmp_path / "planted")):
            info = tarfile.TarInfo(f"t/local/{link}")
            info.type, info.linkname = tarfile.SYMTYPE, str(target)
            archive.addfile(info)
        archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(OSError, match=r"outside|leads out|exists"):
        unpack(io.BytesIO(stream.getvalue()), tmp_path / "new", NEW)
    assert not (tmp_path / "planted").exists()
