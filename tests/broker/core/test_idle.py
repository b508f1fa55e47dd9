"""Idle and stuck jobs: the flag, the count of idle time, and stopping them for a waiting job."""

import pytest
from pydantic import ValidationError

from gpudeck.models.metrics import MetricsReport, SeriesReport
from gpudeck.models.worker import AttemptUsage, CardProcess
from gpudeck_broker.core import idle
from gpudeck_broker.core.idle import IdlePolicy
from gpudeck_broker.core.scheduler import Policy

MINUTE = 60


class Lab:
    """Sends a heartbeat each minute, in which each job uses its cards as `loads` says."""

    def __init__(self, sim):
        self.sim = sim
        self.policy = IdlePolicy(warn_after_s="30m", stop_after_s="1h")
        self.loads = {}
        """By job id, percent or a percent for each rank; 90 if not given, None for no reading."""
        self.watts = 300
        self.usage = lambda minute: {}
        self._minute = 0

    def start(self, load, **request):
        job = self.sim.submit(**{"gpus": 1} | request)
        self.loads[job.id] = load
        return job

    def run(self, minutes):
        sim = self.sim
        for _ in range(minutes):
            self._minute += 1
            sim.cluster.now += MINUTE
            for host in sim.cluster.workers.keys() - sim.silent:
                self._heartbeat(host)
            if idle.needs_review(sim.cluster, self.policy):
                idle.review(sim.cluster, self.policy)
            assert not idle.needs_review(sim.cluster, self.policy)
            sim.settle()

    def _heartbeat(self, host):
        attempts = self.sim.cluster.workers[host].attempts.values()
        beat = self.sim.heartbeats[host] = self.sim.heartbeats[host].model_copy(deep=True)
        for card in beat.reading.cards:
            card.processes = [
                CardProcess(pid=1, attempt=each.key, vram_gb=1, utilization=self._load(each))
                for each in attempts
                if card.uuid in each.task.claim.cards
            ]
            loads = [process.utilization for process in card.processes]
            card.utilization = None if None in loads else min(100, sum(loads))
            card.power_w, card.power_limit_w = self.watts, 400
        usage = [AttemptUsage(key=each.key, **self.usage(self._minute)) for each in attempts]
        self.sim.heartbeat(host, *usage)

    def _load(self, attempt):
        load = self.loads.get(attempt.job.id, 90)
        return load[attempt.task.rank] if isinstance(load, list) else load

    def warning(self, job):
        return self.sim.eta_fields(job).get("warning")


@pytest.fixture
def lab(sim):
    sim.add_host("a", [24, 24], cpus=16, address="10.0.0.1")
    return Lab(sim)


def is_stopping(job):
    return job.live.stop == "idle"


def test_an_idle_job_is_flagged_once_and_no_longer_when_it_works_again(lab):
    job, busy = lab.start(0), lab.start(90)
    lab.run(30)
    assert lab.warning(job) is None
    lab.run(11)
    assert lab.warning(job) == "Idle for 40m: the job is not using its GPUs."
    assert (lab.sim.eta_fields(job)["idle_s"], lab.warning(busy)) == (40 * MINUTE, None)
    lab.loads[job.id] = 50
    lab.run(1)
    assert lab.warning(job) is None
    assert lab.sim.events(job)[-2:] == ["job_idle", "job_unflagged"]


def test_without_the_table_nothing_is_flagged_or_stopped_but_idle_time_is_counted(lab):
    lab.policy = IdlePolicy()
    job = lab.start(0, gpus=2)
    lab.start(90)
    lab.run(121)
    assert (lab.warning(job), job.live.stop) == (None, None)
    assert lab.sim.store.attempts[job.live.key].idle_s == 120 * MINUTE


def test_short_pauses_add_no_idle_time_and_long_ones_count_whole(lab):
    job = lab.start(0)
    for minutes in (4, 11, 3, 21):
        lab.loads[job.id] = 0
        lab.run(minutes)
        lab.loads[job.id] = 90
        lab.run(1)
    assert job.live.idle_s == 30 * MINUTE


def test_a_job_is_judged_by_its_own_processes_and_not_its_neighbours(lab):
    quiet, busy = (lab.start(load, gpus=None, vram_gb=8) for load in (0, 90))
    assert quiet.gpu_indices == busy.gpu_indices
    lab.run(31)
    assert (bool(lab.warning(quiet)), bool(lab.warning(busy))) == (True, False)


def test_a_missing_reading_is_never_idleness(lab):
    job = lab.start(None)
    lab.run(90)
    assert (lab.warning(job), job.live.idle_s) == (None, None)
    for load, minutes in ((0, 25), (None, 1), (0, 25)):
        lab.loads[job.id] = load
        lab.run(minutes)
    assert lab.warning(job) is None


def test_a_silent_hosts_job_is_not_stopped_and_its_count_starts_again(lab):
    job = lab.start(0, gpus=2)
    lab.run(70)
    lab.sim.fall_silent("a")
    lab.start(90)
    lab.run(5)
    lab.sim.silent.clear()
    lab.run(5)
    assert (lab.warning(job), job.live.stop) == (None, None)


def loss_at(step):
    return {"metrics": MetricsReport(series={"loss": SeriesReport(points=[(step, 0.5, 0)])})}


@pytest.mark.parametrize(
    ("usage", "is_idle"),
    [
        (lambda minute: {"progress": minute // 20 / 100}, False),
        (lambda minute: {"position": f"epoch {minute // 20}"}, False),
        (lambda minute: loss_at(minute) if minute % 20 == 0 else {}, False),
        (lambda minute: loss_at(7) if minute % 20 == 1 else {}, True),
        (lambda minute: {"log_size": minute}, True),
    ],
)
def test_a_job_that_advances_is_not_idle_but_output_alone_is_no_advance(lab, usage, is_idle):
    lab.usage = usage
    job = lab.start(0)
    lab.run(65)
    assert bool(lab.warning(job)) == is_idle


def test_an_idle_job_is_stopped_only_when_that_lets_a_waiting_job_start(lab):
    job, busy = lab.start(0), lab.start(90)
    lab.run(120)
    too_wide = lab.start(90, gpus=2)
    lab.run(5)
    assert job.live.stop is None
    lab.sim.act("cancel", too_wide)
    waiting = lab.start(90, owner="ben")
    lab.run(1)
    assert (is_stopping(job), busy.live.stop) == (True, None)
    lab.sim.end(job, 143, checkpointed=True, checkpoint_dir="/saved")
    assert (job.state, job.reason, waiting.state) == ("preempted", "idle_gpus", "running")
    assert (
        job.detail
        == f"Stopped for job {waiting.id} (ben), because this job's GPUs had been idle for 2h05m."
    )
    assert job.adjustments.checkpoint_dir == "/saved"


def test_a_job_is_not_stopped_before_its_time(lab):
    job = lab.start(0, gpus=2)
    lab.start(90)
    lab.run(60)
    assert job.live.stop is None
    lab.run(1)
    assert is_stopping(job)


def test_no_more_jobs_are_stopped_than_needed_and_the_longest_idle_goes_first(lab):
    later, earlier = lab.start(90), lab.start(0)
    lab.run(10)
    lab.loads[later.id] = 0
    lab.run(70)
    lab.start(90)
    lab.run(3)
    assert (is_stopping(earlier), is_stopping(later)) == (True, False)
    lab.start(90)
    lab.run(1)
    assert is_stopping(later)


def test_cards_freed_one_by_one_are_kept_for_the_job_that_they_were_freed_for(lab):
    first, second = lab.start(0), lab.start(0)
    lab.run(70)
    wide = lab.start(90, gpus=2)
    lab.run(1)
    lab.sim.end(first, 143)
    narrow = lab.start(90, priority_delta=5)
    lab.sim.end(second, 143)
    assert (wide.state, narrow.state) == ("running", "queued")


def test_no_job_is_stopped_for_one_that_would_delay_a_blocked_job_ahead(lab):
    job, busy = lab.start(0), lab.start(90)
    wide, narrow = lab.start(90, gpus=2, priority_delta=5), lab.start(90)
    lab.run(70)
    assert job.live.stop is None
    lab.sim.end(busy)
    lab.run(1)
    lab.sim.end(job, 143)
    assert (wide.state, narrow.state) == ("running", "queued")


def test_no_job_is_stopped_when_another_is_already_making_room(lab):
    job, busy = lab.start(0), lab.start(90)
    lab.run(70)
    lab.sim.act("cancel", busy)
    lab.start(90)
    lab.run(2)
    assert job.live.stop is None


def test_no_job_is_stopped_for_one_that_is_held_capped_or_cannot_use_its_host(lab):
    lab.sim.cluster.scheduler.configure(Policy(owner_max_gpus={"ben": 1}), {})
    job = lab.start(0)
    lab.start(90, owner="ben")
    lab.start(90, owner="ben")
    lab.start(90, hold=True)
    lab.start(90, vram_gb=80, force=True)
    lab.run(70)
    assert job.live.stop is None


def test_the_cause_of_the_stop_survives_a_restart(lab):
    job = lab.start(0, gpus=2, preemptible=True)
    lab.start(90)
    lab.run(61)
    lab.sim.restart()
    job = lab.sim.cluster.jobs[job.id]
    lab.sim.end(job, 143)
    assert (job.state, job.reason) == ("preempted", "idle_gpus")


def test_full_use_at_low_power_with_no_progress_is_flagged_as_stuck_and_not_stopped(lab):
    job = lab.start(100, gpus=2)
    lab.start(90)
    lab.run(40)
    assert lab.warning(job) is None
    lab.watts = 90
    lab.run(71)
    assert lab.warning(job).startswith("Possibly stuck for 1h10m:")
    assert (lab.sim.events(job)[-1], job.live.stop, job.live.idle_s) == ("job_stuck", None, 0)
    lab.usage = lambda minute: {"log_size": minute}
    lab.run(40)
    assert lab.warning(job) is None


@pytest.mark.parametrize(
    ("loads", "flag"),
    [([0, 0], "Idle"), ([0, 100], "Possibly"), ([0, 60], None), ([0, None], None)],
)
def test_a_job_on_several_hosts_is_judged_as_a_whole(lab, loads, flag):
    lab.sim.add_host("b", [24, 24], cpus=16, address="10.0.0.2")
    lab.watts = 90
    job = lab.start(loads, gpus=2, nodes=2)
    lab.start(90)
    lab.run(62)
    assert (lab.warning(job) and lab.warning(job).split()[0]) == flag
    assert [rank.stop for rank in job.live.ranks] == ["idle" if flag == "Idle" else None] * 2


def test_ranks_that_outlive_the_first_are_flagged_too(lab):
    lab.sim.add_host("b", [24, 24], cpus=16, address="10.0.0.2")
    job = lab.start([90, 0], nodes=2)
    lab.run(5)
    lab.sim.end(job.live.ranks[0])
    lab.run(40)
    assert lab.warning(job).startswith("Idle")
    assert lab.sim.events(job).count("job_idle") == 1


def test_the_warning_comes_before_the_stop():
    assert IdlePolicy(stop_after_s="1h").warn_after_s == 30 * MINUTE
    with pytest.raises(ValidationError, match="the warning comes first"):
        IdlePolicy(warn_after_s="2h", stop_after_s="1h")


@pytest.mark.parametrize(("load", "field"), [(0, "idle_s"), (100, "stuck_s")])
def test_a_flag_shows_on_a_quiet_job_and_hides_no_other_warning(lab, load, field):
    lab.watts = 90
    lab.usage = lambda minute: {"silent_s": minute * MINUTE, "quiet_s": minute * MINUTE}
    job = lab.start(load)
    job.warning = "Something else."
    lab.run(41)
    fields = lab.sim.eta_fields(job)
    assert (fields[field], fields["quiet_s"]) == (40 * MINUTE, 41 * MINUTE)
    assert fields["warning"].startswith(("Idle for 40m", "Possibly stuck for 40m"))
    assert fields["warning"].endswith(". Something else.")
