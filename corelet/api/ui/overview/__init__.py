"""The routes that only the page reads. They are the same on a lone host and on a joined node."""

from corelet.api.ui.overview._routes import overview_routes
