"""The data source "consul": the keys and the catalogue that templates read."""

from corelet.hooks.templates.consul._source import ConsulSources

__all__ = ["ConsulSources"]
