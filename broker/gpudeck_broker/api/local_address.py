"""Works out the address and the certificate for a client on the broker's own machine."""

import socket
import ssl
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpudeck_broker.api.server import Tls

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_HANDSHAKE_ROUNDS = 4


class LocalAddress(NamedTuple):
    """The broker's URL on its own machine and, if its certificate is self-signed, that file."""

    url: str
    ca_file: str | None = None


def local_address(host: str, port: int, tls: Tls | None) -> LocalAddress:
    """Return the address for a broker that listens on `host`, by a name in its certificate."""
    loopback = _LOOPBACK_BY_WILDCARD.get(host)
    if tls is None:
        return LocalAddress(_url("http", loopback or host, port))
    # A certificate is for the machine's name, and seldom for its loopback address too.
    names = [socket.getfqdn(), socket.gethostname(), loopback] if loopback else [host]
    if loopback or host in _LOOPBACK_BY_WILDCARD.values():
        names.append("localhost")
    for name in names:
        if _vouches_for_itself(tls, name):
            return LocalAddress(_url("https", name, port), str(Path(tls.cert).absolute()))
    return LocalAddress(_url("https", names[0], port))


def _url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _vouches_for_itself(tls: Tls, name: str) -> bool:
    """Tell whether a client that trusts only the certificate's own file would accept `name`.

    The standard library cannot read a certificate's fields, so this tries a handshake in memory.
    """
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with suppress(ssl.SSLError, ValueError):
        serving.load_cert_chain(tls.cert, tls.key)
        server = serving.wrap_bio(to_server, to_client, server_side=True)
        trusting = ssl.create_default_context(cafile=tls.cert)
        client = trusting.wrap_bio(to_client, to_server, server_hostname=name)
        for _ in range(_HANDSHAKE_ROUNDS):
            with suppress(ssl.SSLWantReadError):
                client.do_handshake()
                return True
            with suppress(ssl.SSLWantReadError):
                server.do_handshake()
    return False
