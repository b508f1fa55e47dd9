"""One kept-alive HTTP connection, which the loop can wait on beside others.

httpx has no such request, and would add a quarter to the agent's memory.
"""

import json
import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlsplit

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from gpudeck.errors import Refused, Unreachable
from gpudeck.models.access import VERSION_HEADER
from gpudeck_agent.link.brokers import Link

JSON, BYTES = "application/json", "application/octet-stream"
Body = bytes | Iterable[bytes]

_READ_BYTES = 2**16
_MARK = VERSION_HEADER.lower().encode()


class _Answer:
    """Takes the parser's calls."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.is_a_brokers = self.has_head = self.is_complete = self.closes = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.is_a_brokers |= name.lower() == _MARK
        self.closes |= (name.lower(), value.lower()) == (b"connection", b"close")

    def on_headers_complete(self) -> None:
        self.has_head = True

    def on_body(self, part: bytes) -> None:
        self.parts.append(part)

    def on_message_complete(self) -> None:
        self.is_complete = True


class Channel:
    """For one thread. Each method raises Unreachable or Refused, and may then be tried again."""

    def __init__(self, link: Link, timeout_s: float) -> None:
        self._link, self._timeout_s = link, timeout_s
        self._url = self._prefix = self._headers = ""
        self._socket: socket.socket | None = None

    def call(self, method: str, path: str, body: Body, kind: str = JSON) -> bytes:
        self.send(method, path, body, kind)
        return self.receive()

    def send(self, method: str, path: str, body: Body, kind: str = JSON) -> None:
        with self._explained():
            connection = self._open()
            head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}Content-Type: {kind}"
            if isinstance(body, bytes):
                connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
                return
            connection.sendall(f"{head}\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
            for chunk in filter(None, body):
                connection.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            connection.sendall(b"0\r\n\r\n")

    def fileno(self) -> int:
        """After `send`, readable once the answer begins."""
        assert self._socket
        return self._socket.fileno()

    def receive(self) -> bytes:
        return b"".join(self._answer())

    def download(self, path: str) -> Iterator[bytes]:
        self.send("GET", path, b"")
        return self._answer()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _open(self) -> socket.socket:
        if self._socket and self._url == self._link.url and not _was_closed(self._socket):
            return self._socket
        self.close()
        self._url, token = self._link.url, self._link.connection.token
        parts = urlsplit(self._url)
        self._prefix = quote(parts.path, safe="/%")
        self._headers = f"Host: {parts.netloc.rpartition('@')[2]}\r\n"
        self._headers += f"Authorization: Bearer {token}\r\n" if token else ""
        self._socket = connection = self._link.dial(self._url)
        if parts.scheme == "https":
            # TLS sends its session tickets unasked; unread, they would pass for an answer.
            connection.sendall(f"GET {self._prefix}/livez HTTP/1.1\r\n{self._headers}\r\n".encode())
            self.receive()
        connection.settimeout(self._timeout_s)
        return connection

    def _answer(self) -> Iterator[bytes]:
        answer = _Answer()
        parser = HttpResponseParser(answer)
        with self._explained():
            while not answer.has_head:
                parser.feed_data(self._read())
            status = parser.get_status_code()
            if not answer.is_a_brokers:
                raise self._foreign()
            while not answer.is_complete:
                if status < 300:
                    yield from answer.parts
                    answer.parts = []
                parser.feed_data(self._read())
            if status >= 300:
                raise _failure(status, b"".join(answer.parts))
        if answer.closes:
            self.close()
        yield from answer.parts

    def _read(self) -> bytes:
        if not (self._socket and (data := self._socket.recv(_READ_BYTES))):
            raise ConnectionError
        return data

    def _foreign(self) -> Unreachable:
        return Unreachable(
            f"Another program, not a gpudeck broker, answers at {self._url}; "
            "check the address and port."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, HttpParserError | HttpParserUpgrade):
                raise self._foreign() from None
            if isinstance(error, OSError | UnicodeError):
                raise Unreachable(_sentence(self._url, error)) from None
            raise


def _was_closed(connection: socket.socket) -> bool:
    """Between two requests, only the broker's leaving makes it readable."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def _sentence(url: str, error: Exception) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"The certificate of {url} is not trusted; set GPUDECK_CA_FILE to it."
    usual = "it did not answer in time" if isinstance(error, TimeoutError) else "it hung up"
    cause = (getattr(error, "strerror", None) or usual).lower()
    return f"Cannot reach the broker at {url} ({cause})."


def _failure(status: int, body: bytes) -> Refused | Unreachable:
    try:
        detail = str(json.loads(body)["detail"])
    except (ValueError, LookupError, TypeError):
        detail = f"The broker answered HTTP {status}; see its log."
    return Unreachable(detail) if status >= 500 else Refused(detail, status)
