"""Chooses the TCP port on which the ranks of a distributed training job meet (MASTER_PORT)."""

import os
import socket
from functools import cache

from gpudeck_agent.supervisor.system import read_text

_PREFERRED_PORTS = range(20000, 29000)  # clear of PyTorch's own 29400 and 29500
_PORT_TRIES = 200


def reserve_port() -> socket.socket | None:
    """Reserve a TCP port that no other job on this host has, whichever agent started that job.

    The returned socket holds the UDP port of the same number, which leaves the TCP port to the job.
    """
    ports = _candidate_ports()
    for _ in range(_PORT_TRIES):
        port = ports[int.from_bytes(os.urandom(4)) % len(ports)]
        reservation = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as trial:
                trial.bind(("", port))
            return reservation
        except OSError:
            reservation.close()
    return None


def ports_outside(low: int, high: int) -> range:
    """Return ports outside the kernel's range for outgoing connections, if enough are left."""
    choices = (
        range(_PREFERRED_PORTS.start, min(low, _PREFERRED_PORTS.stop)),
        range(high + 1, 65536),
        range(1025, low),
    )
    return next((ports for ports in choices if len(ports) >= _PORT_TRIES), _PREFERRED_PORTS)


@cache
def _candidate_ports() -> range:
    low, high = (read_text("/proc/sys/net/ipv4/ip_local_port_range") or "49152 65535").split()
    return ports_outside(int(low), int(high))
