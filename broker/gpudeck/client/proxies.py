"""Decides which proxy a client uses, and words the errors that a proxy on the way causes.

httpx and websockets each read the proxy variables in their own way. Both are given the choice that
is made here instead, so that a tunnel takes the same route as any other request. Agents use no
proxy. See docs/configuration.md.
"""

import ipaddress
import os
from dataclasses import dataclass
from importlib.util import find_spec
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from gpudeck.errors import GpudeckError, Refused, Unreachable

_SOCKS_SCHEME = "socks5h"
_GATEWAY_STATUSES = (502, 503, 504)


@dataclass(frozen=True)
class Proxy:
    """The proxy on the way to one broker, and the setting that names that proxy."""

    url: str
    setting: str
    broker_url: str

    def __str__(self) -> str:
        """Describe the proxy without its user name and password."""
        return f"the proxy {self.url.partition('://')[2].rpartition('@')[2]} (from {self.setting})"

    @property
    def is_socks(self) -> bool:
        return self.url.startswith(_SOCKS_SCHEME)

    def check_usable(self, socks_module: str) -> None:
        """Raise an error unless the library whose SOCKS support is `socks_module` can use this."""
        try:
            parts = urlsplit(self.url)
            scheme = parts.scheme if parts.hostname and parts.port != 0 else None
        except ValueError:
            scheme = None
        if scheme not in ("http", "https", _SOCKS_SCHEME) or not self.url.isprintable():
            raise GpudeckError(
                f"{self.setting} is not the URL of an HTTP or SOCKS5 proxy; write it like "
                f"http://proxy:3128. {self._way_around}"
            )
        if self.is_socks and not find_spec(socks_module):
            raise GpudeckError(
                f"{self.setting} names a SOCKS proxy, which needs gpudeck's `socks` extra: "
                f"pip install socksio python-socks. {self._way_around}"
            )

    def failure(self, cause: str) -> Unreachable:
        """Return the error for a request that failed at this proxy or behind it."""
        return Unreachable(
            f"Cannot reach the broker at {self.broker_url} through {self} "
            f"({cause.rstrip('.')}). {self._way_around}"
        )

    @property
    def _way_around(self) -> str:
        return (
            f"To connect to the broker directly, add {urlsplit(self.broker_url).hostname} to "
            "no_proxy."
        )


def proxy_for(broker_url: str) -> Proxy | None:
    """Return the proxy that the environment sets for a broker, or None for a direct connection."""
    parts = urlsplit(broker_url)
    host = parts.hostname or ""
    # A lab's proxy cannot reach this machine's loopback.
    proxies = {} if is_loopback(host) else getproxies()
    kind = next((kind for kind in (parts.scheme, "all") if proxies.get(kind)), None)
    if kind is None or proxy_bypass(host) or proxy_bypass(parts.netloc):
        return None
    names = (f"{kind}_proxy", f"{kind}_proxy".upper())
    setting = next(filter(os.environ.get, names), "the system's settings")
    url = proxies[kind].strip()
    scheme, _, address = url.partition("://") if "://" in url else ("http", "", url)
    # GNOME's network settings write SOCKS5 as socks://. httpx has a SOCKS proxy look up the
    # broker's name in any case, and socks5h asks the same of websockets.
    scheme = _SOCKS_SCHEME if scheme.lower() in ("socks", "socks5") else scheme.lower()
    return Proxy(f"{scheme}://{address.rstrip('/')}", setting, broker_url)


def explain_foreign_answer(url: str, status: int, proxy: Proxy | None = None) -> GpudeckError:
    """Return the error for an HTTP answer at a broker's URL that did not come from a broker."""
    if status == 413:
        return Refused(
            f"A proxy on the way to {url} limits the size of a request; its admin can raise the "
            "limit (client_max_body_size in nginx). docs/configuration.md has the settings.",
            status,
        )
    if proxy:
        return proxy.failure(f"the answer was HTTP {status}, and did not come from a broker")
    if status in _GATEWAY_STATUSES:
        return Unreachable(
            f"A proxy answers at {url}, but not the broker behind it (HTTP {status}); check that "
            "the broker runs."
        )
    return Unreachable(
        f"Another program, not a gpudeck broker, answers at {url} (HTTP {status}); check the "
        "address and port."
    )


def is_loopback(host: str) -> bool:
    """Tell whether a host name or address means this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
