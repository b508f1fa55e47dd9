import pytest

from gpudeck.models.worker import HostReading
from tests.support.scheduler_harness import location_of, running


def test_six_shares_run_three_to_a_card(harness):
    harness.add_host(cards=[24, 24])
    jobs = harness.submit_many(7, vram_gb=7)
    assert [location_of(job) for job in jobs] == [("a", [0])] * 3 + [("a", [1])] * 3 + [None]


def test_a_share_joins_the_fullest_card_that_takes_it(harness):
    harness.add_host("a", [24, 24])
    harness.add_host("b", [24])
    large, small = harness.submit(vram_gb=14), harness.submit(vram_gb=18)
    assert location_of(large) != location_of(small)
    assert location_of(harness.submit(vram_gb=5)) == location_of(small)
    assert location_of(harness.submit(vram_gb=9)) == location_of(large)


@pytest.mark.parametrize("resources", [{"gpus": 1}, {"vram_gb": 10}, {"requires": {"gpu": True}}])
def test_the_large_card_stays_free(harness, resources):
    harness.add_host("a", [80, 24])
    assert location_of(harness.submit(**resources)) == ("a", [1])


def test_a_whole_host_stays_free(harness):
    harness.add_host("a", [24] * 4)
    harness.add_host("b", [24] * 4)
    jobs = [harness.submit(gpus=gpus) for gpus in (1, 2, 1, 4)]
    assert [job.live.task.host for job in jobs] == ["a", "a", "a", "b"]


def test_a_job_without_a_gpu_keeps_off_gpu_hosts(harness):
    harness.add_host("a", [24])
    harness.add_host("b")
    assert location_of(harness.submit()) == ("b", [])


def test_whole_cards_and_shares_keep_apart(harness):
    harness.add_host(cards=[24, 24])
    share, whole = harness.submit(vram_gb=1), harness.submit(gpus=1)
    assert (location_of(share), location_of(whole)) == (("a", [0]), ("a", [1]))
    assert not harness.submit(vram_gb=23).live


def test_exclusive_overrides_either_default(harness):
    harness.add_host(cards=[24, 24, 24])
    assert location_of(harness.submit(vram_gb=1, exclusive=True)) == ("a", [0])
    pairs = harness.submit_many(3, gpus=2, vram_gb=10, exclusive=False)
    assert [location_of(job) for job in pairs] == [("a", [1, 2]), ("a", [1, 2]), None]


@pytest.mark.parametrize(
    ("reported", "resources", "fits"),
    [
        (23.99, {"vram_gb": 24}, True),
        (79.6, {"gpus": 1, "vram_gb": 80}, True),
        (22.5, {"gpus": 1, "vram_gb": 24}, True),
        (22.5, {"vram_gb": 24}, False),
        (24, {"gpus": 1, "vram_gb": 25}, False),
    ],
)
def test_a_card_is_as_large_as_it_is_sold(harness, reported, resources, fits):
    harness.add_host(cards=[reported])
    assert bool(harness.submit(**resources).live) is fits


@pytest.mark.parametrize(
    ("resources", "at_once"),
    [({}, 4), ({"cpus": 0.1}, 40), ({"cpus": 0}, 50), ({"cpus": 0, "ram_gb": 5}, 3)],
)
def test_cpus_and_ram_are_reserved(harness, resources, at_once):
    harness.add_host(cpus=4, ram_gb=16)
    assert len(running(harness.submit_many(50, **resources))) == at_once


@pytest.mark.parametrize(
    "resources",
    [
        {"host_pin": "b"},
        {"requires": {"needs": ["nvlink"]}},
        {"requires": {"arch": "ARM64"}},
        {"requires": {"os": "macOS"}},
        {"image": "ubuntu"},
    ],
)
def test_a_job_goes_only_to_a_host_of_its_kind(harness, resources):
    harness.add_host("a")
    job = harness.submit(**resources)
    assert harness.wait_reason(job).startswith("no worker can ever run it")
    harness.add_host("b", tags=["NVLink"], arch="aarch64", os="Darwin", runtimes=["podman"])
    harness.plan()
    assert job.live.task.host == "b"


@pytest.mark.parametrize(
    "closed",
    [{"state": "stale"}, {"drain_reason": "repair"}, {"drained_cards": frozenset({"a-0"})}],
)
def test_an_unschedulable_host_or_card_is_only_a_temporary_obstacle(harness, closed):
    harness.add_host(cards=[24])
    harness.change_worker("a", **closed)
    job = harness.submit(gpus=1)
    assert (job.live, harness.verdict(job).verdict) == (None, "wait")
    harness.change_worker("a", state="online", drain_reason=None, drained_cards=frozenset())
    harness.plan()
    assert job.live


def test_a_lost_card_is_passed_over(harness):
    harness.add_host(cards=[24, {"lost": "it fell off the bus"}, 24, 24])
    assert [location_of(job) for job in harness.submit_many(4, gpus=1)] == [
        *(("a", [index]) for index in (0, 2, 3)),
        None,
    ]
    assert harness.verdict(harness.make_job(gpus=4)).verdict == "wait"


def test_a_driver_fault_stops_only_gpu_jobs(harness):
    harness.add_host()
    harness.change_worker("a", reading=HostReading(gpu_fault="driver and library differ"))
    assert harness.submit().live
    assert "driver and library differ" in harness.wait_reason(harness.submit(gpus=2))


def test_a_forgotten_host_takes_nothing(harness):
    harness.add_host()
    del harness.workers["a"]
    assert harness.scheduler.worker_changed("a")
    assert harness.wait_reason(harness.submit()) == "no worker has joined yet"
