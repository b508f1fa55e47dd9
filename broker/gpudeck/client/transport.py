"""The rules that both clients follow around a request: addressing, errors and retries.

Nothing here sends anything, so that the blocking and the asyncio client can share all of it.
"""

import getpass
import math
import os
import ssl
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from importlib import import_module
from typing import Any
from urllib.parse import quote

import httpx

from gpudeck.client.calls import Call
from gpudeck.client.proxies import explain_foreign_answer, proxy_for
from gpudeck.connection import (
    CA_CERT_VARIABLE,
    USER_HEADER,
    VERSION_HEADER,
    Connection,
    reveals_token,
)
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.base import Failure, Problem
from gpudeck.models.request import JobRequest
from gpudeck.version import __version__

CONNECT_S = 3.0
PROBE_S = 1.0
RETRY_PAUSE_S = 0.2
LOST_REPLY_PATIENCE_S = 30.0
FAILOVER_PATIENCE_S = 8.0

_TRUSTED_S = 0.25
# With a standby, a long poll is cut into short ones, so that a frozen leader is soon left.
_SHORT_POLL_S, _SHORT_POLL_PATIENCE_S = 1.0, 4.0
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)


class Transport:
    """Builds the requests for one connection, and tracks which of its brokers answered last."""

    def __init__(self, connection: Connection, timeout_s: float) -> None:
        self.connection = connection
        self.url = connection.urls[0]
        self.timeout_s = timeout_s
        self.has_standby = len(connection.urls) > 1
        self.withheld_tokens: tuple[str, ...] = ()
        """A variable that holds one of these is left out of every `env` that is sent."""
        self._proxies = {url: proxy for url in connection.urls if (proxy := proxy_for(url))}
        self._answered_at = -math.inf
        self._headers = identity_headers(connection) | {"Content-Type": "application/json"}

    @property
    def needs_probe(self) -> bool:
        """Whether to check the broker first, so that a frozen one cannot hang the request.

        Only a connection with a standby has anywhere else to go.
        """
        return self.has_standby and time.monotonic() - self._answered_at > _TRUSTED_S

    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """The errors that mean no broker answered. httpx lets its SOCKS library's own through."""
        if not any(proxy.is_socks for proxy in self._proxies.values()):
            return (httpx.HTTPError, Unreachable)
        return (httpx.HTTPError, Unreachable, import_module("socksio").ProtocolError)

    def http_options(
        self, through_proxy: type[httpx.HTTPTransport | httpx.AsyncHTTPTransport]
    ) -> dict[str, Any]:
        """Return the arguments for httpx's client, given the class of that client's transports."""
        trust = self.tls_context()
        mounts = {}
        for url, proxy in self._proxies.items():
            proxy.check_usable("socksio")
            mounts[url] = through_proxy(verify=trust, proxy=proxy.url)
        return {"verify": trust, "trust_env": False, "mounts": mounts}

    def request(self, call: Call[Any]) -> httpx.Request:
        """Address a call to the current broker, with a timeout that allows for a long poll."""
        if self.withheld_tokens and call.body is not None:
            call = replace(call, body=_without_tokens(call.body, self.withheld_tokens))
        params = {k: _text(v) for k, v in call.params.items() if v is not None}
        patience_s = self.timeout_s + call.wait_s
        if self.has_standby and "wait_s" in params:
            params["wait_s"], patience_s = min(call.wait_s, _SHORT_POLL_S), _SHORT_POLL_PATIENCE_S
        timeout = httpx.Timeout(patience_s, connect=CONNECT_S)
        try:
            return httpx.Request(
                call.method,
                self.url + call.path,
                params=params or None,
                content=call.encoded(),
                headers={**self._headers, **call.headers},
                extensions={"timeout": timeout.as_dict()},
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise GpudeckError(f"The request cannot be sent: {error}.") from None

    def probe(self) -> httpx.Request:
        """Build the quick request that asks whether the current broker is the leader."""
        timeout = httpx.Timeout(PROBE_S).as_dict()
        return httpx.Request("GET", f"{self.url}/readyz", extensions={"timeout": timeout})

    def check(self, response: httpx.Response) -> None:
        """Raise the error that an answer stands for. The body of an error must have been read."""
        status = response.status_code
        if VERSION_HEADER not in response.headers:
            raise explain_foreign_answer(self.url, status, self._proxies.get(self.url))
        if response.is_success:
            self._answered_at = time.monotonic()
            return
        failure = _failure(response)
        if status == 503:
            raise Unreachable(failure.detail)
        advice = _upgrade_advice(response.headers[VERSION_HEADER]) if status == 422 else None
        if advice:
            problems = [*failure.problems, Problem(message=advice)] if failure.problems else []
            raise Refused(f"{failure.detail} {advice}", status, problems)
        raise Refused(failure.detail, status, failure.problems)

    def explain(self, error: Exception) -> Unreachable:
        """Turn a network error into a sentence that names its likely cause."""
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return untrusted_certificate(self.url)
        if "WRONG_VERSION_NUMBER" in str(error) or "RECORD_LAYER_FAILURE" in str(error):
            return Unreachable(f"{self.url} does not speak TLS; write its URL with http://.")
        proxy = self._proxies.get(self.url)
        if proxy:
            return proxy.failure(str(error) or "no answer came")
        if isinstance(error, httpx.RemoteProtocolError) and "disconnected" not in str(error):
            return Unreachable(f"Another program, not a gpudeck broker, answers at {self.url}.")
        if isinstance(error, httpx.TimeoutException):
            cause = "it did not answer in time"
        elif isinstance(error, _NEVER_SENT):
            cause = "no connection"
        else:
            cause = "it hung up"
        # A broker that serves TLS hangs up on plain HTTP.
        tls = cause == "it hung up" and self.url.startswith("http:")
        return Unreachable(
            f"Cannot reach the broker at {self.url} ({cause}); check that it runs and that "
            f"GPUDECK_URL is right{', with https:// if it serves TLS' if tls else ''}."
        )

    def fail_over(self, failed: str) -> None:
        """Switch to the next broker, unless another request has already done so."""
        urls = self.connection.urls
        if self.url == failed:
            self.url = urls[(urls.index(failed) + 1) % len(urls)]
            self._answered_at = -math.inf

    def tls_context(self) -> ssl.SSLContext:
        """Return a context that trusts the configured certificates, or else the system's."""
        if not any(url.startswith("https") for url in self.connection.urls):
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the roots takes 20 ms
        ca_file = self.connection.ca_file
        try:
            return ssl.create_default_context(
                cafile=ca_file and os.path.expanduser(ca_file),
                cadata=os.environ.get(CA_CERT_VARIABLE) or None,
            )
        except OSError as error:
            raise GpudeckError(
                f"Cannot use the certificate file {ca_file or CA_CERT_VARIABLE}: {error}."
            ) from None


class RetryPolicy:
    """Decides whether one call is tried again after each failure.

    A request that may have arrived is repeated only if that is harmless. With a standby, failures
    are tolerated for as long as a failover takes.
    """

    def __init__(self, transport: Transport, call: Call[Any]) -> None:
        self._transport = transport
        self._call = call
        self._patience_s = FAILOVER_PATIENCE_S if transport.has_standby else 0.0
        self._first_failure: float | None = None

    def failed(self, url: str, error: Exception, *, sent: bool) -> None:
        """Note a failure. Return if the call should be tried again, and raise if not."""
        transport, call = self._transport, self._call
        problem = error if isinstance(error, Unreachable) else transport.explain(error)
        transport.fail_over(url)
        if sent and not isinstance(error, (Unreachable, *_NEVER_SENT)):
            if not (call.repeatable or call.method == "GET"):
                raise problem from None
            lost = LOST_REPLY_PATIENCE_S if "Idempotency-Key" in call.headers else RETRY_PAUSE_S / 2
            self._patience_s = max(self._patience_s, lost)
        self._first_failure = self._first_failure or time.monotonic()
        # A streamed body cannot be sent a second time.
        spent = sent and not isinstance(call.content, bytes | None)
        if spent or time.monotonic() - self._first_failure >= self._patience_s:
            raise problem from None


def identity_headers(connection: Connection) -> dict[str, str]:
    """Return the headers that tell a broker who is calling."""
    headers = {USER_HEADER: quote(login_name())}
    if connection.token:
        headers["Authorization"] = f"Bearer {connection.token}"
    return headers


def untrusted_certificate(url: str) -> Unreachable:
    return Unreachable(f"The certificate of {url} is not trusted; set GPUDECK_CA_FILE to it.")


def login_name() -> str:
    """Return the user's name, also for a user id that has no account, as in a container."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid{os.getuid()}"


def _text(value: Any) -> Any:
    return value.astimezone().isoformat() if isinstance(value, datetime) else value


def _upgrade_advice(broker_version: str) -> str | None:
    """Advise an upgrade if the broker is older than this client.

    An older broker refuses fields that it does not know, which the user may not even have typed.
    """
    from packaging.version import Version

    if broker_version == __version__ or Version(broker_version) > Version(__version__):
        return None
    return (
        f"The broker is version {broker_version} and this client is {__version__}; upgrade the "
        "broker, or restart a local one with `gpudeck down`."
    )


def _failure(response: httpx.Response) -> Failure:
    try:
        return Failure.model_validate_json(response.content)
    except ValueError:
        return Failure(detail=f"The broker answered HTTP {response.status_code}; see its log.")


def _without_tokens(body: Any, tokens: tuple[str, ...]) -> Any:
    """Return a request, or the changes of an edit or a rerun, less the variables with a token."""

    def kept(env: Mapping[str, Any]) -> dict[str, Any]:
        all_values = "".join(map(str, env.values()))
        if not any(token in all_values for token in tokens):  # one search in place of hundreds
            return dict(env)
        return {
            name: value
            for name, value in env.items()
            if not any(reveals_token(str(value), token) for token in tokens)
        }

    if isinstance(body, JobRequest) and body.env:
        return body.model_copy(update={"env": kept(body.env)})
    if isinstance(body, dict) and isinstance(body.get("env"), Mapping):
        return body | {"env": kept(body["env"])}
    if isinstance(body, dict) and "changes" in body:
        return body | {"changes": _without_tokens(body["changes"], tokens)}
    return body
