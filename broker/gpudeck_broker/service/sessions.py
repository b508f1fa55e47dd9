"""Tracks which agent process speaks for each worker, and how long each has been silent.

An agent keeps its `agent_id` across restarts and makes a new `instance` at each start. A session
belongs to one instance. Sessions are not stored: after a restart of the broker, each agent opens
a new one with its next heartbeat.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpudeck.errors import Refused
from gpudeck.models.agent import PROTOCOL, Sender
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.core.workers import check_name_is_free

# A longer step of the clock means that the broker slept, not that its agents did.
_MAX_CLOCK_STEP_S = 1.0
_REJECTION_SHOWN_S = 60
_MAX_REJECTIONS = 100
_AFTER_ALL_SERIALS = 2**63


@dataclass(eq=False)
class AgentSession:
    """What the broker knows of one run of one agent."""

    instance: str
    heard_at: float
    """The value of `AgentSessions.awake_s` at the last heartbeat."""
    received_serial: int = -1
    """The serial number of the newest report that has arrived."""
    applied_serial: int = -1
    """The serial number of the newest report that the cluster reflects."""
    is_listening: Callable[[], bool] | None = None
    """Set while a next-job request is open; tells whether its connection is still there."""
    replaced_instances: deque[str] = field(default_factory=lambda: deque(maxlen=20))

    def is_connected(self) -> bool:
        """Return whether the agent is waiting for orders now."""
        return self.is_listening is not None and self.is_listening()


class _Rejection(NamedTuple):
    """When and why an agent's heartbeat was last refused."""

    at: float
    reason: str


class AgentSessions:
    """The current session of each worker.

    Times here count only the seconds in which the broker was awake and able to listen, so that
    its own outage is not held against the agents.
    """

    def __init__(self) -> None:
        self.awake_s = 0.0
        self._listening_since = 0.0
        self._by_host: dict[str, AgentSession] = {}
        self._rejections: dict[str, _Rejection] = {}
        self._given_up: set[str] = set()

    def __len__(self) -> int:
        return len(self._by_host)

    def accept_heartbeat(self, cluster: Cluster, sender: Sender, stale_after_s: float) -> None:
        """Accept a heartbeat's sender as the worker's agent, or else record why not and raise."""
        try:
            self._open_or_refresh(cluster, sender, stale_after_s)
        except (Refused, Conflict) as refusal:
            if len(self._rejections) < _MAX_REJECTIONS or sender.host in self._rejections:
                self._rejections[sender.host] = _Rejection(self.awake_s, str(refusal))
            raise

    def require(self, cluster: Cluster, sender: Sender) -> AgentSession:
        """Return the sender's session. `NotFound` tells an agent to send a heartbeat first."""
        check_protocol(sender.protocol)
        session = self._by_host.get(sender.host)
        worker = cluster.workers.get(sender.host)
        is_registered = worker and worker.agent_id == sender.agent_id and worker.state == "online"
        if not is_registered or session is None or session.instance != sender.instance:
            raise NotFound(f"The broker wants a heartbeat from {sender.host} first.")
        return session

    def rejection_warnings(self) -> dict[str, str]:
        """Return a warning for each host name that was refused in the last minute."""
        since = self.awake_s - _REJECTION_SHOWN_S
        self._rejections = {
            host: rejection for host, rejection in self._rejections.items() if rejection.at >= since
        }
        return {
            host: f"An agent named {host} is being turned away: {rejection.reason}"
            for host, rejection in self._rejections.items()
        }

    def add_awake_time(self, seconds: float) -> None:
        """Advance the clock by which silence is measured."""
        self.awake_s += min(max(seconds, 0), _MAX_CLOCK_STEP_S)

    def silent_s(self, host: str) -> float:
        """Return for how long the broker has listened without a heartbeat from the host."""
        session = self._by_host.get(host)
        return self.awake_s - (session.heard_at if session else self._listening_since)

    def is_connected(self, host: str) -> bool:
        """Return whether the host's agent is waiting for orders now."""
        session = self._by_host.get(host)
        return session is not None and session.is_connected()

    def mark_given_up(self, host: str) -> None:
        """Note that the host's jobs have been given up, until its next heartbeat."""
        self._given_up.add(host)

    def is_given_up(self, host: str) -> bool:
        return host in self._given_up

    def forget(self, host: str) -> None:
        """Drop the session of a deleted worker."""
        self._by_host.pop(host, None)
        self._given_up.discard(host)

    def forget_all(self) -> None:
        """Drop every session, because the agents are talking to another broker."""
        self._by_host.clear()
        self._given_up.clear()
        self._listening_since = self.awake_s

    def _open_or_refresh(self, cluster: Cluster, sender: Sender, stale_after_s: float) -> None:
        """Refresh the sender's session, or open one in place of an earlier instance's.

        A new instance is usually a restarted agent. It is a second copy of the same agent if the
        present one is still connected, or if the present one has already replaced it.
        """
        check_protocol(sender.protocol)
        worker = cluster.workers.get(sender.host)
        if worker:
            check_name_is_free(worker, sender.agent_id)
        self._given_up.discard(sender.host)
        present = self._by_host.get(sender.host)
        if present and present.instance == sender.instance:
            present.heard_at = self.awake_s
            return
        session = AgentSession(sender.instance, self.awake_s)
        if present:
            is_copy = present.is_connected() or sender.instance in present.replaced_instances
            if is_copy and self.silent_s(sender.host) < stale_after_s:
                raise Conflict(
                    f"Another agent already has the name {sender.host!r} and the same identity as "
                    "this one; if this agent's state folder was copied from another host, delete "
                    "the copy and give this agent its own --name."
                )
            session.replaced_instances.extend([*present.replaced_instances, present.instance])
            # Any report of the old instance that is still in progress now counts as out of date.
            present.received_serial = _AFTER_ALL_SERIALS
            present.applied_serial = _AFTER_ALL_SERIALS
        self._by_host[sender.host] = session


def check_protocol(protocol: object) -> None:
    """Refuse an agent that speaks another version of the protocol."""
    if protocol != PROTOCOL:
        raise Refused(
            f"The agent speaks protocol {str(protocol)[:20]} and the broker {PROTOCOL}; "
            "upgrade the older one.",
            426,
        )
