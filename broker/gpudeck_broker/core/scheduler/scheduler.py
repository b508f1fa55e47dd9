"""What the rest of the broker calls."""

from collections.abc import Callable, Mapping, Sequence

from gpudeck.models.preflight import HostVerdict
from gpudeck_broker.core.estimator import Estimate, Estimator
from gpudeck_broker.core.model import Attempt, Blocked, Job, Shape, Worker
from gpudeck_broker.core.scheduler.advice import Adviser
from gpudeck_broker.core.scheduler.board import Board
from gpudeck_broker.core.scheduler.fit import need_of
from gpudeck_broker.core.scheduler.forecast import Forecast
from gpudeck_broker.core.scheduler.lanes import key_of
from gpudeck_broker.core.scheduler.ledger import Ledger, Tenancy, tenancy_of
from gpudeck_broker.core.scheduler.lengths import SHOWN_FOR_S, Lengths
from gpudeck_broker.core.scheduler.placement import Placement, placement_at
from gpudeck_broker.core.scheduler.policy import Policy
from gpudeck_broker.core.scheduler.preemption import Preemption
from gpudeck_broker.core.scheduler.room import Room
from gpudeck_broker.core.scheduler.rounds import Round
from gpudeck_broker.core.scheduler.survey import room_of, room_once_started, room_with, room_without


class Scheduler:
    """The caller owns the workers and the jobs' states, and says when they have changed."""

    def __init__(self, workers: dict[str, Worker], estimator: Estimator, policy: Policy) -> None:
        self._workers = workers
        self._board = Board(policy, Lengths(estimator), Ledger(policy.fair_share_half_life_s))
        self._preemption = Preemption(self._board)
        self._adviser = Adviser(self._board, workers)
        self._tenancies: dict[str, Tenancy] = {}
        self.configure(policy, {})

    def configure(self, policy: Policy, project_max_gpus: Mapping[str, int]) -> None:
        board = self._board
        board.policy, board.ledger.half_life_s = policy, policy.fair_share_half_life_s
        board.project_caps = {name.casefold(): cap for name, cap in project_max_gpus.items()}
        for lane in board.queue.lanes():
            lane.standing = None
        for host in self._workers:
            self.worker_changed(host)

    def worker_changed(self, host: str) -> bool:
        """Whether what it offers has changed."""
        if worker := self._workers.get(host):
            return self._board.fleet.put(room_of(worker, self._board.policy))
        return self._board.fleet.drop(host)

    def enqueue(self, jobs: Sequence[Job]) -> None:
        """Only jobs that are ready to start. Dequeue a job before changing what it asks for."""
        self._board.queue.add(jobs)

    def dequeue(self, jobs: Sequence[Job]) -> None:
        board = self._board
        board.queue.remove(jobs)
        if board.promises:
            board.promises = {job: at for job, at in board.promises.items() if job in board.queue}

    def pause_arrays(self, failures: Mapping[int, int]) -> None:
        """Start only the retries of these arrays, given with their numbers of failed members."""
        self._board.paused_arrays = dict(failures)

    def started(self, attempt: Attempt, now: float) -> None:
        if attempt.key not in self._tenancies:
            tenancy = self._tenancies[attempt.key] = _tenancy(attempt)
            self._board.ledger.open(tenancy, attempt.assigned_at, now)
        self._note_preemptible(attempt)
        self._amend(attempt, room_with)

    def running(self, attempt: Attempt) -> None:
        """Note that the attempt's process has begun, or that its job has a new spec."""
        self._note_preemptible(attempt)
        if room := self._board.fleet.rooms.get(attempt.task.host):
            for hold in room.holds:
                if hold.attempt is attempt:
                    hold.forget_late_end()
        self._amend(attempt, room_once_started)

    def ended(self, attempt: Attempt, now: float) -> None:
        if tenancy := self._tenancies.pop(attempt.key, None):
            self._board.ledger.close(tenancy, now)
        self._preemption.candidates.pop(attempt.key, None)
        self._amend(attempt, room_without)

    def remember(self, attempt: Attempt) -> None:
        """An attempt that ended before this scheduler was made, for fair share."""
        if attempt.finished_at is not None:
            self._board.ledger.remember(_tenancy(attempt), attempt.assigned_at, attempt.finished_at)

    def plan(
        self,
        now: float,
        start: Callable[[Job, Placement], None],
        preempt: Callable[[Attempt, Job], None],
    ) -> None:
        """One pass. `start` must dequeue the job, and call `started` if it makes an attempt."""
        board = self._board
        round_ = Round(board, now)
        for job, lane, spot in round_.starts():
            start(job, placement_at(spot, board.fleet.rooms[spot.host].frame, lane.key.need.shape))
            lane.note_start(now)
            if job in board.queue:
                raise RuntimeError(f"job {job.id} was started and is still queued")
        board.awaited = round_.awaited or board.awaited
        self._adviser.last_round = round_
        for victim, job in self._preemption.victims(now):
            preempt(victim, job)

    def could_run(self, shape: Shape, limit_s: float | None) -> list[str]:
        """The hosts that could ever run it, whatever their state."""
        return self._board.fleet.able(need_of(shape, limit_s))[:]

    def above_cap(self, job: Job) -> str | None:
        """Say why the job can never start, if it asks for more than a GPU cap allows."""
        reason = self._adviser.above_cap(key_of(job))
        return reason.text if reason else None

    def verdicts(self, job: Job, now: float, *, cards: bool) -> list[HostVerdict]:
        return self._adviser.verdicts(job, now, cards=cards)

    def try_out(self, job: Job, now: float) -> Placement | None:
        """Where a pass would start the job if it were queued now."""
        return self._adviser.try_out(job, now)

    def wait_reason(self, job: Job, now: float) -> str:
        return self._adviser.wait_reason(job, now)

    def estimate(self, job: Job, now: float) -> Estimate | None:
        card_model = job.live.task.card_model if job.live else None
        return self._board.lengths.estimate(job, now, card_model, SHOWN_FOR_S)

    def remaining(self, attempt: Attempt, now: float) -> tuple[float, float, str] | None:
        """The p50 and p90 of its time left, and their basis."""
        return self._board.lengths.remaining(attempt, now, SHOWN_FOR_S)

    def forecast(self, now: float, blocked: Mapping[int, Blocked]) -> Forecast:
        return Forecast(self._board, now, blocked)

    def _note_preemptible(self, attempt: Attempt) -> None:
        if attempt.job.spec.request.preemptible:
            self._preemption.candidates[attempt.key] = attempt
        else:
            self._preemption.candidates.pop(attempt.key, None)

    def _amend(self, attempt: Attempt, change: Callable[[Room, Attempt], Room | None]) -> None:
        if (room := self._board.fleet.rooms.get(attempt.task.host)) is None:
            return
        if amended := change(room, attempt):
            self._board.fleet.put(amended)
        else:
            self.worker_changed(attempt.task.host)


def _tenancy(attempt: Attempt) -> Tenancy:
    return tenancy_of(attempt.job, attempt.task.gpu_share, attempt.task.claim.cpus)
