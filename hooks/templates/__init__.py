"""Renders a task's templates, and renders them again when what they read changes.

`consul` and `vault` are data sources that only an agent with those services imports.
"""

from corelet.hooks.templates._settings import Retry, TemplateSettings, Wait

__all__ = ["Retry", "TemplateSettings", "Wait"]
