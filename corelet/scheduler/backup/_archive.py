"""A snapshot's file: a gzipped tar of a manifest and the contents, both JSON. It blocks.

Nomad's servers take an archive only with members of other names, so they never load one of these.
"""

import gzip
import hashlib
import io
import tarfile
import zlib
from collections.abc import Iterator

import attrs
import msgspec

from corelet.errors import ConflictError
from corelet.model import from_plain, quote, to_plain
from corelet.scheduler.backup._contents import Contents

FORMAT = 1
MAX_SNAPSHOT_BYTES = 256 << 20  # Before compression.
_MANIFEST, _CONTENTS = "corelet-manifest.json", "corelet-contents.json"
_NOMADS_MEMBER = "meta.json"
_FRAMING_BYTES = 64 << 10


@attrs.frozen(kw_only=True)
class Manifest:
    format: int = FORMAT
    node_name: str
    time_ns: int
    sha256: str  # Of the contents.


def write_archive(contents: Contents, *, node_name: str, time_ns: int) -> bytes:
    encoded = msgspec.json.encode(to_plain(contents))
    if len(encoded) > MAX_SNAPSHOT_BYTES - _FRAMING_BYTES:
        raise ConflictError(
            f"cannot save a snapshot of over {MAX_SNAPSHOT_BYTES} bytes, since none would be "
            "restored. Purge dead jobs or large variables."
        )
    digest = hashlib.sha256(encoded).hexdigest()
    manifest = to_plain(Manifest(node_name=node_name, time_ns=time_ns, sha256=digest))
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz", compresslevel=6) as archive:
        for name, data in ((_MANIFEST, msgspec.json.encode(manifest)), (_CONTENTS, encoded)):
            info = tarfile.TarInfo(name)
            info.size, info.mode, info.mtime = len(data), 0o600, time_ns // 10**9
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def read_archive(data: bytes) -> tuple[Manifest, Contents]:
    """Check a snapshot's file and give what it holds, or raise `ConflictError`."""
    try:
        members = _members(data)
        if _NOMADS_MEMBER in members:
            raise _refusal(
                "it is one of Nomad's servers, which corelet cannot load. Submit its jobs instead"
            )
        if members.keys() != {_MANIFEST, _CONTENTS}:
            raise _refusal("it is not one. Give a file that `operator snapshot save` wrote")
        plain = msgspec.json.decode(members[_MANIFEST], type=dict)
        if plain.get("format") != FORMAT:
            raise _refusal(f"it has the format {quote(plain.get('format'))}. Use a newer corelet")
        manifest = from_plain(Manifest, plain)
        if hashlib.sha256(members[_CONTENTS]).hexdigest() != manifest.sha256:
            raise _refusal("its checksum is wrong. Use another copy")
        plain = msgspec.json.decode(members[_CONTENTS])
    except (OSError, EOFError, zlib.error, tarfile.TarError, ValueError, RecursionError) as error:
        raise _refusal(f"it is damaged, or is no snapshot ({error}). Use another copy") from None
    try:
        contents = from_plain(Contents, plain)
    except ValueError:  # Its text may quote a secret.
        raise _refusal("it holds what this release does not know. Use a newer corelet") from None
    if fault := next(_faults(contents), None):
        raise _refusal(f"it contradicts itself, as {fault}. Use another copy")
    return manifest, contents


def _members(data: bytes) -> dict[str, bytes]:
    with gzip.open(io.BytesIO(data)) as packed:
        whole = packed.read(MAX_SNAPSHOT_BYTES + 1)
    if len(whole) > MAX_SNAPSHOT_BYTES:
        raise _refusal(f"it unpacks to over {MAX_SNAPSHOT_BYTES} bytes. Use another copy")
    members = {}
    with tarfile.open(fileobj=io.BytesIO(whole), mode="r:") as archive:
        for _ in range(3):  # One more than it should have.
            if (info := archive.next()) and info.isreg() and not info.issparse():
                members[info.name] = whole[info.offset_data : info.offset_data + info.size]
    return members


def _faults(contents: Contents) -> Iterator[str]:
    namespaces, seen = {namespace.name for namespace in contents.namespaces}, set()
    if "default" not in namespaces:
        yield "it has no default namespace"
    for saved in contents.jobs:
        numbers = [version.number for version in saved.versions]
        if not numbers or numbers != sorted(set(numbers)):
            yield "a job's versions are out of order"
            continue
        job = saved.job
        groups = {
            (old.number, group.name) for old in saved.versions for group in old.job.task_groups
        }
        if job.namespace not in namespaces or (job.namespace, job.id) in seen:
            yield f"the job {quote(job.id)} is there twice, or in no namespace"
        if any((slot.version, slot.group) not in groups for slot in saved.finished):
            yield f"the job {quote(job.id)} has finished a group that it lacks"
        seen.add((job.namespace, job.id))


def _refusal(why: str) -> ConflictError:
    return ConflictError(f"cannot read the snapshot: {why}.")
