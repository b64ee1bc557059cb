"""What each of Vault's lookups asks for, and the answer that a template gets."""

from collections.abc import Mapping
from typing import Any

from corelet.gotemplate import Answer, Query
from corelet.terminal import one_line
from corelet.vault import Secret, Session


def name_of(query: Query) -> str:
    """Name the query as Nomad does. A write's arguments are left out, as they may be secret."""
    verb = {"vault_list": "list", "vault_certificate": "pki"}.get(query[0])
    return f"vault.{verb or ('write' if is_write(query) else 'read')}({one_line(query[1])})"


def is_write(query: Query) -> bool:
    return query[0] == "vault_certificate" or len(query) > 2


async def fetch(session: Session, query: Query) -> Secret:
    kind, path, *pairs = query
    if kind == "vault_list":
        return Secret(data={"keys": list(await session.list(path))})
    if not is_write(query):
        return await session.read(path)
    body = dict(pair.split("=", 1) for pair in pairs if pair)
    return await session.write(path, body, may_be_kv=kind != "vault_certificate")


def answer_of(query: Query, secret: Secret) -> Answer:
    if query[0] == "vault_list":
        return Answer.of(secret.data["keys"])
    if query[0] == "vault_certificate":
        return Answer.of(_certificate(secret.data))
    auth, wrapping = secret.auth, secret.wrap_info
    fields = {
        "RequestID": secret.request_id,
        "LeaseID": secret.lease_id,
        "LeaseDuration": secret.lease_duration,
        "Renewable": secret.renewable,
        "Data": dict(secret.data),
        "Warnings": list(secret.warnings),
        "Auth": auth
        and {
            "ClientToken": auth.client_token,
            "Accessor": auth.accessor,
            "Policies": list(auth.policies),
            "Metadata": dict(auth.metadata),
            "LeaseDuration": auth.lease_duration,
            "Renewable": auth.renewable,
        },
        "WrapInfo": wrapping
        and {
            "Token": wrapping.get("token", ""),
            "TTL": wrapping.get("ttl", 0),
            "CreationTime": wrapping.get("creation_time", ""),
            "WrappedAccessor": wrapping.get("wrapped_accessor", ""),
        },
    }
    # Reading the same secret again must not count as a change.
    return Answer.of(fields, identity=fields | {"RequestID": ""})


def _certificate(data: Mapping[str, Any]) -> dict[str, object]:
    def pem(text: object) -> str:
        return f"{text.strip()}\n" if isinstance(text, str) and text else ""

    chain = data.get("ca_chain")
    return {
        "Cert": pem(data.get("certificate")),
        "Key": pem(data.get("private_key")),
        "CA": pem(data.get("issuing_ca")),
        "CAChain": list(map(pem, chain)) if isinstance(chain, list) else [],
    }
