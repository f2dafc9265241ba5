"""Mock servers on the loopback address, which list what reaches them."""

import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONTENT = b"weights" * 100_000


class _Bucket(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        body = CONTENT if self.command in ("GET", "HEAD") else b""
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "1")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class _Database(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"ready")
        self.server.requests.extend(filter(None, [self.request.recv(100)]))


@contextmanager
def _serving(server):
    server.requests, server.daemon_threads = [], True
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def bucket(tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Bucket)
    server.host = f"localhost:{server.server_port}"
    server.url = f"http{'s' * bool(tls)}://{server.host}"
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    return _serving(server)


def database(path=None):
    if path:
        return _serving(socketserver.ThreadingUnixStreamServer(path, _Database))
    return _serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Database))
