"""The data source "vault": the secrets that templates read, with their leases."""

from corelet.hooks.templates.vault._source import VaultSources

__all__ = ["VaultSources"]
