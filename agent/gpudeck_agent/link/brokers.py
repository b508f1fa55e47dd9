"""The brokers that this agent may use, and how a connection to one is made."""

import os
import socket
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError

if TYPE_CHECKING:
    import ssl

_CONNECT_S = 3


class Link:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        # The one in use.
        self.url = connection.urls[0]
        needs_tls = any(url.startswith("https") for url in connection.urls)
        self._tls = _trust(connection.ca_file) if needs_tls else None

    def move_on(self) -> None:
        urls = self.connection.urls
        self.url = urls[(urls.index(self.url) + 1) % len(urls)]

    def dial(self, url: str) -> socket.socket:
        parts = urlsplit(url)
        tls = self._tls if parts.scheme == "https" else None
        address = parts.hostname, parts.port or (443 if tls else 80)
        plain = socket.create_connection(address, _CONNECT_S)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return tls.wrap_socket(plain, server_hostname=parts.hostname) if tls else plain


def _trust(ca_file: str | None) -> "ssl.SSLContext":
    import ssl

    try:
        return ssl.create_default_context(cafile=ca_file and os.path.expanduser(ca_file))
    except OSError as error:
        raise GpudeckError(f"Cannot use the certificate file {ca_file}: {error}.") from None
