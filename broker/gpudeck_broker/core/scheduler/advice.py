"""Answers to "would it start?" and "why does it wait?", from the pass that the scheduler runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpudeck.models.preflight import HostVerdict, Reason
from gpudeck_broker.core.model import Job, Worker
from gpudeck_broker.core.scheduler import caps, explain
from gpudeck_broker.core.scheduler.board import Board
from gpudeck_broker.core.scheduler.budget import card_budgets
from gpudeck_broker.core.scheduler.fit import Need, Spot, fit
from gpudeck_broker.core.scheduler.lanes import LaneKey, key_of
from gpudeck_broker.core.scheduler.placement import Placement, placement_at
from gpudeck_broker.core.scheduler.reservation import Reservation
from gpudeck_broker.core.scheduler.room import Room
from gpudeck_broker.core.scheduler.rounds import Round
from gpudeck_broker.core.scheduler.simulation import Simulation

# In a fleet this small, every answer is worked out afresh after a change.
_SMALL_FLEET = 16
_KEPT_S_PER_HOST = 0.02
_MOST_SHORTAGES = 5000


class _Shortage(NamedTuple):
    text: str
    version: int
    good_until: float


class Adviser:
    def __init__(self, board: Board, workers: dict[str, Worker]) -> None:
        self.last_round = Round(board, 0)
        self._board, self._workers = board, workers
        self._shortages: dict[Need, _Shortage] = {}

    def try_out(self, job: Job, now: float) -> Placement | None:
        need = key_of(job).need
        spot, _ = self._rehearse(job, need, now)
        if spot is None:
            return None
        return placement_at(spot, self._board.fleet.rooms[spot.host].frame, need.shape)

    def verdicts(self, job: Job, now: float, *, cards: bool) -> list[HostVerdict]:
        key = key_of(job)
        chosen, reserved = self._rehearse(job, key.need, now)
        verdicts = []
        for host, room in sorted(self._board.fleet.rooms.items()):
            if job.adjustments.required_host in (None, host):
                verdict = self._verdict(job, key, room, chosen, reserved.get(host))
            else:
                verdict = _never(host, [explain.saved_on_reason(job.adjustments)])
            worker = self._workers[host]
            verdict.simulated = worker.facts.simulated
            if cards:
                budgets = card_budgets(worker, self._board.policy)
                verdict.cards = explain.card_verdicts(key.need.shape, room, budgets, worker)
            verdicts.append(verdict)
        return verdicts

    def wait_reason(self, job: Job, now: float) -> str:
        board = self._board
        lane = board.queue.lane_of(job)
        key = lane.key if lane else key_of(job)
        spots = board.fleet.rooms.spots(key.need)
        if job in board.promises:
            return f"waits for preempted jobs to stop on {board.promises[job]}"
        if board.fleet.able(key.need) and (
            cap := self._cap(job, key, min(spots.values(), default=None))
        ):
            return cap.text
        tied_to = job.adjustments.required_host
        if not spots and tied_to:
            worker = self._workers.get(tied_to)
            return explain.waits_for_files(job.adjustments, key.need, board.fleet, worker)
        if not spots:
            return self._shortage(key.need, now)
        # No pass has seen a job that is not queued, and so none has had to keep it out.
        chosen, reserved = (None, {}) if lane else self._rehearse(job, key.need, now)
        for host, kept in (self.last_round.reserved if lane else reserved).items():
            if host in spots and kept.job is not job and not chosen:
                text = explain.reserved_reason(kept.job.id, key.need.shape, kept.need.shape).text
                saved_on = explain.saved_on_reason(job.adjustments).text
                return f"{saved_on}, where {text}" if tied_to else text
        return "about to start" if chosen or (lane and lane.head is job) else "waits for its turn"

    def above_cap(self, key: LaneKey) -> Reason | None:
        """Say why such a job can never start, if it asks for more than a GPU cap allows."""
        if cap := caps.exceeded_alone(self._board, key):
            return explain.above_cap_reason(cap, key, self._board.fleet.gpu_range(key.need).least)
        return None

    def _rehearse(
        self, job: Job, need: Need, now: float
    ) -> tuple[Spot | None, dict[str, Reservation]]:
        """Where a pass would start the job, and what it would reserve for others."""
        if not self._board.fleet.rooms.spots(need):
            return None, {}
        with self._queued(job):
            round_ = Round(self._board, now)
            first = next(round_.starts(), None)
            reserved = {host: kept for host, kept in round_.reserved.items() if kept.job is not job}
            if first is None or first.job is job:
                return first and first.spot, reserved
            return Simulation(self._board, now).spot_in_first_pass(job), reserved

    @contextmanager
    def _queued(self, job: Job) -> Iterator[None]:
        guests = [] if job in self._board.queue else [job]
        self._board.queue.add(guests)
        try:
            yield
        finally:
            self._board.queue.remove(guests)

    def _verdict(
        self, job: Job, key: LaneKey, room: Room, chosen: Spot | None, kept: Reservation | None
    ) -> HostVerdict:
        host, need = room.frame.host, key.need
        if reasons := explain.never_reasons(need, room):
            return _never(host, reasons)
        if reason := self.above_cap(key):
            return _never(host, [reason])
        spot = self._board.fleet.rooms.spots(need).get(host)
        reasons = [] if spot else explain.wait_reasons(need.shape, room, self._workers[host])
        if chosen and chosen.host == host:
            spot = chosen
        elif spot and kept and not (spot := fit(need, kept.spare)):
            reasons.append(explain.reserved_reason(kept.job.id, need.shape, kept.need.shape))
        if cap := self._cap(job, key, spot):
            reasons.append(cap)
        if not reasons and not chosen:
            reasons.append(Reason(code="queue", text="jobs ahead of it take the room"))
        if reasons or spot is None:
            return HostVerdict(host=host, verdict="wait", summary=_join(reasons), reasons=reasons)
        indices = [room.frame.cards[at].number for at in spot.cards]
        cards = f" on card{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"
        summary = "goes to Slurm now" if room.frame.site.slurm else "runs now"
        summary += cards if indices else ""
        return HostVerdict(host=host, verdict="now", summary=summary, gpu_indices=indices)

    def _cap(self, job: Job, key: LaneKey, spot: Spot | None) -> Reason | None:
        if reason := self.above_cap(key):
            return reason
        cap = self._board.cap_at(key, spot) if spot else self._board.cap_on(key)
        if cap:
            return explain.cap_reason(cap, key)
        first = self.last_round.ahead_under_cap(key)
        if spot and not first:
            first = self.last_round.reserving_under_cap(job, key, spot)
        if first and (lane := self._board.queue.lane_of(first)) and lane.key != key:
            return Reason(code="cap", text=f"job {first.id} is first in line under the GPU cap")
        return None

    def _shortage(self, need: Need, now: float) -> str:
        fleet = self._board.fleet
        known = self._shortages.get(need)
        if known is None or (known.version != fleet.rooms.version and known.good_until <= now):
            rooms = [fleet.rooms[host] for host in fleet.able(need)]
            text = (
                explain.shortage(need.shape, rooms, self._workers)
                if rooms
                else explain.nowhere(need, fleet)
            )
            if len(self._shortages) >= _MOST_SHORTAGES:
                self._shortages.clear()
            # Unequal times, or one page of jobs would have to work them all out again.
            spread = 1 + (fleet.rooms.version + len(self._shortages)) % 7 / 7
            kept_s = max(0, len(rooms) - _SMALL_FLEET) * _KEPT_S_PER_HOST * spread
            known = self._shortages[need] = _Shortage(text, fleet.rooms.version, now + kept_s)
        return known.text


def _never(host: str, reasons: list[Reason]) -> HostVerdict:
    return HostVerdict(host=host, verdict="never", summary=_join(reasons), reasons=reasons)


def _join(reasons: list[Reason]) -> str:
    return ". ".join(reason.text for reason in reasons)
