"""Which preemptible jobs to stop so that a job of higher priority can start."""

from collections.abc import Iterator
from itertools import islice

from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.scheduling.board import Board
from gpudeck_broker.core.scheduling.fit import Need, fit
from gpudeck_broker.core.scheduling.lanes import Lane, LaneKey
from gpudeck_broker.core.scheduling.order import Order
from gpudeck_broker.core.scheduling.reservation import Reservation, host_to_await, once_cleared
from gpudeck_broker.core.scheduling.room import Hold, Room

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

    def victims(self, now: float) -> Iterator[tuple[Attempt, Job]]:
        """The caller marks each as stopping before it asks for the next."""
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

    def _claimants(self, now: float) -> Iterator[tuple[LaneKey, Job]]:
        board, order = self._board, Order(self._board, now)
        lowest = min(attempt.job.spec.priority for attempt in self.candidates.values())
        lanes = [lane for lane in board.queue.lanes() if lane.key.priority > lowest]
        lanes.sort(key=order.of_head)
        for lane in lanes:
            key = lane.key
            for since, _, job in self._front(lane):
                waited = now - since >= board.policy.preempt_after_s
                if not waited or (key.need, key.priority) in self._in_vain:
                    break
                if job not in board.promises:
                    yield key, job

    def _front(self, lane: Lane) -> list[tuple[float, int, Job]]:
        """Under a cap one job at a time preempts, as the next might not be allowed to start."""
        board, key = self._board, lane.key
        if not key.max_parallel and board.gpu_cap(key) is None:
            return lane.entries[: len(board.promises) + _MOST_SEARCHES]
        others = any(job.spec.owner == key.owner for job in board.promises)
        return [] if others or board.cap_on(key, key.need.shape.gpus) else lane.entries[:1]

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
        able = self._board.fleet.emptied.spots(key.need).keys() - self._kept_from(key, job, now)
        hosts = {
            attempt.host: None
            for attempt in reversed(self.candidates.values())
            if attempt.job.spec.priority < key.priority and attempt.host in able
        }
        options = ((host, self._cheapest_on(host, key, now)) for host in hosts)
        found = ((host, holds) for host, holds in options if holds is not None)
        return min(
            islice(found, _HOSTS_COMPARED),
            key=lambda option: _cost(option[1], now),
            default=None,
        )

    def _cheapest_on(self, host: str, key: LaneKey, now: float) -> list[Hold] | None:
        """Empty if the jobs that are stopping anyway make room enough."""
        room, _ = once_cleared(self._board, host, now)
        if room.frame.site.slurm or fit(key.need, self._board.fleet.rooms[host]):
            return None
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
    lost = sum((now - a.assigned_at) * max(a.gpu_share, 0.1) + _RESTART_S for a in attempts)
    return max((a.job.spec.priority for a in attempts), default=-float("inf")), lost
