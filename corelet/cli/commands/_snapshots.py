"""The commands that save, inspect and restore a snapshot."""

import os
import tempfile
import time
from pathlib import Path

from corelet.cli._flags import argument, command
from corelet.cli._format import CliError, fields, plural, say, say_json, say_sections, timestamp
from corelet.cli.client._api import Api, Wire
from corelet.cli.client._command import client_command, json_flag
from corelet.errors import ConflictError

_ROUTE = "operator/snapshot"
_COUNTED = {
    "Variables": "variable",
    "ACL Policies": "acl-policy",
    "ACL Roles": "acl-role",
    "ACL Tokens": "acl-token",
    "Signing Keys": "signing-key",
}


@client_command(unsupported="stale redact")
@argument("file", metavar="[FILE]", required=False, read=Path)
def save(api: Api, file: Path | None) -> None:
    """Save a lone host's jobs, variables, ACLs and keys in FILE, which only you can read."""
    file = file or Path(time.strftime("corelet-%Y%m%dT%H%M%SZ.snap", time.gmtime()))
    data = b"".join(api.stream(_ROUTE))
    summary = _summary(data)  # So that a bad one never replaces a good one.
    try:
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".snapshot") as folder:
            draft = Path(folder, "draft")
            draft.touch(mode=0o600)
            with draft.open("wb") as output:
                output.write(data)
                output.flush()
                os.fsync(output.fileno())
            draft.replace(file)
    except OSError as error:
        raise CliError(f"cannot write {file}: {error.strerror}. Name another file.") from None
    say_sections(f"Saved {file}, with {plural(summary['Jobs'], 'job')}.", _secrets(summary))


@command()
@argument("file", read=Path)
@json_flag
def inspect(file: Path, as_json: bool) -> None:
    """Check a snapshot, and show what it holds. It needs no agent."""
    summary = _summary(_read(file))
    if as_json:
        say_json(summary)
    else:
        say_sections(fields(summary | {"Time": timestamp(summary["Time"])}), _secrets(summary))


@client_command()
@argument("file", read=Path)
def restore(api: Api, file: Path) -> None:
    """Replace a lone host's jobs, variables, ACLs and keys with a snapshot's.

    Jobs that are unchanged keep running, and those that the snapshot lacks are purged.
    """
    summary = _summary(data := _read(file))
    api.without_timeout().upload(_ROUTE, data)
    when = timestamp(summary["Time"])
    say(f"Restored {plural(summary['Jobs'], 'job')}, as {summary['Node']!r} had them at {when}.")


def _read(file: Path) -> bytes:
    from corelet.scheduler.backup import MAX_SNAPSHOT_BYTES

    try:
        with file.open("rb") as source:
            data = source.read(MAX_SNAPSHOT_BYTES + 1)
    except OSError as error:
        raise CliError(f"cannot read {file}: {error.strerror}.") from None
    if len(data) > MAX_SNAPSHOT_BYTES:
        raise CliError(f"cannot read {file}: no snapshot has over {MAX_SNAPSHOT_BYTES} bytes.")
    return data


def _summary(data: bytes) -> Wire:
    from corelet.scheduler.backup import read_archive

    try:
        manifest, contents = read_archive(data)
    except ConflictError as error:
        raise CliError(str(error)) from None
    return {
        "Node": manifest.node_name,
        "Time": manifest.time_ns,
        "Format": manifest.format,
        "Namespaces": len(contents.namespaces),
        "Node Pools": len(contents.node_pools),
        "Jobs": len(contents.jobs),
        "Job Versions": sum(len(saved.versions) for saved in contents.jobs),
        **{title: len(contents.records.get(kind, ())) for title, kind in _COUNTED.items()},
    }


def _secrets(summary: Wire) -> str:
    held = ["every job's env, templates and source", plural(summary["Variables"], "variable")]
    if summary["Signing Keys"]:
        held.append("the key that signs workload identities")
    return (
        f"It is not encrypted. It holds in clear: {'; '.join(held)}.\n"
        f"Of {plural(summary['ACL Tokens'], 'ACL token')} it holds only hashes. It holds neither "
        "the operator's token, nor any token of Vault or Consul."
    )
