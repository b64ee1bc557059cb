"""Files on loopback, and archives to serve."""

import contextlib
import http.server
import io
import ssl
import tarfile
import threading
import zipfile

from tests.support import make_certificates


class Server(http.server.ThreadingHTTPServer):
    """`routes` gives, by path, the bytes or a function of the request's handler."""

    def __init__(self, context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if context else 'http'}://127.0.0.1:{self.server_port}"
        self.routes, self.requests = {}, []
        self.closing = threading.Event()

    def add_folder(self, prefix, folder):
        for path in filter(lambda one: one.is_file(), folder.rglob("*")):
            self.routes[f"{prefix}/{path.relative_to(folder)}"] = path.read_bytes()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        route = self.server.routes.get(self.path.partition("?")[0])
        with contextlib.suppress(ConnectionError):
            if callable(route):
                route(self)
            else:
                self.answer(404 if route is None else 200, route or b"")

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(context=None):
    with Server(context) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def tar(entries, compression=""):
    """Each entry is a name, with its bytes or with the fields of a `TarInfo`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in entries.items():
            fields = dict(content) if isinstance(content, dict) else {"data": content}
            data, entry = fields.pop("data", b""), tarfile.TarInfo(name)
            for field, value in ({"size": len(data)} | fields).items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def link(target):
    return {"type": tarfile.SYMTYPE, "linkname": str(target)}


def zip_of(entries):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def serving_as_trusted(folder, monkeypatch):
    """Serves over TLS, with a certificate from an authority that is made one of the host's."""
    files, context = make_certificates(folder), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files["cert"], files["key"])
    monkeypatch.setenv("SSL_CERT_FILE", files["ca"])
    return serving(context)
