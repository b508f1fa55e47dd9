from gpudeck.models.history import Sample
from gpudeck.models.state import State
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.curves import Curve
from gpudeck_broker.store import EventFilter, retention
from tests.support.records import (
    adding,
    array,
    attempt,
    changing,
    event,
    idempotency_record,
    ids,
    job,
    spec,
)

SECRET = {"KEY": "hunter2"}


def end(member, at, state=State.COMPLETED):
    member.state, member.finished_at = state, at
    return member


def test_values_are_erased_once_the_last_job_that_needs_them_is_old(db):
    old, recent, live = job(1, 5.0, env=SECRET), job(2, 50.0, env=SECRET), job(3, env=SECRET)
    first, last = array(4, 2, env=SECRET)
    db.commit(adding(old, recent, live, end(first, 5.0), last))
    assert db.history.job(1).spec.request.env == SECRET

    assert db.erase_env(10) == [1]
    erased = db.history.job(1).spec
    assert (erased.env_erased, erased.request.env) == (True, {"KEY": ""})
    db.commit(changing(end(last, 6.0)))
    assert (db.erase_env(10), db.erase_env(10)) == ([4], [])
    assert [found.spec.request.env for found in db.history.jobs([2, 3])] == [SECRET] * 2


def test_the_values_that_an_edit_left_behind_are_erased(db):
    edited = job(1, env=SECRET)
    db.commit(adding(edited))
    edited.spec = spec(2, env=SECRET)
    db.commit(Changes(specs=[edited.spec], jobs={1: edited}))
    assert db.erase_env(10) == [1]


def test_a_job_keeps_all_its_logs_as_long_as_its_last(db):
    old, retried = job(1, 5.0), job(2, 50.0)
    early = attempt(retried, finished_at=5.0)
    db.commit(adding(old, attempt(old), retried, early, attempt(retried, number=1)))
    assert db.logs_to_prune(10) == [(1, "1.0.n")]
    assert db.mark_logs_pruned(["1.0.n"]) == 1
    assert db.logs_to_prune(10) == []
    assert db.history.attempts(1)[0].task.log_pruned


def test_a_pruned_job_keeps_its_final_state_and_its_id_is_not_reused(db):
    kept, gone = job(1, 50.0), job(2, 5.0, State.FAILED)
    events = [event(1, job_id=1), event(2, job_id=2), event(3, "worker_online")]
    db.commit(adding(kept, gone, attempt(gone), *events))
    db.save_samples({"2.0.n": [Sample(at=1)]}, {})
    db.save_curves({each: {"loss": Curve([(1, 0.5, 2.0)])} for each in (kept, gone)})

    assert db.prune_jobs(10) == [(2, "2.0.n")]
    history, stored = db.history, db.load()
    assert (history.job(2), history.attempts(2)) == (None, [])
    assert history.attempt_samples(["2.0.n"]) == {}
    assert list(history.curves([1, 2])) == [1]
    assert ids(history.events(EventFilter(), 9)) == [1]
    assert history.final_states([1, 2, 3]) == {1: State.COMPLETED, 2: State.FAILED}
    assert (stored.next_job_id, stored.next_spec_id, stored.next_event_id) == (3, 3, 4)
    assert ids(stored.recent_jobs) == [1]


def test_pruning_spares_a_live_array_and_a_job_whose_attempt_is_open(db):
    first, last = array(1, 2)
    given_up = job(3, 5.0, State.ORPHANED)
    db.commit(adding(end(first, 5.0), last, given_up, attempt(given_up, finished_at=None)))
    db.prune_jobs(10)
    assert ids(db.history.jobs(range(9))) == [1, 2, 3]

    db.commit(changing(end(last, 50.0, State.FAILED)))
    db.prune_jobs(10)
    assert ids(db.history.jobs(range(9))) == [2, 3]
    assert db.history.array(1).states == {State.COMPLETED: 1, State.FAILED: 1}


def test_pruning_goes_on_past_batches_of_jobs_that_never_ran(db):
    db.commit(
        adding(*(end(m, 5.0, State.CANCELLED) for m in array(1, 2 * retention.BATCH_SIZE + 1)))
    )
    while db.prune_jobs(10):
        pass
    assert db.history.state_counts() == {}


def test_old_idempotency_records_and_samples_are_deleted(db):
    db.commit(Changes(idempotency_records=[idempotency_record(str(at), at=at) for at in (5, 50)]))
    db.save_samples({}, {"a": [Sample(at=5), Sample(at=50)]})
    assert (db.prune_idempotency_records(10), db.prune_worker_samples(10)) == (1, 1)
    assert [record.at for record in db.history.idempotency_records_since(0)] == [50]
    assert db.history.worker_samples("a") == [Sample(at=50)]


def test_a_sweep_and_its_reruns_expire_together(db):
    sweep, reruns, other = array(1, 3), array(4, 2), array(8, 2)
    alone, rerun_again = job(6, 5.0), job(7, 50.0)
    reruns[0].spec.rerun_of_array = alone.spec.rerun_of_array = 1
    rerun_again.spec.rerun_of_array = 4
    old = [end(member, 5.0, State.FAILED) for member in (*sweep, *reruns, *other)]
    db.commit(adding(*old, alone, rerun_again))
    db.prune_jobs(10)
    assert ids(db.history.jobs(range(20))) == [1, 2, 3, 4, 5, 6, 7]
    assert ids(db.history.reruns_of_array(1)) == [4, 5, 6, 7]
    db.prune_jobs(60)
    assert db.history.jobs(range(20)) == []
