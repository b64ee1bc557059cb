"""Serves the files in `static`, and no others."""

import functools
from pathlib import Path

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.api._guard import ApiRoute
from corelet.api._rules import PUBLIC

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {
    f"/ui/{path.relative_to(_STATIC)}": path for path in _STATIC.rglob("*") if path.suffix in _TYPES
}
_FILES |= dict.fromkeys(("/ui", "/ui/"), _STATIC / "index.html")
PAGE_PATHS = frozenset(_FILES)

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses any script's attempt to make markup from a string.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def page_routes() -> list[BaseRoute]:
    return [
        ApiRoute(url, functools.partial(_serve, path), needs=PUBLIC) for url, path in _FILES.items()
    ]


async def _serve(path: Path, request: Request) -> Response:
    content = await trio.to_thread.run_sync(path.read_bytes)
    return Response(content, headers=_HEADERS, media_type=_TYPES[path.suffix])
