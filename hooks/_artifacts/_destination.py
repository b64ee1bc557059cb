"""Where in the allocation an artifact goes."""

import posixpath
from collections.abc import Mapping

from corelet.hooks._artifacts._settings import FetchError
from corelet.hooks._renderer import RenderError
from corelet.hooks._template_files import place_of
from corelet.model import Artifact

_SEEN_IN_A_CHROOT = ("local", "secrets", "tmp")


def destination_of(
    artifact: Artifact, task: str, variables: Mapping[str, str], *, is_chroot: bool
) -> str:
    """The path from the allocation's directory."""
    written, source = artifact.relative_dest, artifact.getter_source
    if written == f"local/{posixpath.basename(source)}":  # The default of mode = "file".
        written = f"local/{posixpath.basename(source.partition('?')[0])}"
    try:
        path = place_of(written, task, variables, is_chroot=is_chroot)
    except RenderError as error:
        raise FetchError(f"its destination {error}") from None
    owner, _, rest = path.partition("/")
    if is_chroot and (owner, rest) == (task, "alloc"):
        return rest
    is_hidden = is_chroot and owner == task and rest.partition("/")[0] not in _SEEN_IN_A_CHROOT
    if is_hidden and "${" not in path:
        raise FetchError(
            "under this driver a task sees only /alloc, /local, /secrets and /tmp; "
            "give it a destination in local/"
        )
    return path
