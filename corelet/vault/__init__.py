"""What corelet asks of Vault, on behalf of tasks."""

from corelet.vault._claims import CLAIM_VARIABLES, claim_variables
from corelet.vault._client import Vault
from corelet.vault._errors import (
    DeniedError,
    NoSecretError,
    RefusedError,
    UnavailableError,
    VaultError,
)
from corelet.vault._secret import Auth, Secret
from corelet.vault._session import Session, Sessions
from corelet.vault._settings import VaultSettings
