"""The agent's HTTP requests to the broker, whose protocol is in `gpudeck.models.agent`.

The agent only ever dials out. senders.py decides when to send, and what to do after a failure.
"""

import os
import ssl
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import quote

import httpx

from gpudeck.client.proxies import explain_foreign_answer, proxy_for
from gpudeck.connection import VERSION_HEADER, Connection
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.agent import Heartbeat, LogSize, Orders, Report, Welcome
from gpudeck.models.base import Message
from gpudeck.version import __version__

_CONNECT_TIMEOUT_S = 3
REQUEST_TIMEOUT_S = 15
_HEARTBEAT_TIMEOUT_WITH_STANDBY_S = 4
_DOWNLOAD_TIMEOUT_S = 30
# A fetch goes only as fast as the user's terminal takes it.
_FETCH_TIMEOUT_S = 300
# Longer than the broker waits for the other host, so that its explanation comes first.
_INPUT_TIMEOUT_S = 90
_MAX_IDLE_CONNECTIONS = 8

# Parsing a URL is a good part of a request's cost, and a few URLs serve for most requests.
_parse_url = lru_cache(maxsize=16)(httpx.URL)


class BrokerClient:
    """Makes the agent's requests to the broker in use, from any thread.

    Each request raises Unreachable if no broker answers or the broker fails (5xx), Refused for
    any other error status, and ValueError for an answer that cannot be parsed.

    The requests go straight to httpx's transport. Its `Client` would add proxies, cookies,
    redirects and a URL's user name, none of which an agent may use, to the time of every report.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.urls = connection.urls
        self.url = connection.urls[0]
        self._headers = [("Accept-Encoding", "identity"), ("User-Agent", f"gpudeck/{__version__}")]
        if connection.token:
            self._headers.append(("Authorization", f"Bearer {connection.token}"))
        self._transport = httpx.HTTPTransport(
            verify=_tls_context(connection),
            limits=httpx.Limits(
                max_keepalive_connections=_MAX_IDLE_CONNECTIONS, keepalive_expiry=None
            ),
        )

    def fail_over(self) -> None:
        """Use the next of the configured brokers for all later requests."""
        self.url = self.urls[(self.urls.index(self.url) + 1) % len(self.urls)]

    def send_heartbeat(self, heartbeat: Heartbeat) -> Welcome:
        """Send a heartbeat, and give up early if there is a standby broker to turn to."""
        has_standby = len(self.urls) > 1
        timeout_s = _HEARTBEAT_TIMEOUT_WITH_STANDBY_S if has_standby else REQUEST_TIMEOUT_S
        return Welcome.model_validate_json(self._post("/agent/v1/heartbeat", heartbeat, timeout_s))

    def send_report(self, report: Report) -> Orders:
        """Send a report and wait for orders, which the broker may hold back for `wait_s`."""
        timeout_s = report.wait_s + REQUEST_TIMEOUT_S
        return Orders.model_validate_json(self._post("/agent/v1/next-job", report, timeout_s))

    def append_log(self, key: str, offset: int, data: bytes) -> LogSize:
        """Send part of an attempt's log, and return how many bytes of that log the broker has."""
        answer = self._put(f"/agent/v1/log/{key}?offset={offset}", data, REQUEST_TIMEOUT_S)
        return LogSize.model_validate_json(answer)

    def answer_fetch(self, fetch_id: str, archive: Iterable[bytes]) -> None:
        """Stream a tar archive of a job's files to the user who asked for them."""
        try:
            self._put(f"/agent/v1/fetch/{quote(fetch_id, safe='')}", archive, _FETCH_TIMEOUT_S)
        except Refused as refusal:
            if refusal.status != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise
            # A proxy has kept the upload from the broker, so the user is still waiting.
            self.refuse_fetch(fetch_id, f"The job's host cannot send the files. {refusal}")

    def refuse_fetch(self, fetch_id: str, error: str) -> None:
        """Tell the user who asked for a job's files why there are none."""
        path = f"/agent/v1/fetch/{quote(fetch_id, safe='')}?error={quote(error, errors='replace')}"
        self._put(path, b"", _FETCH_TIMEOUT_S)

    def download_blob(self, digest: str) -> Generator[bytes, None, None]:
        """Yield the content of a manifest or a staged file as it arrives."""
        with self._request("GET", f"/blobs/{digest}", _DOWNLOAD_TIMEOUT_S) as response:
            yield from response.iter_bytes()

    @contextmanager
    def download_input(
        self, key: str, job_id: int, checkpoint: bool
    ) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Yield the size of a job's files on another host, and the chunks of their tar."""
        path = f"/agent/v1/input/{key}?job_id={job_id}&checkpoint={str(checkpoint).lower()}"
        with self._request("GET", path, _INPUT_TIMEOUT_S) as response:
            yield int(response.headers["X-Size"]), response.iter_bytes()

    def _post(self, path: str, message: Message, timeout_s: float) -> bytes:
        body = message.model_dump_json(exclude_none=True).encode()
        with self._request("POST", path, timeout_s, body, "application/json") as response:
            return response.read()

    def _put(self, path: str, body: bytes | Iterable[bytes], timeout_s: float) -> bytes:
        with self._request("PUT", path, timeout_s, body) as response:
            return response.read()

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        timeout_s: float,
        body: bytes | Iterable[bytes] | None = None,
        content_type: str = "application/octet-stream",
    ) -> Iterator[httpx.Response]:
        """Yield a broker's successful response with its body unread, and translate failures."""
        url = self.url  # another thread may fail over meanwhile
        timeouts = {"connect": _CONNECT_TIMEOUT_S, "read": timeout_s, "write": timeout_s}
        try:
            request = httpx.Request(
                method,
                _parse_url(url + path),
                headers=[("Content-Type", content_type), *self._headers],
                content=body,
                extensions={"timeout": timeouts},
            )
            with closing(self._transport.handle_request(request)) as response:
                if VERSION_HEADER not in response.headers:
                    raise explain_foreign_answer(url, response.status_code)
                if not response.is_success:
                    response.read()
                    raise _status_error(response)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            raise _transport_error(url, error) from None


def _tls_context(connection: Connection) -> ssl.SSLContext:
    """Return a context that trusts the configured certificate, or else the system's."""
    if not any(url.startswith("https") for url in connection.urls):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # never used, so no certificates are loaded
    ca_file = connection.ca_file
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(ca_file) if ca_file else None)
    except OSError as error:
        raise GpudeckError(f"Cannot use the certificate file {ca_file}: {error}.") from None


def _status_error(response: httpx.Response) -> Refused | Unreachable:
    try:
        detail = str(response.json()["detail"])
    except (ValueError, LookupError, TypeError):
        detail = f"The broker answered HTTP {response.status_code}; see its log."
    if response.is_server_error:
        return Unreachable(detail)
    return Refused(detail, response.status_code)


def _transport_error(url: str, error: Exception) -> Unreachable:
    """Explain why a request got no complete answer."""
    text = str(error)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return Unreachable(f"The certificate of {url} is not trusted; set GPUDECK_CA_FILE to it.")
    # httpx has one error class for a reply that is not HTTP and for a reply that is cut off.
    was_cut_off = "disconnected" in text or "closed connection" in text
    if isinstance(error, httpx.RemoteProtocolError) and not was_cut_off:
        return Unreachable(
            f"Another program, not a gpudeck broker, answers at {url}; check the address and port."
        )
    if isinstance(error, httpx.TimeoutException):
        cause = "it did not answer in time"
    else:
        cause = _system_message(error) or "it hung up"
    proxy = proxy_for(url)
    hint = f" An agent connects directly, not through {proxy}." if proxy else ""
    return Unreachable(f"Cannot reach the broker at {url} ({cause.lower()}).{hint}")


def _system_message(error: BaseException | None) -> str | None:
    """Return the operating system's words for the error that httpx has wrapped, if any."""
    while error and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error.strerror if isinstance(error, OSError) else None
