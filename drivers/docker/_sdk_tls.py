"""Makes the SDK trust the certificates that Docker's own client does.

From Python 3.13 on, its library refuses an authority that lists no key usage, and Docker's manual
shows how to make just such a one.
"""

import ssl
from typing import Any

from requests.adapters import HTTPAdapter


class TlsAdapter(HTTPAdapter):
    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*arguments, **options)
        # A new one each time, since each connection loads the certificates into it, in its thread.
        return host, {**pool, "ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
