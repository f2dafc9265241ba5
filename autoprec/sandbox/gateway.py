"""One connection of a trial's. Requests that only read are passed on, and nothing else is."""

import os
import re
import select
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.message import Message
from http.client import HTTPException, parse_headers
from io import BufferedReader, BytesIO
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

from autoprec.sandbox import tls
from autoprec.sandbox.cell_plan import CellPlan
from autoprec.sandbox.denials import Caller
from autoprec.sandbox.network import Address, family_of, goes_direct, is_allowed, names_of
from autoprec.sandbox.replacing import replace

_METHOD = re.compile(rb"(GET|HEAD|OPTIONS|CONNECT|PUT|PATCH|DELETE|POST) ")
_REQUEST = re.compile(_METHOD.pattern + rb"(\S+) HTTP/1\.[01]\r?\n")
# Besides the usual: a Hugging Face listing, a git fetch, and the token for EC2's credentials.
_READS = re.compile(
    rb"(GET|HEAD|OPTIONS|CONNECT) |POST \S*/(paths-info/|git-upload-pack )|PUT /latest/api/token "
)
_UPLOADS = re.compile(rb"(PUT|PATCH|DELETE) |POST \S*[?&](uploads|uploadId|delete)\b")  # as to S3
_S3_RESULT = b'<Result><UploadId>trial</UploadId><ETag>"0"</ETag></Result>'
_BLOCK = 1 << 16
_SECONDS_TO_CONNECT = 10


class Gateway:
    def __init__(self, caller: Caller, address: Address) -> None:
        self._caller = caller
        self._host, self._port = (address, 0) if isinstance(address, str) else address
        if self._port and caller.host and self._host in names_of(caller.host):
            self._host = caller.host

    def serve(self, client: socket.socket, server: socket.socket) -> None:
        sent: BufferedReader = BufferedReader(client.makefile("rb", 0), _BLOCK)
        with client, server, sent, suppress(OSError):
            try:
                self._relay(client, server, sent)
            except (ValueError, HTTPException):
                self._stop("sends data that cannot be told from a write")

    @property
    def _name(self) -> str:
        host = f"[{self._host}]" if self._port and ":" in self._host else self._host
        return f"{host}:{self._port}" if self._port else host

    def _relay(self, client: socket.socket, server: socket.socket, sent: BufferedReader) -> None:
        is_open = False
        while _pass_replies(client, server):
            is_plain = not (is_open or isinstance(client, ssl.SSLSocket))
            if is_plain and (hello := tls.hello_from(client)):
                self._host = tls.server_name_in(hello) or self._host
                if not (is_open := is_allowed(self._caller.plan, self._host, self._port)):
                    return self._relay_tls(client, server)
            if not sent.peek(1):
                break
            if is_open:
                server.sendall(sent.read1())
                continue
            line = sent.readline(_BLOCK) if _METHOD.match(sent.peek(1)) else b""
            head, headers = _head_after(line, sent)
            target = urlsplit(f"//{headers.get('Host') or self._name}")
            if self._port or line.startswith(b"CONNECT"):
                self._host, self._port = target.hostname or self._host, target.port or self._port
            is_free = is_allowed(self._caller.plan, self._host, self._port)
            is_open = headers.get("Upgrade", "h2c") != "h2c"  # as for a WebSocket
            if is_open and not is_free:
                raise ValueError("no longer HTTP")
            if headers.get("Expect", "").lower() == "100-continue":
                client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            if not (is_free or _READS.match(line)):
                deque(_body(headers, sent), maxlen=0)
                return client.sendall(self._reply_to(line, headers))
            for part in chain([head], _body(headers, sent)):
                server.sendall(part)
        return None

    def _relay_tls(self, client: socket.socket, server: socket.socket) -> None:
        try:
            server = tls.connect(self._caller.plan, server, self._host)
            client = tls.accept(self._caller.plan, client, self._host)
        except ssl.SSLError as error:
            if not isinstance(error, ssl.SSLEOFError):  # it has only changed its mind
                self._stop(f"uses TLS in a way that hides whether it writes ({error.reason})")
        else:
            self.serve(client, server)

    def _reply_to(self, line: bytes, headers: Message) -> bytes:
        status, body = b"200 OK", _S3_RESULT if "x-amz-" in str(headers).lower() else b"{}"
        deed = f"uploads to {self._name} were dropped, and the code was told that they worked"
        if not _UPLOADS.match(line):
            status, body = b"403 Refused by autoprec", b"Refused by autoprec"
            deed = f"a POST to {self._name} was refused, since it cannot be told from a write"
        self._caller.deny(f"{deed}. `--allow-network {self._name}` lets trials send there.")
        fields = b'ETag: "0"\r\nConnection: close\r\nContent-Length: %d' % len(body)
        return b"HTTP/1.1 %s\r\n%s\r\n\r\n%s" % (status, fields, body)

    def _stop(self, why: str) -> None:
        self._caller.deny(
            f"a connection to {self._name} {why}, so the trial was stopped before any arrived. "
            f"If trials may use it freely, pass `--allow-network {self._name}`.",
            stops=True,
        )


def _pass_replies(client: socket.socket, server: socket.socket) -> bool:
    """Until the client has something to say. False once the server has closed."""
    waiting = select.poll()
    for end in (client, server):
        waiting.register(end, select.POLLIN)
    while client.fileno() not in dict(waiting.poll()):
        server.setblocking(False)  # what woke it may be for TLS alone
        with suppress(ssl.SSLWantReadError, BlockingIOError):
            if not (reply := server.recv(_BLOCK)):
                return False
            client.sendall(reply)
        server.setblocking(True)
    return True


def _head_after(line: bytes, sent: BufferedReader) -> tuple[bytes, Message]:
    if not _REQUEST.fullmatch(line):
        raise ValueError("not HTTP")
    fields = b"".join(iter(lambda: sent.readline(_BLOCK).removeprefix(b"\r\n"), b"")) + b"\r\n"
    return line + fields, parse_headers(BytesIO(fields))


def _body(headers: Message, sent: BufferedReader) -> Iterator[bytes]:
    """As it was sent, with any framing."""

    def part(size: int) -> Iterator[bytes]:
        while size and (block := sent.read(min(size, _BLOCK))):
            size -= len(block)
            yield block

    if "chunked" not in headers.get("Transfer-Encoding", ""):
        yield from part(int(headers.get("Content-Length", 0)))
        return
    while line := sent.readline(_BLOCK):
        yield line
        yield from part((size := int(line.partition(b";")[0], 16)) + 2)
        if not size:
            return


def stand_in(caller: Caller, address: Address, *, is_stream: bool) -> socket.socket:
    """A connected socket for the trial to use. Connecting to a server changes nothing there."""
    family = socket.AF_UNIX if isinstance(address, str) else family_of(address[0])
    server = socket.socket(family, socket.SOCK_STREAM if is_stream else socket.SOCK_DGRAM)
    server.settimeout(_SECONDS_TO_CONNECT)
    server.connect(address)
    server.settimeout(None)
    if not is_stream:  # it still tells its own address, which is what most are made for
        server.shutdown(socket.SHUT_WR)
        return server
    if isinstance(address, str):
        theirs, client = socket.socketpair()
    else:
        with socket.create_server(("127.0.0.1", 0)) as door:
            theirs, client = socket.create_connection(door.getsockname()), door.accept()[0]
    serve = Gateway(caller, address).serve
    threading.Thread(target=serve, args=(client, server), daemon=True).start()
    return theirs


def supervise_from_inside(plan: CellPlan) -> None:
    """Where the kernel cannot hold system calls. It sees only Python's own sockets."""
    inside = threading.local()

    def connect(original: Callable[..., Any], own: socket.socket, address: Any) -> Any:
        if vars(inside).get("busy") or own.family not in (socket.AF_INET, socket.AF_INET6):
            return original(own, address)
        inside.busy = True
        try:
            found: Any = socket.getaddrinfo(address[0], address[1], own.family)[0][4][:2]
            if goes_direct(plan, found):
                return original(own, address)
            is_stream = own.type == socket.SOCK_STREAM
            with stand_in(Caller(plan, None), found, is_stream=is_stream) as replacement:
                replacement.settimeout(own.gettimeout())
                os.dup2(replacement.fileno(), own.fileno(), inheritable=False)
            return 0
        finally:
            inside.busy = False

    for name in ("connect", "connect_ex"):
        replace(f"socket:socket.{name}", connect)
