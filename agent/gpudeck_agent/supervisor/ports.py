"""A MASTER_PORT that no other job on this host has, whoever's agent started it."""

import os
import socket
from functools import cache

from gpudeck_agent.supervisor.system import read_text

_USUAL = range(20000, 29000)  # clear of PyTorch's own 29400 and 29500
_TRIES = 200


def reserve_port() -> socket.socket | None:
    """Holds the UDP port of the same number, which leaves the TCP port to the job."""
    ports = _candidates()
    for _ in range(_TRIES):
        port = ports[int.from_bytes(os.urandom(4)) % len(ports)]
        token = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            token.bind(("127.0.0.1", port))
            with socket.socket() as trial:
                trial.bind(("", port))
            return token
        except OSError:
            token.close()
    return None


def outside(low: int, high: int) -> range:
    """Ports that the kernel never hands to outgoing connections, if it leaves enough."""
    choices = (
        range(_USUAL.start, min(low, _USUAL.stop)),
        range(high + 1, 65536),
        range(1025, low),
    )
    return next((ports for ports in choices if len(ports) >= _TRIES), _USUAL)


@cache
def _candidates() -> range:
    low, high = (read_text("/proc/sys/net/ipv4/ip_local_port_range") or "49152 65535").split()
    return outside(int(low), int(high))
