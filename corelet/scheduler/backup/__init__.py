"""Snapshots of all that a lone host's control plane was told. It is imported when needed."""

from corelet.scheduler.backup._archive import MAX_SNAPSHOT_BYTES, read_archive
from corelet.scheduler.backup._backup import Backup, Part
