"""Letting the gateway read HTTPS. A trial trusts an authority that is made for it alone.

The gateway checks the real server's certificate against what the trial's own code trusts.
"""

import hashlib
import os
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from autoprec.sandbox.cell_plan import CellPlan
from autoprec.sandbox.replacing import get_argument, replace

_BUNDLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
)
_HANDSHAKE = b"\x16\x03"


def prepare(plan: CellPlan, environment: Mapping[str, str]) -> dict[str, str]:
    """Make the authority. Returns the variables that have other programs trust it."""
    import trustme

    authority, variables = trustme.CA(), {}
    Path(plan.trial, "roots").mkdir()
    authority.cert_pem.write_to_path(f"{plan.trial}/authority")
    authority.private_key_pem.write_to_path(f"{plan.trial}/key")
    usual = environment.get(_BUNDLES[0]) or ssl.get_default_verify_paths().cafile or os.devnull
    for name in _BUNDLES:
        with suppress(OSError):
            own = Path(plan.folder, environment.get(name) or usual).read_bytes()
            variables[name] = _add_roots(plan, own + b"\n" + authority.cert_pem.bytes())
    settings, system = Path(plan.trial, "wgetrc"), Path("/etc/wgetrc")
    earlier = system.read_text() if system.exists() else ""
    settings.write_text(f"{earlier}\nca_certificate = {variables.get(_BUNDLES[0], usual)}\n")
    return variables | {"SYSTEM_WGETRC": str(settings)}


def install(plan: CellPlan) -> None:
    """Inside each Python process, whose contexts may have roots of their own."""
    load = ssl.SSLContext.load_verify_locations

    def note_roots(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if file := get_argument(args, kwargs, 1, "cafile"):
            _add_roots(plan, Path(os.fsdecode(file)).read_bytes())
        if isinstance(text := get_argument(args, kwargs, 3, "cadata"), str):
            _add_roots(plan, text.encode())

    def trust(original: Callable[..., Any], context: Any, /, *args: Any, **kwargs: Any) -> Any:
        load(context, f"{plan.trial}/authority")
        if context.verify_mode == ssl.CERT_NONE and (host := kwargs.get("server_hostname")):
            _unverified(plan, host).touch()
        return original(context, *args, **kwargs)

    replace("ssl:SSLContext.load_verify_locations", note_roots)
    for name in ("wrap_socket", "wrap_bio"):
        replace(f"ssl:SSLContext.{name}", trust)


def hello_from(client: socket.socket) -> bytes | None:
    """Its first record, if it speaks TLS. That is left to be read again."""
    if not (start := client.recv(5, socket.MSG_PEEK)).startswith(_HANDSHAKE):
        return None
    return client.recv(5 + int.from_bytes(start[3:], "big"), socket.MSG_PEEK | socket.MSG_WAITALL)


def server_name_in(hello: bytes) -> str | None:
    context, incoming, names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), []
    context.sni_callback = lambda _, name, __: names.append(name)
    incoming.write(hello)
    with suppress(ssl.SSLError):
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return next(iter(names), None)


def connect(plan: CellPlan, server: socket.socket, host: str) -> ssl.SSLSocket:
    context = ssl.create_default_context()
    for roots in Path(plan.trial, "roots").glob("*.pem"):
        context.load_verify_locations(roots)
    if _unverified(plan, host).exists():
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(server, server_hostname=host)


def accept(plan: CellPlan, client: socket.socket, host: str) -> ssl.SSLSocket:
    import trustme

    parts = (Path(plan.trial, name).read_bytes() for name in ("authority", "key"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA.from_pem(*parts).issue_cert(host).configure_cert(context)
    return context.wrap_socket(client, server_side=True)


def _add_roots(plan: CellPlan, roots: bytes) -> str:
    path = Path(plan.trial, "roots", f"{hashlib.sha256(roots).hexdigest()[:16]}.pem")
    if not path.exists():
        (draft := path.with_name(os.urandom(4).hex())).write_bytes(roots)
        draft.rename(path)
    return str(path)


def _unverified(plan: CellPlan, host: str | bytes) -> Path:
    return Path(plan.trial, f"{os.fsencode(host).hex()[:200]}.unverified")
