"""The key that encrypts and authenticates saved values. It has a file of its own."""

import json
import os
from pathlib import Path

import attrs
from nacl import bindings
from nacl.exceptions import CryptoError

_KEY_BYTES = bindings.crypto_aead_xchacha20poly1305_ietf_KEYBYTES
_NONCE_BYTES = bindings.crypto_aead_xchacha20poly1305_ietf_NPUBBYTES


@attrs.frozen
class Key:
    """The secret with which one file's values are encrypted."""

    _secret: bytes = attrs.field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "Key | None":
        """Read the key, or give None if the file is missing or holds none."""
        try:
            secret = bytes.fromhex(path.read_text(encoding="ascii"))
        except (FileNotFoundError, ValueError):
            return None
        return cls(secret) if len(secret) == _KEY_BYTES else None

    @classmethod
    def create(cls, path: Path) -> "Key":
        """Make a new key, which is durable before anything is encrypted with it."""
        secret = os.urandom(_KEY_BYTES)
        draft = new_private_file(path)
        draft.write_text(secret.hex() + "\n")
        if path.exists():  # It might yet be mended, and be the key of a copy.
            path.rename(f"{path}.damaged")
        replace_durably(draft, path)
        return cls(secret)

    def encrypt(self, text: bytes, *place: object) -> bytes:
        """Encrypt a value. It decrypts only for the same `place`, so none can pass for another."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + bindings.crypto_aead_xchacha20poly1305_ietf_encrypt(
            text, json.dumps(place).encode(), nonce, self._secret
        )

    def decrypt(self, stored: bytes, *place: object) -> bytes | None:
        """Decrypt a row of any type. Gives None unless this key encrypted it, for that place."""
        try:
            return bindings.crypto_aead_xchacha20poly1305_ietf_decrypt(
                stored[_NONCE_BYTES:],
                json.dumps(place).encode(),
                stored[:_NONCE_BYTES],
                self._secret,
            )
        except (CryptoError, TypeError, ValueError):
            return None

    def digest(self, text: bytes) -> str:
        """Hash a text with the key, so that nobody can test a guess at a password in it."""
        return bindings.crypto_generichash_blake2b_salt_personal(
            text, key=self._secret, person=b"job id", digest_size=16
        ).hex()


def new_private_file(target: Path) -> Path:
    """Make an empty file of mode 0600, which is to take the place of `target`."""
    draft = Path(f"{target}.new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600, exist_ok=False)
    return draft


def replace_durably(draft: Path, target: Path) -> None:
    _sync(draft)
    _sync(target.parent)  # Whatever was moved out of its way stays so.
    draft.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
