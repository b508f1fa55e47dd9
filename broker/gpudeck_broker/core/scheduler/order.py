"""Who goes first."""

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.board import Board
from gpudeck_broker.core.scheduler.lanes import Lane, LaneKey, Standing

WIDE = 0.5
"""Of the largest host."""

# Below these, jobs keep the order in which they came.
_SHORT_RUN_S = 600
_SHORT_WAIT_S = 3600

_KEPT_S = (60, 3600)

_LENGTH_WEIGHT = 4
# Less than one point, so that length never outweighs priority.
_MOST_LENGTH_POINTS = 0.9
_WIDTH_AGEING = 2


class Order(dict[str, float]):
    """A rank is a moment: the job counts as if it had been waiting since then.

    Priority moves that moment back and the owner's recent use moves it forward, so waiting long
    enough makes up for either. The mapping is each owner's handicap in seconds.
    """

    def __init__(self, board: Board, now: float) -> None:
        super().__init__()
        self._board, self._now = board, now
        self.point_s = board.policy.ageing_s
        self.most_s = board.policy.fair_share_points * self.point_s

    def __missing__(self, owner: str) -> float:
        fleet = self._board.fleet
        share = self._board.ledger.share(owner, fleet.gpus, fleet.cpus, self._now)
        self[owner] = share * self.most_s
        return self[owner]

    def of_head(self, lane: Lane) -> float:
        since, _, job = lane.entries[0]
        standing = lane.standing
        if standing is None or standing.job is not job or standing.good_until < self._now:
            standing = lane.standing = self._standing(lane.key, job, since, lane.front_since)
        return self._now_of(standing) if standing.pace else standing.rank + self[standing.owner]

    def rank(self, key: LaneKey, job: Job, since: float, front_since: float = 0) -> float:
        """`front_since` is when the job came to the front of its lane, if others were ahead."""
        return self._now_of(self._standing(key, job, since, front_since))

    def for_length(self, job: Job) -> float:
        """Only history counts, so that giving a time limit never sets a job back."""
        usual_s = self._board.lengths.span(job, self._now).usual_s
        return _LENGTH_WEIGHT * max((usual_s or 0) - _SHORT_RUN_S, 0)

    def _now_of(self, standing: Standing) -> float:
        gain_s = standing.pace * max(self._now - standing.since - _SHORT_WAIT_S, 0)
        return standing.rank - gain_s + self[standing.owner]

    def _standing(self, key: LaneKey, job: Job, since: float, front_since: float) -> Standing:
        width = self._board.fleet.width(key.need.shape)
        pace = _WIDTH_AGEING * width
        if front_since > since:
            # Or a sweep that has run for days would outrank everyone by its age alone.
            since, pace = front_since, 0
        rank = since - key.priority * self.point_s
        if width < WIDE:
            rank += min(self.for_length(job), _MOST_LENGTH_POINTS * self.point_s)
        kept_s = min(max(self._now - since, _KEPT_S[0]), _KEPT_S[1])
        return Standing(job, key.owner, since, rank, pace, self._now + kept_s)
