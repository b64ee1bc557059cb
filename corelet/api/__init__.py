"""Nomad's HTTP API."""

from corelet.api._agent_routes import agent_routes
from corelet.api._client_routes import client_routes
from corelet.api._identity_routes import identity_routes
from corelet.api._serve import ApiHandle, serve_api
from corelet.api._settings import ApiLimits, ApiSettings, ApiStartError, TlsSettings
from corelet.api._tokens import HostTokens, Workloads
from corelet.api.cores import Exclusions, core_routes
from corelet.api.metrics import metrics_routes
from corelet.api.ui import page_routes
