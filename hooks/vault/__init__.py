"""Tokens and secrets from Vault. Only an agent that has a `vault` block imports this."""

from corelet.hooks.vault._fingerprint import VaultFingerprint
from corelet.hooks.vault._hook import VaultTokens
from corelet.hooks.vault._secrets import VaultSecrets
