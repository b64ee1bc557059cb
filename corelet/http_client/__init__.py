"""Calls a JSON API, such as Consul's or Vault's. It loads its HTTP library at the first call."""

from corelet.http_client._address import Address, parse_address
from corelet.http_client._client import HttpClient, Reply
from corelet.http_client._errors import BadReplyError, HttpError, UnreachableError
from corelet.http_client._tls import TlsError, TlsSettings, load_tls
