"""SHA-256 from libsodium, which the store loads anyway. `hashlib` would add 5 MB of OpenSSL."""


def sha256(data: bytes) -> bytes:
    from nacl.bindings import crypto_hash_sha256  # Late, since most commands never hash.

    return crypto_hash_sha256(data)
