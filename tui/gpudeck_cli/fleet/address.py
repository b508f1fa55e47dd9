"""The URL by which a host reaches the broker."""

import socket
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from gpudeck.client.transport import is_loopback
from gpudeck.connection import parse_urls
from gpudeck.errors import GpudeckError
from gpudeck_cli.fleet.host import Host

_OPEN_UP = (
    "Let the broker listen on the network, with `gpudeck service install --host 0.0.0.0` or with "
    '`host = "0.0.0.0"` under [broker] in config.toml and a restart; or give --broker-url.'
)
_CHECK = "Check the firewall, or give --broker-url with an address that the host can reach."


def guesses(urls: Sequence[str], host: Host) -> list[str]:
    """Where this terminal uses loopback, another machine needs this one's name or address."""
    here = socket.gethostname()
    looped = host.caller_address == host.own_address or is_loopback(host.caller_address)
    if not _is_local(urls) or (looped and host.full_name == here):
        return [",".join(urls)]
    names = [name for name in (here, host.caller_address) if name and not is_loopback(name)]
    return [",".join(_with_host(url, name) for url in urls) for name in names]


def first_reached(
    choices: Sequence[str], fault_of: Callable[[str], str | None], own_urls: Sequence[str]
) -> str:
    """A choice may list several brokers; one that answers is enough."""
    faults = []
    for choice in dict.fromkeys(choices):
        for url in parse_urls(choice):
            if not (fault := fault_of(url)):
                return choice
            faults.append(f"{url} ({fault})")
    fix = _OPEN_UP if _is_local(own_urls) else _CHECK
    raise GpudeckError(f"It cannot reach the broker at {' or '.join(faults) or 'all'}. {fix}")


def _is_local(urls: Sequence[str]) -> bool:
    return any(map(_is_local_url, urls))


def _is_local_url(url: str) -> bool:
    name = urlsplit(url).hostname or ""
    return is_loopback(name) or name in ("0.0.0.0", "::")


def _with_host(url: str, name: str) -> str:
    if not _is_local_url(url):
        return url
    parts = urlsplit(url)
    place = f"[{name}]" if ":" in name else name
    return parts._replace(netloc=f"{place}:{parts.port}" if parts.port else place).geturl()
