"""The address templates of go-sockaddr, such as `{{ GetPrivateIP }}`.

They are used in the agent's configuration, and by the function `sockaddr`. This package is slow to
import, so import it only for a text that holds "{{".
"""

from corelet.gotemplate.sockaddr._language import AddressTemplateError, render_addresses

__all__ = ["AddressTemplateError", "render_addresses"]
