"""Checks of the blocks that give a workload its identities, tokens and secrets."""

import posixpath
import re

from corelet.model._job import TaskGroup
from corelet.model._problem import Problem, quote
from corelet.model._services import Identity, Service, Vault
from corelet.model._task import Secret, Task
from corelet.model.validate._checking import (
    Problems,
    at_most,
    check_each,
    check_signal,
    check_unique_names,
    in_range,
    one_of,
    under,
)

MAX_IDENTITIES = MAX_SECRETS = 100  # In one task.
_IDENTITY_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_SECRET_NAME = re.compile(r"[A-Za-z0-9_]{1,128}")
_BUILT_IN_PROVIDERS = ("nomad", "vault")


def check_credentials(block: TaskGroup | Task) -> Problems:
    yield from check_each(_check_service, block.services, "Services")
    if isinstance(block, TaskGroup):
        return
    yield from under(_check_identity(block.identity), "Identity")
    if block.identity.ttl_ns > 0:
        message = "cannot give the default identity a ttl: remove it, or name the identity"
        yield Problem(("Identity", "TTL"), message)
    yield from at_most(MAX_IDENTITIES, len(block.identities), "Identities")
    yield from check_each(_check_identity, block.identities, "Identities")
    for index, identity in enumerate(block.identities):
        if identity.name == "default":
            message = "cannot have two default identities: name one of them"
            yield Problem(("Identities", index, "Name"), message)
    if block.vault:
        yield from under(_check_vault(block.vault), "Vault")
    yield from at_most(MAX_SECRETS, len(block.secrets), "Secrets")
    yield from check_unique_names(block.secrets, "Secrets")
    yield from check_each(lambda secret: _check_secret(secret, block), block.secrets, "Secrets")


def _check_service(service: Service) -> Problems:
    if (identity := service.identity) is None:
        return
    if service.provider == "nomad":
        message = 'cannot give an identity to a service with provider = "nomad": remove one of them'
        yield Problem(("Identity",), message)
    if not identity.audience:
        message = 'cannot sign an identity for nobody: set aud, such as ["consul.io"]'
        yield Problem(("Identity", "Audience"), message)
    yield from under(in_range(identity, "ttl_ns", 0), "Identity")


def _check_identity(identity: Identity) -> Problems:
    if not _IDENTITY_NAME.fullmatch(identity.name):
        fix = "use up to 128 letters, digits, dashes and underscores"
        yield Problem(("Name",), f"cannot name an identity {quote(identity.name)}: {fix}")
    if "" in identity.audience:
        yield Problem(("Audience",), "cannot use a blank audience: remove it from aud")
    yield from in_range(identity, "ttl_ns", 0)
    yield from one_of(identity, "change_mode", ("", "noop", "restart", "signal"))
    if identity.change_mode == "signal":
        yield from check_signal(identity, "change_signal")
    elif identity.change_signal:
        message = 'cannot use change_signal without change_mode = "signal": set that, or remove it'
        yield Problem(("ChangeSignal",), message)
    if path := identity.filepath:
        if not identity.file:
            yield Problem(("Filepath",), "cannot use filepath with no file: set file = true")
        if posixpath.normpath(f"task/{path}").partition("/")[0] == "..":
            fix = 'give a path in the allocation, such as "secrets/token.jwt"'
            yield Problem(("Filepath",), f"cannot write an identity to {quote(path)}: {fix}")


def _check_vault(vault: Vault) -> Problems:
    yield from one_of(vault, "change_mode", ("noop", "restart", "signal"))
    if vault.change_mode == "signal":
        yield from check_signal(vault, "change_signal")


def _check_secret(secret: Secret, task: Task) -> Problems:
    name = quote(secret.name)
    if not _SECRET_NAME.fullmatch(secret.name):
        fix = "use up to 128 letters, digits and underscores"
        yield Problem(("Name",), f"cannot name a secret {name}: {fix}")
    if not secret.path:
        yield Problem(("Path",), f"cannot read the secret {name} from nowhere: set path")
    if not secret.provider:
        yield Problem(("Provider",), f'cannot read the secret {name}: set provider = "vault"')
    elif secret.provider in _BUILT_IN_PROVIDERS:
        if secret.env:
            message = f"cannot use env with the provider {quote(secret.provider)}: remove it"
            yield Problem(("Env",), message)
    elif secret.config:
        message = f"cannot use config with the provider {quote(secret.provider)}: use env"
        yield Problem(("Config",), message)
    if secret.provider == "vault" and task.vault is None:
        message = f"cannot read the secret {name} with no Vault token: add a vault block"
        yield Problem(("Provider",), message)
