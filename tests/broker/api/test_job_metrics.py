"""The broker keeps the metrics that agents report, and names a job's trouble."""

import pytest

from gpudeck import JobRequest, Refused, limits
from gpudeck.models.metrics import MetricsReport, SeriesReport
from gpudeck.models.stream import Update
from tests.support.broker import ThreadBroker
from tests.support.notifications import receiver
from tests.support.waiting import until

__all__ = ["receiver"]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with ThreadBroker(tmp_path_factory.mktemp("broker")) as broker:
        yield broker


@pytest.fixture(scope="module")
def agent(broker):
    return broker.agent("gpu1", [24], features=["stop_on_nan"])


def losses(steps, *, whole=True, counted=False, add=0.0):
    points = [(step, step + add, 0) for step in steps]
    series = {"loss": SeriesReport(points=points, counted=counted)}
    return MetricsReport(main="loss", series=series, whole=whole)


def start(broker, agent, **fields):
    job_id = broker.client.submit(JobRequest(cmd=["train"], host_pin="gpu1", **fields)).id
    agent.running(job_id)
    return job_id


def curve(broker, job_id):
    return [(point.step, point.value) for point in broker.client.metrics(job_id).series["loss"]]


def test_a_row_with_metrics_shows_both_later_commits_and_later_metrics(broker, agent):
    job_id = start(broker, agent)
    with broker.http.stream("GET", "/stream") as stream:
        lines = (line for line in stream.iter_lines() if line.startswith("data: "))
        next(lines)
        rows = (row for line in lines for row in Update.model_validate_json(line[6:]).jobs)
        agent.use(job_id, metrics=losses([1]))
        assert next(row for row in rows if row.metrics).name is None
        broker.http.patch(f"/jobs/{job_id}", json={"name": "renamed"}).raise_for_status()
        agent.use(job_id, metrics=losses([2], whole=False))
        assert next(row for row in rows if row.metrics.get("loss") == 2).name == "renamed"
    agent.finish(job_id)


def test_repeated_points_count_once_and_reach_the_job_and_the_stream(broker, agent):
    job_id = start(broker, agent)
    assert broker.client.metrics(job_id).series == {}
    with broker.http.stream("GET", "/stream") as stream:
        lines = (line for line in stream.iter_lines() if line.startswith("data: "))
        next(lines)
        agent.use(job_id, metrics=losses([1, 2]))
        agent.use(job_id, metrics=losses([2, 3], whole=False))
        rows = (row for line in lines for row in Update.model_validate_json(line[6:]).jobs)
        row = next(row for row in rows if row.metrics.get("loss") == 3)
    assert (row.id, row.main_metric, row.trend[-1]) == (job_id, "loss", 3)
    assert curve(broker, job_id) == [(1, 1), (2, 2), (3, 3)]
    agent.finish(job_id, metrics=losses([1, 2, 3, 4]))
    assert broker.client.job(job_id).metrics == {"loss": 4}


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (losses([3, 4], add=0.5), [(1, 1), (2, 2), (3, 3.5), (4, 4.5)]),
        (losses([1], counted=True, add=0.5), [(1, 1), (2, 2), (3, 3), (4, 1.5)]),
    ],
)
def test_a_curve_continues_across_attempts(broker, agent, second, expected):
    job_id = start(broker, agent, max_retries=1)
    agent.finish(job_id, 1, metrics=losses([1, 2, 3], counted=second.series["loss"].counted))
    agent.finish(job_id, metrics=second)
    assert curve(broker, job_id) == expected


def test_the_trend_spans_the_whole_attempt_however_its_points_arrive(broker, agent):
    job_id = start(broker, agent)
    for first in range(0, 256, 32):
        agent.use(job_id, metrics=losses(range(first, first + 32), whole=not first))
    means = [first + 7.5 for first in range(0, 256, 16)]
    assert broker.client.job(job_id).trend == means
    repeated = MetricsReport(series={"loss": SeriesReport(points=[(20, None, 0)])}, whole=False)
    agent.use(job_id, metrics=repeated)
    assert broker.client.job(job_id).trend == [7.5, None]
    agent.finish(job_id, metrics=losses(range(256)))
    assert broker.client.job(job_id).trend == means


def test_a_long_curve_is_thinned_and_keeps_both_ends(broker, agent):
    job_id = start(broker, agent)
    for first in range(1, 2001, 500):
        agent.use(job_id, metrics=losses(range(first, first + 500), whole=first == 1))
    points = curve(broker, job_id)
    assert limits.METRIC_POINTS / 2 <= len(points) <= limits.METRIC_POINTS
    assert (points[0], points[-1]) == ((1, 1), (2000, 2000))
    agent.finish(job_id)


def test_a_broker_that_lacks_the_whole_series_asks_for_it(broker, agent):
    job_id = start(broker, agent)
    agent.use(job_id, metrics=losses([9], whole=False))
    until(lambda: agent.beat().json()["resend_metrics"] == [agent.running(job_id).key])
    agent.use(job_id, metrics=losses([8, 9]))
    assert agent.beat().json()["resend_metrics"] == []
    assert curve(broker, job_id) == [(8, 8), (9, 9)]
    agent.finish(job_id)


def test_a_nan_loss_is_flagged_once_and_cleared_when_it_recovers(broker, agent):
    job_id = start(broker, agent)
    nan = MetricsReport(main="loss", series={"loss": SeriesReport(points=[(1, None, 0)])})
    agent.use(job_id, metrics=nan, nan_metric="loss")
    agent.beat()
    job = broker.client.job(job_id)
    assert (job.metrics, job.stopping) == ({"loss": None}, None)
    assert job.warning == "NaN loss: loss stays NaN or infinite."
    assert len(broker.client.events(job_id=job_id, event="job_nan")) == 1
    agent.use(job_id, metrics=losses([2]))
    assert broker.client.job(job_id).warning is None
    agent.finish(job_id)


def test_a_nan_loss_is_notified(broker, agent, receiver):
    url, received = receiver
    broker.configure(f'[notify.lab]\nurl = "{url}/lab"\nevents = ["job_nan"]')
    job_id = start(broker, agent)
    agent.use(job_id, nan_metric="loss")
    [message] = until(lambda: received.get("/lab"))
    assert message.startswith(f"Job {job_id} has a NaN loss")
    agent.finish(job_id)
    broker.configure("")


def test_an_older_agent_is_passed_over_for_stop_on_nan(broker, agent):
    broker.agent("old", [24])
    request = JobRequest(cmd=["train"], stop_on_nan=True, host_pin="old")
    with pytest.raises(Refused, match="too old for stop_on_nan"):
        broker.client.submit(request)


def test_stop_on_nan_fails_the_job_without_a_retry(broker, agent):
    job_id = start(broker, agent, stop_on_nan=True, max_retries=3, gpus=1)
    agent.use(job_id, nan_metric="loss")
    job = broker.client.wait(job_id, timeout_s=20)
    assert (job.state, job.termination_reason, job.attempt) == ("failed", "nan_loss", 0)


def test_a_job_that_ends_on_nan_before_it_is_stopped_fails_too(broker, agent):
    job_id = start(broker, agent, stop_on_nan=True)
    agent.finish(job_id, nan_metric="loss")
    assert broker.client.job(job_id).termination_reason == "nan_loss"


def test_a_quiet_job_says_so_and_loses_its_finish_time(broker, agent):
    job_id = start(broker, agent)
    agent.use(job_id, progress=0.5, remaining_s=10, silent_s=720, position="epoch 3")
    job = broker.client.job(job_id)
    assert (job.warning, job.position) == (None, "epoch 3")
    assert job.eta_finish_p50_s is not None
    agent.use(job_id, progress=0.5, remaining_s=10, silent_s=720, quiet_s=720)
    job = broker.client.job(job_id)
    assert job.warning.startswith("No output for 12m")
    assert (job.quiet_s, job.eta_finish_p50_s, job.eta_p50_s) == (720, None, None)
    assert job_id in [each.id for each in broker.client.jobs(warnings_only=True).jobs]
    agent.finish(job_id)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("ModuleNotFoundError: No module named 'timm'", "Install the module"),
        ("RuntimeError: CUDA driver error: out of memory", "lower the batch size"),
        ("DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1275", "NCCL_DEBUG=INFO"),
        ("OSError: [Errno 28] No space left on device", "A disk is full"),
        ("RuntimeError: unable to write to file </torch_1_2>: No space left on device", "/dev/shm"),
    ],
)
def test_a_common_error_comes_with_advice(broker, agent, line, advice):
    job_id = start(broker, agent)
    agent.finish(job_id, 1, error_line=line)
    detail = broker.client.job(job_id).termination_detail
    assert detail.startswith(line)
    assert advice in detail
    agent.finish(start(broker, agent))  # or the failures in a row would drain the host


def test_new_metrics_keep_a_job_from_being_idle_and_an_idle_job_is_listed(tmp_path):
    with ThreadBroker(tmp_path, '[idle]\nwarn_after_s = "20s"\n') as broker:
        agent = broker.agent("gpu1", [{"total_gb": 24, "utilization": 0}] * 2)
        training, idle = (start(broker, agent, gpus=1) for _ in range(2))
        for step in range(1, 8):
            broker.clock_offset_s += 5
            agent.use(idle)
            agent.use(training, metrics=losses([step], whole=False))
        until(lambda: broker.client.job(idle).idle_s)
        assert broker.client.job(training).idle_s is None
        assert [job.id for job in broker.client.jobs(warnings_only=True).jobs] == [idle]
