"""One kept-alive HTTP connection. It is built on http.client, since httpx would add a quarter to
the agent's memory and most of a millisecond to each report."""

import http.client
import json
import os
import select
import socket
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from urllib.parse import urlsplit

from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.wire.access import VERSION_HEADER

JSON, BYTES = "application/json", "application/octet-stream"
Body = bytes | Iterable[bytes] | None

_CONNECT_S = 3
_CHUNK_BYTES = 2**18


class Link:
    """The brokers that this agent may use, and the one that it uses now."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.url = connection.urls[0]
        if any(url.startswith("https") for url in connection.urls):
            _trust(connection.ca_file)

    def move_on(self) -> None:
        urls = self.connection.urls
        self.url = urls[(urls.index(self.url) + 1) % len(urls)]


class Channel:
    """For one thread. Each method raises Unreachable or Refused, and may then be tried again."""

    def __init__(self, link: Link, timeout_s: float) -> None:
        self._link, self._timeout_s = link, timeout_s
        self._url = self._prefix = ""
        self._http: http.client.HTTPConnection | None = None

    def call(self, method: str, path: str, body: Body = None, kind: str = JSON) -> bytes:
        self.send(method, path, body, kind)
        return self.receive()

    def send(self, method: str, path: str, body: Body = None, kind: str = JSON) -> None:
        headers = {"Content-Type": kind}
        if token := self._link.connection.token:
            headers["Authorization"] = f"Bearer {token}"
        with self._explained():
            self._open().request(method, self._prefix + path, body, headers)

    def fileno(self) -> int:
        """After `send`, readable once the answer begins."""
        assert self._http and self._http.sock
        return int(self._http.sock.fileno())

    def receive(self) -> bytes:
        with self._explained():
            return self._response().read()

    def download(self, path: str) -> Iterator[bytes]:
        self.send("GET", path)
        with self._explained():
            response = self._response()
            while chunk := response.read(_CHUNK_BYTES):
                yield chunk
            if response.length:
                raise http.client.IncompleteRead(b"")

    def close(self) -> None:
        if self._http:
            self._http.close()
            self._http = None

    def _open(self) -> http.client.HTTPConnection:
        known = self._http
        if known and known.sock and self._url == self._link.url and not _was_closed(known.sock):
            return known
        self.close()
        self._url = self._link.url
        parts = urlsplit(self._url)
        self._prefix = parts.path
        if parts.scheme == "https":
            context = _trust(self._link.connection.ca_file)
            self._http = http.client.HTTPSConnection(
                parts.hostname or "", parts.port or 443, timeout=_CONNECT_S, context=context
            )
            # TLS sends its session tickets unasked; unread, they would pass for an answer.
            self._http.request("GET", f"{self._prefix}/livez")
            self._http.getresponse().read()
        else:
            self._http = http.client.HTTPConnection(
                parts.hostname or "", parts.port or 80, timeout=_CONNECT_S
            )
        if not self._http.sock:
            self._http.connect()
        self._http.sock.settimeout(self._timeout_s)
        return self._http

    def _response(self) -> http.client.HTTPResponse:
        assert self._http
        response = self._http.getresponse()
        if response.getheader(VERSION_HEADER) is None:
            raise Unreachable(
                f"Another program, not a gpudeck broker, answers at {self._url} "
                f"(HTTP {response.status}); check the address and port."
            )
        if response.status >= 500:
            raise Unreachable(_detail(response))
        if response.status >= 300:
            raise Refused(_detail(response), response.status)
        return response

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError:
            self.close()
            raise Unreachable(
                f"The certificate of {self._url} is not trusted; set GPUDECK_CA_FILE to it."
            ) from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            self.close()
            raise Unreachable(
                f"Cannot reach the broker at {self._url} ({_cause(error)})."
            ) from None
        except BaseException:
            self.close()
            raise


def _was_closed(connection: socket.socket) -> bool:
    """Between two requests, only the broker's leaving makes it readable."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return (getattr(error, "strerror", None) or "it hung up").lower()


def _detail(response: http.client.HTTPResponse) -> str:
    try:
        return str(json.loads(response.read(2**16))["detail"])
    except (ValueError, LookupError, TypeError):
        return f"The broker answered HTTP {response.status}; see its log."


@cache
def _trust(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file and os.path.expanduser(ca_file))
    except OSError as error:
        raise GpudeckError(f"Cannot use the certificate file {ca_file}: {error}.") from None
