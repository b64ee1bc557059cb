"""/v1/metrics: Nomad's metrics and corelet's own, as Prometheus text or as JSON."""

from corelet.api.metrics._routes import metrics_routes
