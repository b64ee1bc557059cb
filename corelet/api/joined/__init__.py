"""The API of a node that has joined Nomad servers. Only such a node imports it, and httpx."""

from corelet.api.joined._proxy import Proxy
from corelet.api.joined._routes import joined_routes
from corelet.api.joined._tokens import ClusterTokens
