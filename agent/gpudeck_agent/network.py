"""This host's address for multi-node jobs, and the preflight's test of the way between hosts."""

import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import PeerAddress
from gpudeck_agent.threads import run_in_thread

_LOOPBACK = "127.0.0.1"
_REFRESH_S = 300
_LISTEN_S = 15
_CONNECT_TIMEOUT_S = 1
_ANY_PORT = 9


class HostAddress(NamedTuple):
    """The address by which other hosts reach this one, and that address's interface, if any."""

    address: str
    interface: str | None


class HostNetwork:
    """Knows this host's address, and opens a port for other hosts to test."""

    def __init__(self, host: str, setting: str | None, broker_urls: Sequence[str]) -> None:
        """`setting` is `address` in [agent]: an address, a DNS name or an interface."""
        self._host = host
        self._setting = setting
        self._broker_hosts = [urlsplit(url).hostname or "" for url in broker_urls]
        self.own = self._find()
        self._found_at = time.monotonic()

    def refresh(self) -> HostAddress:
        """Return the address, looked up again now and then because of DHCP."""
        if time.monotonic() > self._found_at + _REFRESH_S:
            self._found_at = time.monotonic()
            run_in_thread(self._find_again)  # a slow DNS server must not hold up a heartbeat
        return self.own

    def listen_briefly(self) -> int:
        """Open and return a port that tells each caller this host's name. Raises OSError."""
        address, interface = self.own
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        # An address that no interface has is translated on the way here.
        server = socket.create_server((address if interface else "", 0), family=family)
        run_in_thread(self._answer_callers, server)
        return int(server.getsockname()[1])

    def _answer_callers(self, server: socket.socket) -> None:
        deadline = time.monotonic() + _LISTEN_S
        with server:
            while (left_s := deadline - time.monotonic()) > 0:
                server.settimeout(left_s)
                with suppress(OSError), server.accept()[0] as caller:
                    caller.sendall(self._host.encode())

    def _find_again(self) -> None:
        with suppress(GpudeckError):
            self.own = self._find()

    def _find(self) -> HostAddress:
        interfaces = _addresses_by_interface()
        address = self._setting or self._address_towards_broker() or _default_address(interfaces)
        address = next(iter(interfaces.get(address, ())), address)
        try:
            numeric = _resolve(address)
        except (OSError, UnicodeError):
            raise GpudeckError(
                f"address in [agent] is {address!r}, which is no address, known name or "
                f"interface of this host; its interfaces are {', '.join(interfaces)}."
            ) from None
        interface = next((name for name, own in interfaces.items() if numeric in own), None)
        return HostAddress(numeric, interface)

    def _address_towards_broker(self) -> str | None:
        """Return the address from which this host calls a broker that is on another host."""
        for host in self._broker_hosts:
            with suppress(OSError, UnicodeError):
                target = _resolve(host)
                family = socket.AF_INET6 if ":" in target else socket.AF_INET
                with socket.socket(family, socket.SOCK_DGRAM) as unsent:
                    unsent.connect((target, _ANY_PORT))  # only chooses a route
                    address = str(unsent.getsockname()[0])
                if not ip_address(address).is_loopback:
                    return address
        return None


def unreachable_peers(peers: Sequence[PeerAddress]) -> dict[str, str]:
    """Call other hosts' test ports at once, and return by host why a call failed."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(peers)) as pool:
        faults = zip(peers, pool.map(_why_unreachable, peers), strict=True)
        return {peer.host: fault for peer, fault in faults if fault}


def _why_unreachable(peer: PeerAddress) -> str | None:
    answer = expected = peer.host.encode()
    try:
        connection = socket.create_connection((peer.address, peer.port), _CONNECT_TIMEOUT_S)
        with connection, suppress(TimeoutError):  # connected, but its agent is busy
            answer = connection.recv(len(expected) + 1)
    except TimeoutError:
        return "no answer"
    except OSError as error:
        return (os.strerror(error.errno) if error.errno else str(error)).lower()
    return None if answer == expected else "another machine answers"


def _resolve(name: str) -> str:
    """Return a numeric address for a name, preferring IPv4. Raises OSError."""
    with suppress(ValueError):
        return str(ip_address(name))
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    _, _, _, _, socket_address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return str(socket_address[0])


def _addresses_by_interface() -> dict[str, list[str]]:
    """Return the IPv4 and then the routable IPv6 addresses of each interface that has any."""
    found: dict[str, list[str]] = {}
    with suppress(OSError):
        for name, entries in psutil.net_if_addrs().items():
            for entry in sorted(entries, key=lambda entry: entry.family != socket.AF_INET):
                if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
                    found.setdefault(name, []).append(entry.address)
    return found


def _default_address(interfaces: dict[str, list[str]]) -> str:
    """Return the address of the default route's interface, or else any that is not a loopback."""
    names = []
    with suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        names = [name for name, destination, *_ in routes if destination == "00000000"]
    addresses = (address for name in (*names, *interfaces) for address in interfaces.get(name, ()))
    return next((each for each in addresses if not ip_address(each).is_loopback), _LOOPBACK)
