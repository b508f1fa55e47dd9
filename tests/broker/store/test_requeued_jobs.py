from gpudeck.models.state import State
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.model import Adjustments
from tests.support.records import adding, attempt, job


def test_an_attempt_that_was_taken_back_leaves_no_row(db):
    queued = job(1)
    first, second = attempt(queued, host="a"), attempt(queued, host="b")
    second.key += "b"
    db.commit(adding(queued, first))
    first.state, first.finished_at = State.QUEUED, 2.0
    db.commit(Changes(attempts={first.key: first}, new_attempts={second.key: second}))
    assert [(kept.number, kept.task.host) for kept in db.history.attempts(1)] == [(0, "b")]


def test_the_hosts_that_a_job_failed_on_are_kept_in_order(db):
    queued = job(1)
    queued.adjustments = Adjustments(failed_on=("b", "a"), resume_on="a", files_only=True)
    db.commit(adding(queued))
    assert db.history.job(1).adjustments == queued.adjustments
