"""Which preemptible jobs to stop so that a job of higher priority can start."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from math import inf

from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.scheduler import caps
from gpudeck_broker.core.scheduler.board import Board
from gpudeck_broker.core.scheduler.fit import Need, fit
from gpudeck_broker.core.scheduler.lanes import Entry, Lane, LaneKey, key_of
from gpudeck_broker.core.scheduler.order import Order
from gpudeck_broker.core.scheduler.reservation import Reservation, host_to_await, once_cleared
from gpudeck_broker.core.scheduler.room import Hold, Room

_EVERY_S = 1
_RETRY_S = 5
_MOST_SEARCHES = 8
_HOSTS_COMPARED = 16
# What a stop costs beside the work that is lost, in seconds of one card.
_RESTART_S = 60


class Preemption:
    def __init__(self, board: Board) -> None:
        self.candidates: dict[str, Attempt] = {}
        """The live attempts that are preemptible."""
        self._board = board
        self._looked_at = -float("inf")
        self._in_vain: dict[tuple[Need, int], tuple[float, Job]] = {}
        self._by_cap: dict[caps.CapName, list[Hold]] | None = None

    def victims(self, now: float) -> Iterator[tuple[Attempt, Job]]:
        """The caller marks each as stopping before it asks for the next."""
        self._by_cap = None
        self._drop_broken_promises(now)
        if not self.candidates or 0 <= now - self._looked_at < _EVERY_S:
            return
        self._looked_at = now
        self._in_vain = {
            key: (at, job) for key, (at, job) in self._in_vain.items() if 0 <= now - at < _RETRY_S
        }
        for key, job in islice(self._claimants(now), _MOST_SEARCHES):
            if found := self._cheapest(key, job, now):
                self._board.promises[job], holds = found
                yield from ((hold.attempt, job) for hold in holds if hold.attempt)
            else:
                self._in_vain[key.need, key.priority] = now, job

    def _drop_broken_promises(self, now: float) -> None:
        board = self._board
        for host in set(board.promises.values()):
            if host in board.fleet.rooms:
                broken = once_cleared(board, host, now)[1]
            else:
                broken = [job for job, promised in board.promises.items() if promised == host]
            for job in broken:
                del board.promises[job]
        for job in list(board.promises):
            # Its cap may have been lowered, or taken by a job that was adopted.
            if self._cap_victims(key_of(job), [], now) != []:
                del board.promises[job]

    def _claimants(self, now: float) -> Iterator[tuple[LaneKey, Job]]:
        board, order = self._board, Order(self._board, now)
        lowest = min(attempt.job.spec.priority for attempt in self.candidates.values())
        lanes = [lane for lane in board.queue.lanes() if lane.key.priority > lowest]
        lanes.sort(key=order.of_head)
        stuck: dict[caps.CapName, int] = {}
        for lane in lanes:
            key = lane.key
            for since, _, job in self._front(lane, now, stuck):
                waited = now - since >= board.policy.preempt_after_s
                if not waited or (key.need, key.priority) in self._in_vain:
                    break
                if job not in board.promises:
                    yield key, job

    def _front(self, lane: Lane, now: float, stuck: dict[caps.CapName, int]) -> list[Entry]:
        """Return the jobs of a lane that may preempt.

        Under a cap one job at a time preempts, as the next might not be allowed to start.
        `stuck` collects the caps for which a job has to wait, each with that job's priority;
        no job of a lower priority may preempt its way past it.
        """
        board, key = self._board, lane.key
        cap = board.cap_on(key)
        if (cap and cap[0] in ("array", "failures")) or caps.exceeded_alone(board, key):
            return []
        if not key.max_parallel and board.gpu_cap(key) is None:
            return lane.entries[: len(board.promises) + _MOST_SEARCHES]
        names: list[caps.CapName] = [("owner", key.owner)]
        if key.project in board.project_caps:
            names.append(("project", key.project))
        if any(name in names for job in board.promises for name in caps.names_of(job)):
            return []
        if key.need.shape.gpus and any(stuck.get(name, -inf) > key.priority for name in names):
            return []
        if self._cap_victims(key, [], now) is None:
            if cap and board.fleet.emptied.spots(key.need):
                stuck.setdefault(caps.name_of(cap, key), key.priority)
            return []
        return lane.entries[:1]

    def _kept_from(self, key: LaneKey, job: Job, now: float) -> set[str]:
        """The hosts where it would delay a job of still higher priority that has to wait."""
        board, hosts = self._board, set()
        for (need, priority), (_, rival) in self._in_vain.items():
            waits = priority > key.priority and rival in board.queue
            if waits and (awaited := host_to_await(board, rival, need, now, ())):
                kept = Reservation(board, rival, need, awaited.host, now)
                if not (
                    kept.leaves_room_for(key.need) or kept.lends_to(board.lengths.span(job, now))
                ):
                    hosts.add(kept.host)
        return hosts

    def _cheapest(self, key: LaneKey, job: Job, now: float) -> tuple[str, list[Hold]] | None:
        board = self._board
        able = board.fleet.emptied.spots(key.need).keys() - self._kept_from(key, job, now)
        hosts = {
            attempt.task.host: None
            for attempt in reversed(self.candidates.values())
            if attempt.job.spec.priority < key.priority and attempt.task.host in able
        }
        spots = board.fleet.rooms.spots(key.need)
        if spots and not board.cap_at(key, min(spots.values())):
            # It has room, and is kept out by a job ahead of it; that is no reason to preempt there.
            hosts = {host: None for host in hosts if host not in spots}
        else:
            hosts |= {spot.host: None for spot in sorted(spots.values()) if spot.host in able}
        options = ((host, self._victims_for(host, key, now)) for host in hosts)
        found = ((host, holds) for host, holds in options if holds is not None)
        return min(
            islice(found, _HOSTS_COMPARED),
            key=lambda option: _cost(option[1], now),
            default=None,
        )

    def _victims_for(self, host: str, key: LaneKey, now: float) -> list[Hold] | None:
        """Choose the jobs to stop for room on a host and, on any host, for room under the caps."""
        for_room = self._cheapest_on(host, key, [], now)
        for_caps = None if for_room is None else self._cap_victims(key, for_room, now)
        if for_room is None or for_caps is None:
            return None
        if not for_caps:
            return for_room
        # Those that must go for the cap's sake may make room enough, so try that order too.
        first = self._cap_victims(key, [], now, near=host) or []
        then = self._cheapest_on(host, key, first, now) or []
        return min(for_room + for_caps, first + then, key=lambda holds: _cost(holds, now))

    def _cap_victims(
        self, key: LaneKey, leaving: list[Hold], now: float, near: str | None = None
    ) -> list[Hold] | None:
        """Choose the jobs to stop, beside `leaving`, so that the caps allow one job of the lane.

        None if that cannot be done. Jobs on the host `near` are the last to be spared.
        """
        board = self._board
        if not key.need.shape.gpus or board.gpu_cap(key) is None:
            return []
        gpus = board.fleet.gpu_range(key.need).most
        names = caps.excess(board, key, gpus, ())
        holds = dict.fromkeys(hold for name in names for hold in self._holds_under(name))
        gone = caps.freed_by(h for h in holds if h.stopping or h in leaving)
        victims = [
            hold
            for hold in holds
            if not hold.stopping and hold not in leaving and self._may_stop(hold, key.priority, now)
        ]
        there = board.fleet.rooms[near].holds if near else []
        victims.sort(key=lambda hold: (hold not in there, _cost([hold], now)))

        def suffices(stopped: list[Hold]) -> bool:
            return not caps.excess(board, key, gpus, gone + caps.freed_by(stopped))

        count = bisect_left(range(len(victims) + 1), True, key=lambda n: suffices(victims[:n]))
        if count > len(victims):
            return None
        chosen = victims[:count]
        for hold in reversed(victims[:count]):
            if suffices(others := [other for other in chosen if other is not hold]):
                chosen = others
        return chosen

    def _holds_under(self, name: caps.CapName) -> list[Hold]:
        """Return the live attempts that count towards a cap."""
        if self._by_cap is None:
            self._by_cap = defaultdict(list)
            for room in self._board.fleet.rooms.values():
                for hold in room.holds:
                    if hold.attempt and hold.attempt.task.gpu_share:
                        for its_name in caps.names_of(hold.attempt.job):
                            self._by_cap[its_name].append(hold)
        return self._by_cap[name]

    def _cheapest_on(
        self, host: str, key: LaneKey, leaving: list[Hold], now: float
    ) -> list[Hold] | None:
        """Empty if `leaving` and the jobs that are stopping anyway make room enough."""
        room, _ = once_cleared(self._board, host, now)
        if room.frame.site.slurm:
            return None
        for hold in leaving:
            if hold in room.holds:
                room.remove(hold)
        holds = [hold for hold in room.holds if self._may_stop(hold, key.priority, now)]
        for hold in holds:
            room.remove(hold)
        if not fit(key.need, room):
            return None
        # Sparing the dearest first can cost many small jobs where one large one would have done.
        holds.sort(key=lambda hold: _cost([hold], now))
        sets = [_needed(key.need, room.copy(), order) for order in (holds[::-1], holds)]
        return min(sets, key=lambda victims: _cost(victims, now))

    def _may_stop(self, hold: Hold, priority: int, now: float) -> bool:
        attempt = hold.attempt
        if attempt is None or attempt.key not in self.candidates or attempt.given_up:
            return False
        shield_s = self._board.policy.preempt_shield_s * attempt.job.preemptions
        return attempt.job.spec.priority < priority and now - hold.since >= shield_s


def _needed(need: Need, room: Room, removed: list[Hold]) -> list[Hold]:
    """Puts back, in order, every hold that is not in the way."""
    victims = []
    for hold in removed:
        if not fit(need, room.add(hold)):
            room.remove(hold)
            victims.append(hold)
    return victims


def _cost(holds: list[Hold], now: float) -> tuple[float, float]:
    """The highest priority among them, then the work that is lost."""
    attempts = [hold.attempt for hold in holds if hold.attempt]
    lost = sum((now - a.assigned_at) * max(a.task.gpu_share, 0.1) + _RESTART_S for a in attempts)
    return max((a.job.spec.priority for a in attempts), default=-float("inf")), lost
