"""Which run of which agent speaks for each worker, and how long it has been silent."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from gpudeck.errors import Refused
from gpudeck.models.agent import PROTOCOL, Sender
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict
from gpudeck_broker.core.workers import check_name_is_free

# A longer step of the clock means that the broker slept, not that its agents did.
_LONGEST_STEP_S = 1.0
_TURNED_AWAY_SHOWN_S = 60
_MOST_TURNED_AWAY = 100


@dataclass(eq=False)
class Session:
    instance: str
    heard_at: float
    serial: int = -1
    """Of the newest report that has arrived."""
    applied: int = -1
    is_listening: Callable[[], bool] | None = None
    """Set while a next-job request is open."""
    retired: deque[str] = field(default_factory=lambda: deque(maxlen=20))


class Sessions:
    """Times here count only the seconds that the broker was awake and able to listen."""

    def __init__(self) -> None:
        self.awake_s = 0.0
        self._since = 0.0
        self._by_host: dict[str, Session] = {}
        self._turned_away: dict[str, tuple[float, str]] = {}
        self._given_up: set[str] = set()

    def __len__(self) -> int:
        return len(self._by_host)

    def pass_time(self, seconds: float) -> None:
        self.awake_s += min(max(seconds, 0), _LONGEST_STEP_S)

    def silent_s(self, host: str) -> float:
        session = self._by_host.get(host)
        return self.awake_s - (session.heard_at if session else self._since)

    def give_up(self, host: str) -> None:
        self._given_up.add(host)

    def is_given_up(self, host: str) -> bool:
        return host in self._given_up

    def greet(self, cluster: Cluster, sender: Sender, patience_s: float) -> None:
        """Takes a heartbeat's sender as the worker's agent, or refuses it."""
        try:
            self._admit(cluster, sender, patience_s)
        except (Refused, Conflict) as refusal:
            if len(self._turned_away) < _MOST_TURNED_AWAY or sender.host in self._turned_away:
                self._turned_away[sender.host] = self.awake_s, str(refusal)
            raise

    def find(self, cluster: Cluster, sender: Sender) -> Session:
        check_protocol(sender.protocol)
        session, worker = self._by_host.get(sender.host), cluster.workers.get(sender.host)
        known = worker and worker.agent_id == sender.agent_id and worker.state == "online"
        if not known or session is None or session.instance != sender.instance:
            raise Refused(f"The broker wants a heartbeat from {sender.host} first.", 404)
        return session

    def turned_away(self) -> dict[str, str]:
        """By name, the agents that were refused in the last minute."""
        since = self.awake_s - _TURNED_AWAY_SHOWN_S
        self._turned_away = {k: v for k, v in self._turned_away.items() if v[0] >= since}
        return {
            host: f"An agent named {host} is being turned away: {why}"
            for host, (_, why) in self._turned_away.items()
        }

    def forget(self, host: str) -> None:
        self._by_host.pop(host, None)
        self._given_up.discard(host)

    def forget_all(self) -> None:
        """Agents have spoken to another broker since."""
        self._by_host.clear()
        self._given_up.clear()
        self._since = self.awake_s

    def _admit(self, cluster: Cluster, sender: Sender, patience_s: float) -> None:
        check_protocol(sender.protocol)
        if worker := cluster.workers.get(sender.host):
            check_name_is_free(worker, sender.agent_id)
        self._given_up.discard(sender.host)
        old = self._by_host.get(sender.host)
        if old and old.instance == sender.instance:
            old.heard_at = self.awake_s
            return
        new = Session(sender.instance, self.awake_s)
        if old:
            if self.silent_s(sender.host) < patience_s and _outranks(old, sender):
                raise Refused(
                    f"Another agent already has the name {sender.host!r} and this one's identity; "
                    "if its state folder was copied, delete the copy and give it a --name.",
                    409,
                )
            new.retired.extend([*old.retired, old.instance])
            old.serial = old.applied = 2**63  # nothing more of its is heard
        self._by_host[sender.host] = new


def check_protocol(protocol: object) -> None:
    if protocol != PROTOCOL:
        raise Refused(
            f"The agent speaks protocol {str(protocol)[:20]} and the broker {PROTOCOL}; "
            "upgrade the older one.",
            426,
        )


def _outranks(session: Session, sender: Sender) -> bool:
    listening = session.is_listening is not None and session.is_listening()
    return listening or sender.instance in session.retired
