import pytest

from gpudeck.models.history import Sample
from gpudeck.models.state import State
from gpudeck_broker.core.model import TaskStatus
from gpudeck_broker.store import EventFilter, JobFilter
from tests.support.records import adding, array, attempt, event, ids, job

HOUR = 3600.0


@pytest.fixture
def history(db):
    jobs = [
        job(1, 10.0, project="Straße", worker="a", manifest="old"),
        job(2, 20.0, State.FAILED, project="STRASSE", worker="a", owner="bo", manifest="new"),
        job(3, 30.0, State.CANCELLED, project="100%"),
        job(4, None, State.RUNNING, worker="b", manifest="live"),
        *array(5, 3),
    ]
    jobs[2].cause_id, jobs[3].warning = 2, "odd"
    jobs[4].state, jobs[5].state = State.FAILED, State.COMPLETED
    runs = [attempt(jobs[0], 1.0), attempt(jobs[1], 11.0), attempt(jobs[3], 25.0, host="b")]
    events = [
        event(1, at=1.0, job_id=1, project="Straße"),
        event(2, "worker_online", at=5.0, source="worker"),
        event(3, "job_failed", at=9.0, job_id=2, project="STRASSE"),
    ]
    db.commit(adding(*jobs, *runs, *events))
    return db.history


def test_pages(history):
    for selection, expected in [
        (JobFilter(), [7, 6, 5, 4, 3, 2, 1]),
        (JobFilter(states=[State.FAILED, State.RUNNING]), [5, 4, 2]),
        (JobFilter(states=[State.FAILED], project="strasse"), [2]),
        (JobFilter(project="strasse"), [2, 1]),
        (JobFilter(project="%"), []),
        (JobFilter(project="\0' OR 1=1 --"), []),
        (JobFilter(owner="bo"), [2]),
        (JobFilter(worker="a"), [2, 1]),
        (JobFilter(array_id=5), [7, 6, 5]),
        (JobFilter(array_id=2**53), []),
        (JobFilter(warnings_only=True), [4]),
        (JobFilter(before_id=3), [2, 1]),
    ]:
        for offset in (0, 1, 2**53):
            jobs, total = history.page(selection, 2, offset)
            assert (ids(jobs), total) == (expected[offset : offset + 2], len(expected)), selection
    assert history.page(JobFilter(), 0) == ([], 7)


def test_lookups(history):
    assert ids(history.jobs([3, 1, 99, 1, *range(100, 20_000)])) == [1, 3]
    assert (history.array(5).size, history.array(6)) == (3, None)
    assert ids(history.cancelled_because_of([1, 2])) == [3]
    assert (ids(history.failures_on("a", 15)), history.failures_on("a", 25)) == ([2], [])
    assert history.final_states([2, 4, 99]) == {2: State.FAILED}
    assert history.known_attempts(["1.0.n", "1.0.other", "\0"]) == {"1.0.n"}
    assert history.manifests_in_use(15) == {"new", "live"}


def test_attempts_in_a_period(history):
    def between(*period, **more):
        return [found.job.id for found in history.attempts_between(*period, **more)]

    assert between(None, None) == [1, 2, 4]
    assert between(15, 22) == [2]
    assert between(100, None) == [4]
    assert between(None, None, project="strasse") == [1, 2]
    assert between(None, None, array_id=5) == []
    assert between(None, None, limit=2) == [2, 4]


def test_events(history):
    for selection, expected in [
        (EventFilter(), [2, 3]),
        (EventFilter(after_id=0), [1, 2]),
        (EventFilter(since=9), [3]),
        (EventFilter(since=10), []),
        (EventFilter(job_id=1), [1]),
        (EventFilter(project="strasse"), [1, 3]),
        (EventFilter(event="job_failed"), [3]),
        (EventFilter(source="worker"), [2]),
    ]:
        assert ids(history.events(selection, 2)) == expected, selection


def test_usage_counts_the_part_of_each_run_inside_the_period(db):
    share = job(1, 2 * HOUR, State.FAILED, project="Vision")
    pair = job(2, None, State.RUNNING, project="vision")
    unstarted = job(3, None, State.ASSIGNED, owner="bo")
    runs = [
        attempt(share, 0.0, gpu_share=0.5, vram_reserved_gb=12, peak_vram_gb=6, waited_s=10),
        attempt(pair, HOUR, cpus=4, gpu_share=2, vram_reserved_gb=48, peak_vram_gb=10, waited_s=30),
        attempt(unstarted, HOUR, host="b", gpu_share=1, started_at=None),
    ]
    runs[0].mean_gpu_percent, runs[1].mean_gpu_percent = 20, 80
    runs[0].idle_s, runs[1].idle_s = HOUR, HOUR / 2
    db.commit(adding(share, pair, unstarted, *runs))

    ada, bo = db.history.usage("owner", HOUR, None, now=3 * HOUR)
    assert ada.model_dump() == pytest.approx(
        {"key": "ada", "jobs": 2, "attempts": 2, "failures": 1, "gpu_hours": 4.5, "cpu_hours": 9}
        | {"mean_wait_s": 20, "max_wait_s": 30, "mean_gpu_percent": 60}
        | {"vram_reserved_gb_hours": 108, "vram_used_gb_hours": 46}
        | {"idle_gpu_hours": 1.25, "booked_gpu_hours": None, "outside": False}
    )
    assert (bo.gpu_hours, bo.vram_used_gb_hours, bo.mean_gpu_percent) == (0, None, None)
    assert [row.jobs for row in db.history.usage("project", None, None, 3 * HOUR)] == [2, 1]
    (early,) = db.history.usage("host", None, HOUR / 2, 3 * HOUR)
    assert (early.key, early.gpu_hours) == ("a", pytest.approx(0.25))


def test_samples_are_kept_and_long_series_downsampled(db):
    many = [Sample(at=at, ram_gb=at % 2) for at in range(2000)]
    db.save_samples({"1.0.n": many[:3]}, {"a": many, "b": many[:1]})
    db.save_samples({"1.0.n": many[:2]}, {"a": many[-1:]})
    assert db.history.attempt_samples(["1.0.n", "9.0.n"]) == {"1.0.n": many[:2]}
    assert db.history.worker_samples("a", 10, 12) == many[10:13]
    assert db.history.worker_samples("unknown") == []
    downsampled = db.history.worker_samples("a")
    assert 400 < len(downsampled) < 510
    assert downsampled == sorted(downsampled, key=lambda sample: sample.at)
    assert (downsampled[100].ram_gb, downsampled[100].vram_gb) == (
        pytest.approx(0.5, abs=0.2),
        None,
    )


def test_a_hosts_failures_include_the_multi_node_jobs_that_failed_there(db):
    failed = job(1, ended=20, state=State.FAILED, worker="a")
    failed.tasks = (
        TaskStatus("a", (), State.CANCELLED, 143),
        TaskStatus("b", (), State.FAILED, 1, is_cause=True),
    )
    db.commit(adding(failed, job(2, ended=20, state=State.FAILED, worker="a")))
    assert [ids(db.history.failures_on(host, 15)) for host in "abc"] == [[1, 2], [1], []]


def test_a_range_is_summed_up_by_its_first_job_in_each_final_state(db):
    failed = [job(n, 50.0, State.FAILED) for n in (3, 5)]
    db.commit(adding(job(1, 5.0), job(2, 5.0), *failed, job(4), job(7, 50.0)))
    db.prune_jobs(10)
    assert sorted(db.history.first_in_each_final_state(range(1, 6))) == [1, 3]
    assert db.history.first_in_each_final_state(range(4, 6)) == [5]
    assert db.history.first_in_each_final_state(range(4, 8)) is None


def test_running_totals_are_saved_with_samples_unless_the_attempt_has_ended(db):
    ended, running = job(1, HOUR, State.FAILED, owner="bo"), job(2, None, State.RUNNING)
    runs = [attempt(ended, 0.0, gpu_share=1), attempt(running, 0.0, gpu_share=1)]
    db.commit(adding(ended, running, *runs))
    for run in runs:
        run.mean_gpu_percent = 40
    db.save_samples({}, {}, runs)
    rows = db.history.usage("owner", None, None, HOUR)
    assert {row.key: row.mean_gpu_percent for row in rows} == {"ada": 40, "bo": None}
